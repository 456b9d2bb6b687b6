//! One rank's copies and attention, as CUDA events show them. The ranks take the host's GPUs in turn.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use burn::tensor::{DType, Device, DeviceType, Distribution, Tensor};
use dsv_comm::{Activity, CudaTransport, Launch, Span, Timeouts, World};
use dsv_kernels::{Density, Pattern, Unit};
use dsv_layers::with_gradient;
use dsv_planner::{BlockPlan, Placement, Routing, Strategy};
use dsv_predictor::PredictorConfig;
use dsv_random::Key;
use plotters::prelude::*;

const RANKS: usize = 2;
const HEADS: usize = 16;
const HEAD_DIM: usize = 128;
const TOKENS: usize = 131_072;
const DENSITY: f32 = 0.125;

const ROWS: [(Activity, &str, RGBColor); 3] = [
    (Activity::Pull, "pulls from the peer", RGBColor(213, 94, 0)),
    (Activity::Fill, "fills of the window", RGBColor(0, 158, 115)),
    (Activity::Attention, "attention", RGBColor(0, 114, 178)),
];

/// Rank 0.
pub fn run(out: &Path) -> anyhow::Result<()> {
    let program = std::env::current_exe()?;
    let peer = |_| {
        let mut command = Command::new(&program);
        command.arg("--timeline-peer");
        command
    };
    let spans = record(&World::spawn(RANKS, Timeouts::default(), peer)?)?;
    println!("| Copies | MB | Begun and ended within one call of attention |\n|---|---|---|");
    for (activity, name, _) in &ROWS[..2] {
        let [all, hidden] = bytes(&spans, *activity).map(|bytes| bytes as f64);
        println!(
            "| {name} | {:.0} | {:.0}% |",
            all / 1e6,
            100.0 * hidden / all
        );
    }
    let report = serde_json::json!({"version": 1, "spans": spans});
    crate::save(&report, &out.join("timeline.json"))?;
    draw(&spans, &out.join("timeline.svg"))
}

/// Any other rank.
pub fn assist() -> anyhow::Result<()> {
    let launch = Launch::from_environment()?.context("rank 0 did not start this process")?;
    record(&World::join(&launch, Timeouts::default())?).map(drop)
}

/// A forward and a backward pass under direct routing, after two that compile the kernels.
fn record(world: &World) -> anyhow::Result<Vec<Span>> {
    let device = Device::cuda(world.rank() % Device::enumerate(DeviceType::Cuda).len());
    world.use_cuda(&device, CudaTransport::CopyEngine)?;
    let random = |tokens| {
        let shape = [1, HEADS, tokens, HEAD_DIM];
        let normal = Distribution::Normal(0.0, 1.0);
        Tensor::<4>::random(shape, normal, (&device, DType::BF16))
    };
    let predictor =
        PredictorConfig::default().init(HEADS, HEAD_DIM, Key::new(0, "bench"), &device)?;
    let (pattern, budgets) = (
        Pattern::new(128, Unit::Tile128)?,
        [Density::new(DENSITY)?; HEADS],
    );
    let selection = predictor.select(&random(TOKENS), &random(TOKENS), pattern, &budgets)?;
    let placement = Placement::runs(TOKENS, pattern.group(), RANKS)?;
    let plan = BlockPlan::even(Strategy::sequence_wise(RANKS, Routing::Direct), HEADS);
    let own = random(placement.count(world.rank()));
    let pass = || {
        let inputs = [(); 3].map(|()| own.clone().autodiff().require_grad());
        let output = dsv_comm::attention(world, &placement, &plan, inputs, Some(&selection))?;
        with_gradient(output, own.clone()).backward();
        device.sync()?;
        anyhow::Ok(world.barrier()?)
    };
    pass().and_then(|()| pass())?;
    let (passed, spans) = world.record_timeline(pass)?;
    passed.map(|()| spans)
}

/// What the copies of one kind moved: all, and those that ran wholly under attention.
fn bytes(spans: &[Span], activity: Activity) -> [usize; 2] {
    let of = |activity| spans.iter().filter(move |it| it.activity == activity);
    let under = |copy: &&Span| {
        of(Activity::Attention).any(|it| it.ms[0] <= copy.ms[0] && copy.ms[1] <= it.ms[1])
    };
    [
        of(activity).map(|it| it.bytes).sum(),
        of(activity).filter(under).map(|it| it.bytes).sum(),
    ]
}

fn draw(spans: &[Span], path: &Path) -> anyhow::Result<()> {
    let times = || spans.iter().flat_map(|it| it.ms);
    let first = times().fold(f64::MAX, f64::min);
    let last = times().fold(0.0, f64::max);
    let page = SVGBackend::new(path, (1000, 220)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(140)
        .build_cartesian_2d(0.0..last - first, -0.5..2.5)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .x_desc("milliseconds, forward and then backward")
        .label_style(("sans-serif", 15))
        .y_labels(ROWS.len())
        .y_label_formatter(&|row: &f64| ROWS[row.round() as usize].1.to_owned())
        .draw()?;
    for (row, (activity, _, colour)) in (0..).map(f64::from).zip(ROWS) {
        // Every copy gets a pixel, however short it is.
        let least = (last - first) / 800.0;
        let bar = |it: &Span| {
            let [start, end] = it.ms.map(|ms| ms - first);
            let corners = [(start, row - 0.3), (end.max(start + least), row + 0.3)];
            Rectangle::new(corners, colour.filled())
        };
        chart.draw_series(spans.iter().filter(|it| it.activity == activity).map(bar))?;
    }
    Ok(page.present()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_only_waits_for_attention_to_end_does_not_count_as_under_it() {
        let spans = [
            (Activity::Attention, [1.0, 5.0], 0),
            (Activity::Pull, [2.0, 3.0], 1),
            (Activity::Pull, [3.0, 5.1], 2),
            (Activity::Pull, [0.0, 0.5], 4),
            (Activity::Fill, [2.0, 3.0], 8),
        ];
        let spans = spans.map(|(activity, ms, bytes)| Span {
            activity,
            ms,
            bytes,
        });
        assert_eq!(bytes(&spans, Activity::Pull), [7, 1]);

        let folder = tempfile::tempdir().unwrap();
        draw(&spans, &folder.path().join("chart.svg")).unwrap();
        let chart = std::fs::read_to_string(folder.path().join("chart.svg")).unwrap();
        assert!(ROWS.iter().all(|row| chart.contains(row.1)));
    }
}
