//! Guards the schedule of the two stages, the dispatcher, the window, and resuming.

mod grouping;
mod guard;
mod heads;
mod record;
mod selectors;

use burn::tensor::{Device, Tensor, TensorData};
use dsv_attention::{
    AttentionConfig, Budget, Density, Mode, Snapshot, SparseAttention, Stage, StepReport, Unit,
    dense_attention,
};
use dsv_random::Key;

const TOKENS: usize = 1024;
const DIM: usize = 16;

fn random(key: Key, shape: [usize; 4]) -> Tensor<4> {
    let values = (0..shape.iter().product::<usize>() as u64).map(|i| key.normal(i));
    Tensor::from_data(TensorData::new(values.collect(), shape), &Device::flex())
}

/// Tokens in runs of 64 that share a topic. Block 0 attends sharply and block 1 almost evenly.
fn tokens(step: u64, block: usize) -> Tensor<4> {
    let key = Key::new(step, "tokens").with(block as u64);
    let topics = random(key, [2, TOKENS / 64, 1, DIM])
        .repeat_dim(2, 64)
        .reshape([1, 2, TOKENS, DIM]);
    (topics + random(key.with(0), [1, 2, TOKENS, DIM]) * 0.2) * [1.2, 0.3][block]
}

fn module(change: impl FnOnce(&mut AttentionConfig)) -> SparseAttention {
    let mut config = AttentionConfig::default();
    (config.group, config.unit, config.profile_every) = (64, Unit::Tile64, 1);
    (config.mean_density, config.sparse_below) = (Density::saturating(0.25), Some(Density::FULL));
    change(&mut config);
    config.init(2, 2, DIM, 0, &Device::flex()).unwrap()
}

fn train(attention: &mut SparseAttention, steps: std::ops::Range<u64>) -> Vec<StepReport> {
    let step = |step| {
        for block in 0..2 {
            attention
                .observe(block, &tokens(step, block), &tokens(step, block))
                .unwrap();
        }
        attention.end_step().unwrap()
    };
    steps.map(step).collect()
}

fn dense_steps(reports: &[StepReport]) -> usize {
    reports
        .iter()
        .take_while(|report| report.stage == Stage::Dense)
        .count()
}

fn density_of(attention: &SparseAttention, block: usize) -> f32 {
    attention
        .measure(block, &tokens(99, block), &tokens(99, block))
        .unwrap()
        .density
}

#[test]
fn stage_one_ends_on_skill_after_the_minimum_or_at_the_maximum() {
    let length = |skill, min, max| {
        let mut attention = module(|config| {
            (config.skill, config.min_dense_steps, config.max_dense_steps) = (skill, min, max)
        });
        let reports = train(&mut attention, 0..60);
        (dense_steps(&reports), reports)
    };
    let (switch, reports) = length(0.93, 1, None);
    assert!((2..60).contains(&switch), "{reports:?}");
    assert!(
        reports[switch - 1].skill.unwrap() >= 0.93 && reports[switch - 2].skill.unwrap() < 0.93
    );
    assert_eq!(length(0.0, 7, None).0, 7);
    assert_eq!(length(1.0, 1, Some(5)).0, 5);
}

#[test]
fn density_ramps_down_to_the_mean() {
    let mut attention = module(|config| (config.dense_steps, config.ramp_steps) = (Some(3), 5));
    let densities: Vec<f32> = train(&mut attention, 0..10)
        .iter()
        .map(|report| report.density)
        .collect();
    assert_eq!(densities[..3], [1.0; 3]);
    assert!(densities[2..8].is_sorted_by(|a, b| a > b), "{densities:?}");
    // A head's budget is rounded to sixteenths.
    assert!(
        densities[7..]
            .iter()
            .all(|density| (density - 0.25).abs() <= 1.0 / 32.0),
        "{densities:?}"
    );
}

#[test]
fn a_block_that_needs_most_keys_stays_dense() {
    let mut attention = module(|config| {
        (config.dense_steps, config.ramp_steps, config.budget) = (Some(5), 0, Budget::Mass);
        config.sparse_below = Some(Density::saturating(0.6));
    });
    assert_eq!(train(&mut attention, 0..6)[5].sparse_blocks, 1);
    assert!(density_of(&attention, 0) < 0.6);
    assert_eq!(density_of(&attention, 1), 1.0);
}

