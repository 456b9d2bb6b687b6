//! Guards against a predictor that does not learn, and a profile that does not describe what the
//! kernels then select. The oracle is the whole attention matrix, from Burn's own operations.

use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::activation::softmax;
use burn::tensor::{Device, Tensor, TensorData};
use dsv_kernels::{Density, Pattern, Unit};
use dsv_random::Key;

use crate::{Loss, Observation, Optimizer, Predictor, PredictorConfig, Profile, Sample};

const HEADS: usize = 2;
const DIM: usize = 32;

fn random(key: Key, shape: [usize; 4]) -> Tensor<4> {
    let values = (0..shape.iter().product::<usize>() as u64).map(|i| key.normal(i));
    Tensor::from_data(TensorData::new(values.collect(), shape), &Device::flex())
}

/// Each run of 64 tokens has a topic in four columns, and queries seek the opposite topic, which
/// the first weights cannot know. The other columns carry louder topics of K that Q ignores.
fn batch(seed: u64, tokens: usize) -> (Tensor<4>, Tensor<4>) {
    let key = Key::new(seed, "batch");
    let topics = random(key, [HEADS, tokens.div_ceil(64), 1, DIM])
        .repeat_dim(2, 64)
        .reshape([1, HEADS as i64, -1, DIM as i64])
        .narrow(2, 0, tokens);
    let columns = |inside: f32, outside: f32| {
        let scales = (0..DIM)
            .map(|column| if column < 4 { inside } else { outside })
            .collect();
        Tensor::from_data(TensorData::new(scales, [1, 1, 1, DIM]), &Device::flex())
    };
    let noise = |which| random(key.with(which), [1, HEADS, tokens, DIM]) * 0.3;
    (
        topics.clone() * columns(-3.0, 0.0) + noise(0),
        topics * columns(2.0, 2.0) + noise(1),
    )
}

fn predictor(loss: Loss) -> Predictor {
    let config = PredictorConfig {
        loss,
        rank: 8,
        ..Default::default()
    };
    config
        .init(HEADS, DIM, Key::new(0, "weights"), &Device::flex())
        .unwrap()
}

fn observe(
    predictor: &Predictor,
    (q, k): &(Tensor<4>, Tensor<4>),
    pattern: Pattern,
) -> (Sample, Profile) {
    let sample = Sample::for_profiling(q, k, pattern, Key::new(0, "sample")).unwrap();
    let loss = predictor.study(q, k, &sample).unwrap();
    let mut profile = Profile::new(1);
    profile.update(0, Observation::new(&sample, &loss, k).unwrap().read());
    (sample, profile)
}

fn true_attention(q: Tensor<4>, k: Tensor<4>) -> Tensor<4> {
    softmax(q.matmul(k.swap_dims(2, 3)) / (DIM as f32).sqrt(), 3)
}

#[test]
fn both_losses_teach_a_predictor_which_keys_matter() {
    for (loss, unit) in [
        (Loss::Kl, Unit::Tile64),
        (Loss::Kl, Unit::Key),
        (Loss::Cosine, Unit::Tile64),
    ] {
        let pattern = Pattern::new(64, unit).unwrap();
        let mut predictor = predictor(loss);
        let skill = |predictor: &Predictor| {
            observe(predictor, &batch(1000, 4096), pattern)
                .1
                .skill(Density::saturating(0.125))
                .unwrap()
        };
        let before = skill(&predictor);
        let mut optimizer = Optimizer::new(&predictor);
        for step in 0..200 {
            let (q, k) = batch(step, 2000);
            let sample = Sample::for_learning(&q, &k, pattern, Key::new(step, "sample")).unwrap();
            let gradient = predictor.study(&q, &k, &sample).unwrap().gradient;
            optimizer.step(&mut predictor, gradient, 0.01);
        }
        let after = skill(&predictor);
        assert!(
            before < 0.5 && after > 0.9,
            "{loss:?} by {unit:?}: from {before} to {after}"
        );
    }
}

