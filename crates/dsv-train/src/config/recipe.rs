//! The defaults that version 2 of the config changed. `docs/quality.md` has the measurements behind them.

use std::num::NonZeroU32;

use dsv_attention::{Density, SelectorKind, Unit};
use dsv_data::Size;
use dsv_dit::Preset;

use super::defaults::channels;
use super::schema::Frozen;
use super::{Config, OptimizerKind, Settings};
use crate::Error;

/// Stage 1 takes at most one step in this many of a preset's run.
const STAGE_1_SHARE: u64 = 20;

/// Late in a run, the gap of one easy batch swings by a tenth.
const GUARD_WINDOW: u32 = 8;

/// Settings that only the learned selector reads, so that giving one asks for it, as a stage 1 does.
const OF_THE_LEARNED: [&str; 4] = [
    "attention.predictor",
    "attention.skill",
    "attention.min_dense_steps",
    "attention.max_dense_steps",
];

/// Changes the defaults of version 1 into the present ones.
pub(super) fn update(config: &mut Config, given: &Settings) -> Result<(), Error> {
    config.frozen = Frozen::Auto;
    config.train.keep_best = true;
    match given.value("model.base") {
        None => from_scratch(config, given)?,
        Some(_) => fine_tuning(config, given)?,
    }
    // Crops have one shape.
    if given.value("data.crop_from").is_none() {
        config.data.stills = true;
        config.data.lengths = shorter_lengths(config.data.size.dims()[0]);
    }
    let attention = &mut config.attention;
    attention.guard.window = NonZeroU32::new(GUARD_WINDOW);
    let least = given.get("attention.min_dense_steps")?;
    let most = attention.max_dense_steps;
    let most = most.unwrap_or(config.train.steps / STAGE_1_SHARE);
    attention.max_dense_steps = Some(most.max(least.unwrap_or(0)));

    let selector = given.get("attention.selector")?;
    let learned = selector.unwrap_or(attention.selector) == SelectorKind::Learned;
    let dense_steps: Option<u64> = given.get("attention.dense_steps")?;
    if dense_steps.map_or(!learned, |steps| steps == 0) {
        // There is no dense attention to ramp down from.
        attention.ramp_steps = 0;
    }
    Ok(())
}

/// Three quarters, a half, a quarter and an eighth of `frames`. If that is 4n + 1, as Wan's
/// autoencoder needs, so are they.
fn shorter_lengths(frames: usize) -> Vec<usize> {
    let length = |eighths: usize| match frames % 4 {
        1 => frames / 4 * eighths / 8 * 4 + 1,
        _ => frames * eighths / 8,
    };
    let mut lengths = Vec::from_iter([6, 4, 2, 1].map(length).into_iter().filter(|&it| it > 1));
    lengths.dedup();
    lengths
}

/// The nearest tiles that a group always takes. The tiny model's budget is too small for three.
pub(crate) fn near_tiles(preset: Preset) -> usize {
    if preset == Preset::Tiny { 1 } else { 3 }
}

/// The rates for Wan's sizes are those of the published recipes. The small presets keep their own.
fn fine_tuning(config: &mut Config, given: &Settings) -> Result<(), Error> {
    let lora = config.lora.is_on();
    let train = &mut config.train;
    if !matches!(config.model.preset, Preset::Tiny | Preset::Small) {
        train.learning_rate = if lora { 1e-4 } else { 1e-5 };
    }
    train.steps = train.steps.min(if lora { 1000 } else { 2000 });
    train.decay_steps = given.get("train.steps")?.unwrap_or(0).max(train.steps);
    train.warmup_steps = 20;
    if lora {
        // Adapters are small, so each step that is evaluated can be chosen later.
        train.save_every = train.eval_every;
    }
    config.sample.every = 250;
    config.sample.at_start = true;
    if given.value("data.held_out").is_none() {
        // Among fewer clips, each is worth more to training than a loss on one clip is.
        config.data.hold_out_from = 20;
    }
    // Pretrained attention has its structure already, so predictors learn it soon.
    let attention = &mut config.attention;
    attention.min_dense_steps = 20;
    attention.max_dense_steps = Some(50);
    attention.ramp_steps = 20;
    Ok(())
}

fn from_scratch(config: &mut Config, given: &Settings) -> Result<(), Error> {
    config.model.local_init = true;
    config.train.optimizer = given.get("train.optimizer")?.unwrap_or(OptimizerKind::Muon);
    if config.train.optimizer == OptimizerKind::Muon {
        config.train.learning_rate = match config.model.preset {
            Preset::Tiny => 5e-3,
            Preset::Small => 1.5e-3,
            _ => 5e-4,
        };
    }

    let attention = &mut config.attention;
    let has_stage_1 = given.get::<u64>("attention.dense_steps")? > Some(0);
    if !has_stage_1 && OF_THE_LEARNED.iter().all(|key| given.value(key).is_none()) {
        attention.selector = SelectorKind::Pooled;
    }
    attention.near = near_tiles(config.model.preset);
    if config.model.preset == Preset::Tiny {
        attention.tail = false;
    } else {
        // Below an eighth even once the heads' budgets are rounded to whole tiles.
        attention.mean_density = Density::saturating(0.12);
    }
    if given
        .get("attention.selector")?
        .unwrap_or(attention.selector)
        == SelectorKind::Pooled
    {
        // Profile less often: no stage 1 depends on it, and a profiled step takes 1.5 times as
        // long.
        attention.profile_every = 50;
    }

    let own_clips = ["data.path", "data.size", "codec.model"].map(|key| given.value(key));
    if config.model.preset == Preset::Tiny && own_clips.iter().all(Option::is_none) {
        first_run(config, given)?;
    }
    Ok(())
}

/// `dsv train` alone: the built-in shapes' colour and direction, learned in a minute on a CPU.
///
/// The direction shows through all but the strongest noise, so only there is the caption needed for
/// it. Short clips in a large batch, and a large shift, give enough such samples.
fn first_run(config: &mut Config, given: &Settings) -> Result<(), Error> {
    const STEPS: u64 = 1400;
    config.data.size = Size::new(8, 64, 64)?;
    config.codec.factor = 8;
    config.text.tokens = 8;
    let model = &mut config.model;
    (model.layers, model.heads, model.head_dim) = (3, 4, 16);
    config.codec.channels = channels(config, given)?;

    let train = &mut config.train;
    train.steps = STEPS;
    train.decay_steps = train.decay_steps.max(STEPS);
    train.batch = 8;
    train.shift = 10.0;
    train.weight_decay = 0.1;
    config.sample.steps = 10;
    config.sample.guidance = 1.25;

    // A clip has 128 tokens, which are too few for tiles.
    let attention = &mut config.attention;
    (attention.group, attention.unit, attention.near) = (32, Unit::Key, 0);
    attention.mean_density = Density::saturating(0.5);
    attention.sparse_below = Some(Density::FULL);
    Ok(())
}
