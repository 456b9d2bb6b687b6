//! The defaults that version 2 of the config changed. `docs/quality.md` has the measurements behind them.

use dsv_attention::{Density, SelectorKind};
use dsv_dit::Preset;

use super::{Config, OptimizerKind, Settings};
use crate::Error;

/// Stage 1 takes at most one step in this many of a preset's run.
const STAGE_1_SHARE: u64 = 20;

/// Settings that only the learned selector reads, so that giving one asks for it, as a stage 1 does.
const OF_THE_LEARNED: [&str; 4] = [
    "attention.predictor",
    "attention.skill",
    "attention.min_dense_steps",
    "attention.max_dense_steps",
];

/// Changes the defaults of version 1 into the present ones.
pub(super) fn update(config: &mut Config, given: &Settings) -> Result<(), Error> {
    if given.value("model.base").is_none() {
        from_scratch(config, given)?;
    }
    let attention = &mut config.attention;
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

fn from_scratch(config: &mut Config, given: &Settings) -> Result<(), Error> {
    let (preset, train, attention) = (
        config.model.preset,
        &mut config.train,
        &mut config.attention,
    );
    config.model.local_init = true;
    train.optimizer = given.get("train.optimizer")?.unwrap_or(OptimizerKind::Muon);
    if train.optimizer == OptimizerKind::Muon {
        train.learning_rate = match preset {
            Preset::Tiny => 5e-3,
            Preset::Small => 1.5e-3,
            _ => 3e-4,
        };
    }
    let has_stage_1 = given.get::<u64>("attention.dense_steps")? > Some(0);
    if !has_stage_1 && OF_THE_LEARNED.iter().all(|key| given.value(key).is_none()) {
        attention.selector = SelectorKind::Pooled;
    }
    (attention.near, attention.tail) = (3, false);
    if preset == Preset::Tiny {
        attention.near = 1;
    } else {
        attention.mean_density = Density::saturating(0.12);
        if attention.selector == SelectorKind::Pooled {
            attention.profile_every = 50;
        }
    }
    Ok(())
}
