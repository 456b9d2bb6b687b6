//! Trains a small transformer through both stages of sparse attention, with Burn's default features
//! and Burn's optimiser, then saves it, loads it and trains on. It fails if a result is wrong.

mod checks;
mod model;

use std::error::Error;
use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::{env, fs, process};

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use dsv_attention::{AttentionConfig, Density, Stage, StepReport, Unit, kernel_path};

use checks::check;
use model::{Model, WIDTH};

type Outcome<T> = Result<T, Box<dyn Error>>;

const TOKENS: usize = 512;
/// Tokens that show the same vector.
const RUN: usize = 64;
const DENSE_STEPS: u64 = 40;
const STEPS: u64 = 80;
/// A model that saw each token alone could not get under 0.5.
const GOOD_LOSS: f32 = 0.45;

/// The defaults, scaled down to a short run on a short sequence.
fn config() -> AttentionConfig {
    let mut config = AttentionConfig::default();
    (config.group, config.unit) = (64, Unit::Tile64);
    (config.dense_steps, config.ramp_steps) = (Some(DENSE_STEPS), 10);
    config.predictor.learning_rate = 0.01;
    config.mean_density = Density::saturating(0.25);
    // At this length a GPU's dense attention is as fast, and the dispatcher would keep it.
    config.sparse_below = Some(Density::FULL);
    config
}

/// Noisy tokens and their noise. Attention finds a run's vector by averaging its tokens.
fn batch(device: &Device) -> [Tensor<3>; 2] {
    let normal = |shape| Tensor::<3>::random(shape, Distribution::Normal(0.0, 1.0), device);
    let clean = normal([TOKENS / RUN, 1, WIDTH]).repeat_dim(1, RUN);
    let noise = normal([1, TOKENS, WIDTH]);
    [clean.reshape([1, TOKENS, WIDTH]) + noise.clone(), noise]
}

fn train(
    mut model: Model,
    steps: RangeInclusive<u64>,
    device: &Device,
) -> Outcome<(Model, Vec<(f32, StepReport)>)> {
    let (mut optimizer, mut history) = (AdamWConfig::new().init(), Vec::new());
    for step in steps {
        let (loss, report);
        (model, loss, report) = model.step(&mut optimizer, batch(device))?;
        if step == 1 || step % 10 == 0 {
            let (stage, density) = (report.stage.number(), report.density);
            println!("step {step:3}  stage {stage}  loss {loss:.3}  density {density:.3}");
        }
        history.push((loss, report));
    }
    Ok((model, history))
}

fn mean_loss(history: &[(f32, StepReport)]) -> f32 {
    history.iter().map(|(loss, _)| loss).sum::<f32>() / history.len() as f32
}

fn run(device: &Device) -> Outcome<()> {
    device.seed(0);
    println!("attention runs on: {}", kernel_path(device));
    checks::full_density_is_burns_attention(device)?;

    let (model, history) = train(Model::new(&config(), device)?, 1..=STEPS, device)?;
    let (dense, sparse) = history.split_at(DENSE_STEPS as usize);
    let [first, switch, last] = [
        &dense[..5],
        &dense[dense.len() - 5..],
        &sparse[sparse.len() - 5..],
    ]
    .map(mean_loss);
    check(
        switch < 0.75 * first && last < GOOD_LOSS,
        format!(
            "the loss falls from {first:.3} to {switch:.3} in stage 1, and to {last:.3} in stage 2"
        ),
    )?;
    let all_in = |part: &[(f32, StepReport)], stage| part.iter().all(|(_, it)| it.stage == stage);
    let density = history[history.len() - 1].1.density;
    check(
        all_in(dense, Stage::Dense) && all_in(sparse, Stage::Sparse) && density < 0.3,
        format!("stage 2 follows step {DENSE_STEPS}, and ends at density {density:.3}"),
    )?;
    let recall = sparse
        .iter()
        .rev()
        .find_map(|(_, it)| it.recall)
        .unwrap_or(0.0);
    check(
        recall > 1.5 * density,
        format!("the selected keys hold {recall:.2} of the attention"),
    )?;

    let file = env::temp_dir().join(format!("dsv-drop-in-{}.bpk", process::id()));
    model.clone().save_file(&file)?;
    let loaded = Model::new(&config(), device)?.try_load_file(&file)?;
    let [input, _] = batch(&device.clone().without_autodiff());
    let error = checks::error(
        loaded.valid().forward(input.clone())?,
        model.valid().forward(input)?,
    );
    check(
        error < 1e-5,
        format!("the loaded model gives the same output, to {error:.1e}"),
    )?;
    let (_, more) = train(loaded, STEPS + 1..=STEPS + 5, device)?;
    // Not sooner: Burn reads a tensor from the file when it is first used.
    fs::remove_file(&file)?;
    let loss = mean_loss(&more);
    check(
        all_in(&more, Stage::Sparse) && more[0].1.density < 0.3 && loss < GOOD_LOSS,
        format!("it trains on in stage 2, at a loss of {loss:.3}"),
    )
}

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let device = match args.join("=").as_str() {
        "" | "--device=wgpu" => Device::wgpu(DeviceKind::DefaultDevice),
        "--device=cuda" => Device::cuda(0),
        _ => {
            eprintln!("usage: drop-in [--device wgpu|cuda]");
            return ExitCode::FAILURE;
        }
    };
    match run(&device.autodiff()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
