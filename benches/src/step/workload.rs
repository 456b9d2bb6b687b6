//! Runs one case. Each has a process of its own, so it starts cold and its memory is its own.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use burn::tensor::{Device, Distribution, Tensor};
use dsv_attention::{AttentionConfig, Density};
use dsv_dit::{Dit, Rope, Sampler, TokenOrder};
use dsv_train::{Event, Metrics, Parts, Ranks, Settings};
use serde::{Deserialize, Serialize};

use super::case::{CHANNELS, Case, Kind, SIDE, TEXT};

/// The smallest that gives the built-in codec enough channels.
const CODEC_FACTOR: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measured {
    /// From the start of the process to the end of the first step.
    pub first_step_seconds: f64,
    /// Each step after the warm-up, by the clock, so with all that happens between steps. The
    /// guard's time is spread over them as it is over a long run.
    pub seconds: Vec<f64>,
    /// Where the time of the last step that was timed by part went, with all of the guard's.
    pub parts: Option<serde_json::Value>,
    /// That of the last training step, as it ran.
    pub density_reached: Option<f32>,
    /// The most that the allocator had taken from the device at the end of a step.
    pub gib: f64,
}

/// Notes when steps end. After the last it prints what it measured and ends the process, since
/// saving and sampling are no part of a step.
struct Clock {
    device: Device,
    start: Instant,
    ends: Vec<f64>,
    /// The guard's time in each step.
    guarding: Vec<f64>,
    parts: Option<Parts>,
    bytes: u64,
    warm_up: usize,
    total: usize,
}

impl Clock {
    fn new(case: &Case, device: Device) -> Self {
        // By step 5 every kernel is compiled. Steps 6 to 15 of stage 2 then hold one step of the
        // profiler and two more of the predictors, which is their share in a long run.
        let (warm_up, total) = match case.kind {
            Kind::Default | Kind::Sparse | Kind::Fp8 | Kind::Dense => (5, 15),
            Kind::Window | Kind::Sample => (1, 3),
        };
        Self {
            device,
            start: Instant::now(),
            ends: Vec::new(),
            guarding: Vec::new(),
            parts: None,
            bytes: 0,
            warm_up,
            total,
        }
    }

    fn tick(&mut self, metrics: Option<&Metrics>) {
        let parts = metrics.and_then(|it| it.parts);
        self.guarding.push(parts.map_or(0.0, |it| it.guard.into()));
        self.parts = parts.or(self.parts);
        self.device.sync().expect("the step ran");
        self.ends.push(self.start.elapsed().as_secs_f64());
        let usage = self.device.memory_pool_usage();
        self.bytes = self.bytes.max(usage.map_or(0, |it| it.bytes_reserved));
        if self.ends.len() < self.total {
            return;
        }
        let steps = self.ends[self.warm_up - 1..].windows(2);
        let every = AttentionConfig::default().guard.every as f64;
        let share = self.parts.map_or(0.0, |it| f64::from(it.guard) / every);
        let steps = steps.zip(&self.guarding[self.warm_up..]);
        let measured = Measured {
            first_step_seconds: self.ends[0],
            seconds: steps
                .map(|(ends, guard)| ends[1] - ends[0] - guard + share)
                .collect(),
            parts: self.parts.map(|parts| serde_json::json!(parts)),
            density_reached: metrics.map(|it| it.density),
            gib: self.bytes as f64 / f64::from(1 << 30),
        };
        println!("{}", serde_json::json!(measured));
        std::process::exit(0);
    }
}

/// Returns only on failure.
pub fn run(case: &Case, folder: &Path) -> anyhow::Result<()> {
    let cuda = burn::cubecl::Device::cuda(0).is_ok();
    let clock = Clock::new(
        case,
        if cuda {
            Device::cuda(0)
        } else {
            Device::flex()
        },
    );
    match case.kind {
        Kind::Sample => sample(case, clock)?,
        _ => train(case, folder, clock)?,
    }
    anyhow::bail!("the run ended before its last timed step")
}

fn train(case: &Case, folder: &Path, mut clock: Clock) -> anyhow::Result<()> {
    let mut settings = Settings::default();
    let side = CODEC_FACTOR * SIDE;
    settings.set("out", folder.join("run"))?;
    settings.set("model.preset", case.preset)?;
    settings.set("model.layers", case.dit().layers)?;
    settings.set("data.cache", folder.join("cache"))?;
    settings.set("data.size", format!("{}x{side}x{side}", case.frames))?;
    settings.set("data.subset.limit", 2)?;
    settings.set("data.held_out", 0.0)?;
    settings.set("codec.factor", CODEC_FACTOR)?;
    settings.set("codec.channels", CHANNELS)?;
    settings.set("text.tokens", TEXT[0])?;
    settings.set("text.dim", TEXT[1])?;
    if let Some(gib) = case.memory_gib() {
        settings.set("train.memory_gib", gib)?;
    }
    if case.kind != Kind::Default {
        settings.set("train.optimizer", "adamw")?;
        settings.set("model.local_init", false)?;
        settings.set("attention.selector", "learned")?;
        settings.set("attention.near", 0)?;
        settings.set("attention.tail", true)?;
    }
    if matches!(case.kind, Kind::Sparse | Kind::Fp8 | Kind::Window) {
        settings.set("attention.dense_steps", 0)?;
        settings.set("attention.mean_density", case.density)?;
    }
    if case.kind == Kind::Fp8 {
        settings.set("precision", "fp8")?;
    }
    if matches!(case.kind, Kind::Sparse | Kind::Fp8) {
        settings.set("attention.ramp_steps", 0)?;
        settings.set("attention.sparse_below", 1.0)?;
        // The predictors learn as rarely as skilled ones do.
        settings.set("attention.skill", 0.0)?;
        // The guard runs on the steps that are timed by part, and never raises the density.
        settings.set("attention.guard.every", 7)?;
        settings.set("attention.guard.tolerance", 1.0)?;
    }
    if case.kind == Kind::Window {
        settings.set("attention.mode", "window")?;
    }
    dsv_train::train(
        &settings,
        false,
        &Ranks::default(),
        &AtomicBool::new(false),
        &mut |event| match event {
            Event::Note(note) => eprintln!("{note}"),
            Event::Step { metrics, .. } => clock.tick(Some(&metrics)),
            _ => {}
        },
    )?;
    Ok(())
}

fn sample(case: &Case, mut clock: Clock) -> anyhow::Result<()> {
    let dit = case.dit();
    let device = clock.device.clone();
    let mut config = AttentionConfig::default();
    (config.dense_steps, config.density) = (Some(0), Some(Density::new(case.density)?));
    let attention = config.init(dit.layers, dit.heads, dit.head_dim, 0, &device)?;
    let model = Dit::random(&dit, 0, &device)?;
    let order = TokenOrder::new([CHANNELS, case.frames, SIDE, SIDE], config.group)?;
    let rope = Rope::new(order.positions(), dit.head_dim, &device);
    let text = Tensor::random([1, TEXT[0], TEXT[1]], Distribution::Default, &device);
    let dtype = dsv_attention::kernel_path(&device).dtype();
    let velocity = |tokens: Tensor<3>, time, text| {
        model.forward(tokens.cast(dtype), &[time], text, &rope, &attention)
    };
    let sampler = Sampler::new(clock.total, 1.0, 3.0);
    sampler.sample(&order, [text.clone(), text], 0, velocity, |_| {
        clock.tick(None)
    })?;
    Ok(())
}