#[test]
fn the_profile_and_the_sample_agree_with_the_whole_attention_matrix() {
    for loss in [Loss::Kl, Loss::Cosine] {
        let pattern = Pattern::new(64, Unit::Tile64).unwrap();
        let predictor = predictor(loss);
        let (q, k) = batch(0, 2048);
        let (sample, profile) = observe(&predictor, &(q.clone(), k.clone()), pattern);
        assert_eq!(sample.queries.dims()[2], 2048 / 16);
        let budget = Density::saturating(0.25);
        let selection = predictor.select(&q, &k, pattern, &[budget; HEADS]).unwrap();
        let by_tile = true_attention(q, k.clone())
            .reshape([HEADS * 32, 64, 32, 64])
            .sum_dim(3)
            .mean_dim(1);
        let (by_tile, lists): (Vec<f32>, _) = (
            by_tile.into_data().iter().collect(),
            selection.to_lists().unwrap(),
        );
        let mut total = 0.0;
        for (index, head) in profile.blocks()[0].iter().enumerate() {
            let (mut recall, mut best) = (0.0, 0.0);
            for line in sample.groups.iter().map(|group| 32 * index + group) {
                let mut mass = by_tile[32 * line..][..32].to_vec();
                recall += lists[line].iter().map(|&tile| mass[tile]).sum::<f32>() / 2.0;
                mass.sort_by(|a, b| b.total_cmp(a));
                best += mass[..8].iter().sum::<f32>() / 2.0;
            }
            assert!(
                (head.recall(budget) - recall).abs() < 1e-4
                    && (head.best_recall(budget) - best).abs() < 1e-4,
                "{head:?}"
            );
            total += recall / HEADS as f32;
        }
        assert!((sample.recall(&selection).unwrap() - total).abs() < 1e-4);

        let counted = sample
            .queries
            .clone()
            .reshape([HEADS, 16, 8, DIM])
            .narrow(2, 0, 1)
            .reshape([1, HEADS, 16, DIM]);
        let critical = true_attention(counted, k)
            .sort_descending(3)
            .cumsum(3)
            .lower_elem(0.9)
            .float()
            .sum_dim(3)
            .mean_dim(2)
            + 1.0;
        for (head, critical) in profile.blocks()[0]
            .iter()
            .zip(critical.into_data().iter::<f32>())
        {
            assert!(
                (head.sparsity() - (1.0 - critical / 2048.0)).abs() < 1e-3,
                "{head:?}"
            );
        }
    }
}

#[test]
fn the_profile_moves_a_tenth_of_the_way_and_ignores_nan() {
    let mut profile = Profile::new(1);
    for recall in [0.2, f32::NAN, 0.7] {
        profile.update(0, vec![crate::HeadProfile::from_curve(|_| recall)]);
    }
    assert!((profile.blocks()[0][0].recall(Density::FULL) - 0.25).abs() < 1e-6);
}

#[test]
fn any_length_can_be_studied() {
    for (loss, queries, keys) in [
        (Loss::Kl, 1, 1),
        (Loss::Kl, 113, 1023),
        (Loss::Kl, 1023, 113),
        (Loss::Cosine, 113, 1),
    ] {
        let (q, k) = (batch(0, queries).0, batch(1, keys).1);
        let (sample, profile) = observe(
            &predictor(loss),
            &(q.clone(), k.clone()),
            Pattern::default(),
        );
        assert!((profile.blocks()[0][0].recall(Density::FULL) - 1.0).abs() < 1e-5);
        assert!(
            predictor(loss)
                .study(&q, &k, &sample)
                .unwrap()
                .gradient
                .is_finite()
                .all()
                .into_scalar::<bool>()
        );
    }
}

#[test]
fn the_optimizer_follows_burns_adamw() {
    let mut ours = predictor(Loss::Kl);
    let mut theirs = burn::module::Param::from_tensor(ours.weights().autodiff());
    let mut optimizer = Optimizer::new(&ours);
    let mut reference = AdamWConfig::new()
        .with_beta_2(0.99)
        .with_epsilon(1e-12)
        .with_weight_decay(1e-3)
        .init();
    for step in 0..5 {
        let gradient = random(Key::new(step, "gradient"), ours.weights().dims());
        optimizer.step(&mut ours, gradient.clone(), 0.1);
        let mut gradients = GradientsParams::new();
        gradients.register(theirs.id, gradient);
        theirs = reference.step(0.1, theirs, gradients);
    }
    assert!(
        (ours.weights() - theirs.val().inner())
            .abs()
            .max()
            .into_scalar::<f32>()
            < 1e-5
    );
}
