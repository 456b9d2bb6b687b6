//! Guards against a wrong update. The oracles are Burn's own optimisers.

use burn::module::Param;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamWConfig, AdjustLrFn, GradientsParams, ModuleOptimizer, MuonConfig};
use burn::tensor::{Device, TensorData};
use dsv_layers::squared_norm;
use dsv_random::Key;

use super::*;
use crate::Settings;
use crate::device::read;

const WEIGHT_DECAY: f32 = 0.3;

fn random(seed: u64, shape: [usize; 2]) -> Tensor<2> {
    let values = (0..(shape[0] * shape[1]) as u64).map(|at| Key::new(seed, "matrix").normal(at));
    Tensor::from_data(TensorData::new(values.collect(), shape), &Device::flex())
}

/// Five steps on one matrix, under Muon or else AdamW.
fn follow(shape: [usize; 2], muon: bool, mut reference: ModuleOptimizer) {
    let mut config = Settings::default().resolve().unwrap().train;
    (config.weight_decay, config.clip_norm, config.ema) = (WEIGHT_DECAY, 2.0, 0.2);
    let mut ours = Param::from_tensor(random(0, shape));
    let mut theirs = ours.clone().train();
    let mut average = ours.val();
    let mut optimizer = Optimizer::new(&ours, vec![muon.then_some(shape)], true);

    for (number, rate, norm, kept) in [
        (1, 0.025, 0.5_f32, 0.0),
        (2, 0.05, 15.0, 1.0 / 11.0),
        (3, 0.075, 1.0, 2.0 / 12.0),
        (4, 0.1, 5.0, 0.2),
        (5, 0.1, 25.0, 0.2),
    ] {
        let gradient = random(number, shape);
        let gradient = gradient.clone() * norm / gradient.square().sum().sqrt().unsqueeze();
        let gradients = vec![gradient.clone().flatten(0, 1)];
        let step = Update {
            totals: squared_norm(&gradients).repeat_dim(0, 2),
            gradients,
            rate,
            number,
            dtype: DType::F32,
            shards: None,
        };
        ours = optimizer.step(Hollow::of(ours), step, &config).unwrap();

        let mut gradients = GradientsParams::new();
        gradients.register(theirs.id, gradient * (2.0 / norm).min(1.0));
        theirs = reference.step(f64::from(rate), theirs, gradients);
        let expected = theirs.val().inner();
        average = average * kept + expected.clone() * (1.0 - kept);
        for gap in [
            ours.val() - expected,
            optimizer.averaged(&ours).val() - average.clone(),
        ] {
            let gap = read(gap.abs().max()).unwrap()[0];
            assert!(gap < 1e-5, "{shape:?}, update {number}: {gap}");
        }
    }
}

#[test]
fn adamw_follows_burns_on_clipped_gradients_and_averages_the_result() {
    let reference = AdamWConfig::new().with_beta_1(0.9).with_beta_2(0.95);
    let reference = reference.with_epsilon(1e-8).with_weight_decay(WEIGHT_DECAY);
    follow([2, 2], false, reference.init());
}

#[test]
fn muon_follows_burns_on_square_wide_and_tall_matrices() {
    let reference = MuonConfig::new()
        .with_adjust_lr_fn(AdjustLrFn::MatchRmsAdamW)
        .with_weight_decay(Some(WeightDecayConfig::new(WEIGHT_DECAY)));
    for shape in [[9, 9], [6, 20], [20, 6]] {
        follow(shape, true, reference.init());
    }
}
