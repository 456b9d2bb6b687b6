//! The numbers that change from step to step: the learning rate and the decay of the average.

use std::f32::consts::PI;

use crate::config::{Decay, Train};

/// The share of the learning rate that is left once it has decayed.
const FINAL_RATE: f32 = 0.05;
/// A young run's average reaches back over about one in this many of its updates.
const YOUNG_SPAN: f32 = 10.0;

/// The rate of step number `step`, from 1.
pub(crate) fn learning_rate(config: &Train, step: u64) -> f32 {
    let share = |steps: u64| (step as f32 / steps as f32).min(1.0);
    let decayed = match config.decay {
        _ if config.decay_steps == 0 => 0.0,
        Decay::Linear => share(config.decay_steps),
        Decay::Cosine => (1.0 - (PI * share(config.decay_steps)).cos()) / 2.0,
    };
    config.learning_rate * share(config.warmup_steps) * (1.0 - (1.0 - FINAL_RATE) * decayed)
}

/// The share of the average that outlasts update number `update`, from 1. It starts at 0, so the
/// initial weights leave no trace.
pub(crate) fn ema_decay(config: &Train, update: u64) -> f32 {
    let before = (update - 1) as f32;
    config.ema.min(before / (before + YOUNG_SPAN))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn the_rate_warms_up_then_decays_to_a_twentieth() {
        let mut config = Settings::default().resolve().unwrap().train;
        (
            config.learning_rate,
            config.warmup_steps,
            config.decay_steps,
        ) = (1.0, 10, 300);
        for (decay, step, expected) in [
            (Decay::Linear, 3, 0.297_15),
            (Decay::Linear, 100, 0.683_333),
            (Decay::Linear, 900, 0.05),
            (Decay::Cosine, 100, 0.7625),
            (Decay::Cosine, 150, 0.525),
            (Decay::Cosine, 900, 0.05),
        ] {
            config.decay = decay;
            let rate = learning_rate(&config, step);
            assert!((rate - expected).abs() < 1e-5, "{decay:?} {step}: {rate}");
        }
    }
}
