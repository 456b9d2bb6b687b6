//! Guards against a guard that sleeps, overreacts, or forgets on a resume.

use std::num::NonZeroU32;

use burn::tensor::TensorData;
use dsv_attention::{
    AttentionConfig, Budget, Comparison, Density, Mode, Snapshot, SparseAttention, StepReport,
    dense_attention,
};

use crate::{module, tokens, train};

fn guarded(change: impl FnOnce(&mut AttentionConfig)) -> SparseAttention {
    module(|config| {
        (config.dense_steps, config.ramp_steps, config.guard.every) = (Some(1), 0, 1);
        change(config)
    })
}

fn judge(attention: &mut SparseAttention, gap: f32) -> Option<Comparison> {
    attention.compare(1.0 + gap, 1.0);
    attention.end_step().unwrap().comparison
}

fn mean_budget(attention: &SparseAttention) -> f32 {
    let blocks = attention.status();
    blocks.iter().flat_map(|it| &it.density).sum::<f32>() / 4.0
}

/// The model is the attention itself, and its target is dense attention's output plus noise.
fn step(attention: &mut SparseAttention, step: u64) -> StepReport {
    for block in 0..2 {
        let x = tokens(step, block);
        attention.observe(block, &x, &x).unwrap();
    }
    if attention.comparison_due() {
        let x = tokens(step, 0);
        let target = dense_attention(x.clone(), x.clone(), x.clone()).unwrap();
        let loss = |attention: &SparseAttention| {
            let output = attention
                .attend(0, x.clone(), x.clone(), x.clone())
                .unwrap();
            1.0 + (output - target.clone())
                .square()
                .mean()
                .into_scalar::<f32>()
        };
        attention.compare(loss(attention), loss(&attention.dense()));
    }
    attention.end_step().unwrap()
}

#[test]
fn spoiled_predictors_are_noticed_and_the_run_recovers() {
    let mut attention = guarded(|config| {
        (config.dense_steps, config.guard.every, config.tail) = (Some(20), 5, false);
        // These tokens attend so evenly that good keys still cost a tenth of the loss.
        config.guard.tolerance = 0.3;
    });
    let comparisons = |attention: &mut SparseAttention, steps: std::ops::Range<u64>| -> Vec<_> {
        steps
            .filter_map(|at| step(attention, at).comparison)
            .collect()
    };
    let healthy = comparisons(&mut attention, 0..40);
    assert_eq!(healthy.len(), 4);
    assert!(healthy.iter().all(|it| it.boost == 1.0), "{healthy:?}");

    // With K's projection negated, each predictor prefers the keys that matter least.
    let mut snapshot = attention.snapshot();
    for (_, data) in snapshot
        .tensors
        .iter_mut()
        .filter(|(name, _)| name.ends_with("weights"))
    {
        let mut values: Vec<f32> = data.iter().collect();
        let half = values.len() / 2;
        values[half..].iter_mut().for_each(|value| *value = -*value);
        *data = TensorData::new(values, [2, 2, crate::DIM, 16]);
    }
    attention.restore(snapshot).unwrap();

    let alarmed = comparisons(&mut attention, 40..50);
    assert!(
        alarmed[0].gap > 0.6 && alarmed[0].boost > 1.0,
        "{alarmed:?}"
    );
    assert!(mean_budget(&attention) > 0.35, "{alarmed:?}");
    let later = comparisons(&mut attention, 50..800);
    let settled = |it: &Comparison| it.boost == 1.0 && it.smoothed_gap < 0.3;
    assert!(later.iter().rev().take(5).all(settled), "{later:?}");
    assert!((mean_budget(&attention) - 0.25).abs() < 1e-5);
}

#[test]
fn a_window_weighs_each_batch_by_its_loss() {
    let boost_after = |window, losses: &[[f32; 2]]| {
        let mut attention = guarded(|config| config.guard.window = NonZeroU32::new(window));
        train(&mut attention, 0..1);
        let compare = |&[sparse, dense]: &[f32; 2]| {
            attention.compare(sparse, dense);
            attention.end_step().unwrap().comparison.unwrap()
        };
        losses
            .iter()
            .map(compare)
            .collect::<Vec<_>>()
            .pop()
            .unwrap()
    };
    // An easy batch is a fifth off, which adds 0.02 to a loss of about 1.
    let easy = [[1.0, 1.0], [0.12, 0.1]];
    assert!(boost_after(0, &easy).boost > 1.0);
    let weighed = boost_after(8, &easy);
    assert_eq!(weighed.boost, 1.0);
    assert!((weighed.smoothed_gap - 0.02 / 7.1).abs() < 1e-6);
    assert!(boost_after(8, &[[1.1, 1.0]; 2]).boost > 1.0);
}