#[test]
fn a_fixed_density_overrides_the_ramp_and_the_dispatcher() {
    let mut attention = module(|config| {
        (config.dense_steps, config.density) = (Some(0), Some(Density::saturating(0.14)));
        config.sparse_below = Some(Density::saturating(0.0));
    });
    let first = train(&mut attention, 0..1)[0];
    assert_eq!(
        (first.stage, first.sparse_blocks, first.density),
        (Stage::Sparse, 2, 2.0 / 16.0 + 1.0 / 64.0)
    );
    assert_eq!(density_of(&attention, 1), first.density);
}

#[test]
fn learning_leaves_the_models_gradient_alone() {
    let x = tokens(0, 0).autodiff().require_grad();
    let mut attention = module(|_| {});
    let output = attention
        .forward(0, x.clone(), x.clone(), x.clone())
        .unwrap();
    let first = x.grad(&output.square().sum().backward()).unwrap();
    let again = dense_attention(x.clone(), x.clone(), x.clone()).unwrap();
    assert_eq!(
        first.into_data(),
        x.grad(&again.square().sum().backward())
            .unwrap()
            .into_data()
    );
    assert!(attention.end_step().unwrap().predictor_loss.is_some());

    let x = x.inner();
    attention.forward(0, x.clone(), x.clone(), x).unwrap();
    assert_eq!(attention.end_step().unwrap().predictor_loss, None);
}

#[test]
fn a_batch_that_is_not_finite_does_not_spoil_the_predictors() {
    let mut attention = module(|_| {});
    let (before, broken) = (attention.snapshot().tensors, tokens(0, 0) * f32::NAN);
    attention.observe(0, &broken, &broken).unwrap();
    attention.end_step().unwrap();
    assert_eq!(attention.snapshot().tensors, before);
}

#[test]
fn a_stored_snapshot_resumes_exactly_and_keeps_its_timed_calibration() {
    let timed = |config: &mut AttentionConfig| {
        (config.dense_steps, config.ramp_steps, config.sparse_below) = (Some(2), 4, None)
    };
    let (mut unbroken, mut resumed) = (module(timed), module(timed));
    train(&mut unbroken, 0..3);
    let Snapshot { state, tensors, .. } = unbroken.snapshot();
    let stored = serde_json::to_value(&state).unwrap();
    assert!(stored["schedule"]["calibration"]["limit"].is_number());
    resumed
        .restore(Snapshot::new(
            serde_json::from_str(&stored.to_string()).unwrap(),
            tensors.clone(),
        ))
        .unwrap();
    assert_eq!(train(&mut resumed, 3..9), train(&mut unbroken, 3..9));
    assert_eq!(resumed.snapshot().tensors, unbroken.snapshot().tensors);

    let mut other = AttentionConfig::default()
        .init(2, 3, DIM, 0, &Device::flex())
        .unwrap();
    assert!(
        other
            .restore(Snapshot::new(state, tensors))
            .unwrap_err()
            .to_string()
            .contains("[2, 3, 16, 16]")
    );
}

#[test]
fn the_window_attends_to_the_nearest_tiles_in_space() {
    let mut attention = module(|config| {
        (config.mode, config.density) = (Mode::Window, Some(Density::saturating(0.125)))
    });
    // Tile t and tile t + 8 lie side by side, far from all others.
    let positions: Vec<_> = (0..TOKENS as u32)
        .map(|token| [token / 64 % 8 * 100, token / 512, token % 64])
        .collect();
    attention.set_positions(&positions);
    let x = tokens(0, 1);
    let output = attention
        .attend(0, x.clone(), x.clone(), x.clone())
        .unwrap();
    let tile = |x: &Tensor<4>, index: usize| x.clone().narrow(2, 64 * index, 64);
    let near = Tensor::cat(vec![tile(&x, 3), tile(&x, 11)], 2);
    let expected = dense_attention(tile(&x, 3), near.clone(), near).unwrap();
    assert!(
        (tile(&output, 3) - expected)
            .abs()
            .max()
            .into_scalar::<f32>()
            < 1e-6
    );
}