#[test]
fn density_rises_while_the_gap_stays_and_returns_to_the_users() {
    for budget in [Budget::Shared, Budget::Mass] {
        let mut attention = guarded(|config| config.budget = budget);
        train(&mut attention, 0..1);
        let before = attention.status();
        let mut densities = vec![mean_budget(&attention)];
        assert_eq!(
            judge(&mut attention, 0.03).unwrap().boost,
            1.0,
            "one small gap is noise"
        );
        for _ in 0..2 {
            judge(&mut attention, 0.03);
            densities.push(mean_budget(&attention));
        }
        assert!(densities.is_sorted_by(|a, b| a < b), "{densities:?}");
        assert_eq!(judge(&mut attention, f32::NAN), None);
        let boosts = [(); 5].map(|()| judge(&mut attention, 0.0).unwrap().boost);
        assert!(boosts[..4].is_sorted_by(|a, b| a > b) && boosts[3..] == [1.0; 2]);
        assert_eq!(attention.status(), before);
    }
}

#[test]
fn the_boost_stops_where_every_block_is_dense() {
    let mut attention = guarded(|_| {});
    train(&mut attention, 0..1);
    let boosts = [(); 4].map(|()| judge(&mut attention, 1.0).unwrap().boost);
    assert_eq!(boosts, [2.0, 4.0, 4.0, 4.0]);
}

#[test]
fn comparisons_are_due_only_when_they_can_change_something() {
    let due = |change: fn(&mut AttentionConfig)| -> Vec<u64> {
        let mut attention = guarded(change);
        (1..=6)
            .filter(|_| judge(&mut attention, 0.0).is_some())
            .collect()
    };
    assert_eq!(
        due(|it| (it.dense_steps, it.guard.every) = (Some(2), 2)),
        [4, 6]
    );
    assert_eq!(due(|it| it.guard.every = 0), [0; 0]);
    assert_eq!(
        due(|it| it.density = Some(Density::saturating(0.2))),
        [0; 0]
    );
    assert_eq!(due(|it| it.mode = Mode::Window), [0; 0]);
    assert_eq!(
        due(|it| it.sparse_below = Some(Density::saturating(0.0))),
        [0; 0]
    );
}

#[test]
fn the_guard_resumes_from_a_stored_snapshot() {
    let (mut unbroken, mut resumed) = (guarded(|_| {}), guarded(|_| {}));
    train(&mut unbroken, 0..1);
    judge(&mut unbroken, 0.07);
    let Snapshot { state, tensors, .. } = unbroken.snapshot();
    let state = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
    resumed.restore(Snapshot::new(state, tensors)).unwrap();
    assert!(mean_budget(&resumed) > 0.3);
    assert_eq!(judge(&mut resumed, 0.025), judge(&mut unbroken, 0.025));
    assert_eq!(resumed.status(), unbroken.status());
}

#[test]
fn a_discarded_step_teaches_nothing() {
    let (mut skipped, mut idle) = (guarded(|_| {}), guarded(|_| {}));
    for attention in [&mut skipped, &mut idle] {
        train(attention, 0..1);
    }
    skipped.observe(0, &tokens(1, 0), &tokens(1, 0)).unwrap();
    skipped.compare(2.0, 1.0);
    skipped.discard_step();
    let [skipped, idle] = [skipped, idle].map(|mut attention| {
        attention.end_step().unwrap();
        attention.snapshot()
    });
    assert_eq!((skipped.state, skipped.tensors), (idle.state, idle.tensors));
}

#[test]
fn a_tolerance_given_in_percent_is_refused() {
    let mut config = AttentionConfig::default();
    config.guard.tolerance = 2.0;
    assert!(
        config
            .validate()
            .unwrap_err()
            .to_string()
            .contains("0.02 for 2%")
    );
}
