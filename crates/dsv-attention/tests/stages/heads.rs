//! Guards the measurements by head. The oracle is the whole attention matrix.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use dsv_attention::{Density, HeadMeasurement, SparseAttention};
use dsv_random::Key;

use crate::{DIM, TOKENS, module, random, tokens, train};

fn sparse(tail: bool) -> SparseAttention {
    module(|config| {
        (config.dense_steps, config.tail) = (Some(0), tail);
        config.density = Some(Density::saturating(0.25));
    })
}

fn values(x: Tensor<4>) -> Vec<f32> {
    x.into_data().iter().collect()
}

#[test]
fn heads_agree_with_the_whole_attention_matrix() {
    // All groups hold the same queries, so it does not matter which are sampled.
    let q =
        random(Key::new(0, "q"), [1, 2, 1, DIM]) + random(Key::new(1, "q"), [1, 2, 64, DIM]) * 2.0;
    let (q, k, v) = (q.repeat_dim(2, TOKENS / 64), tokens(1, 0), tokens(2, 0));
    let attention = sparse(false);
    let measured = attention.measure_heads(0, &q, &k, &v).unwrap();
    let attended = attention.attended_keys(0, 200, &q, &k).unwrap();
    assert_eq!(attended.queries, 192..256);

    for (head, measured) in measured.iter().enumerate() {
        let [q, k, v] = [&q, &k, &v].map(|x| x.clone().narrow(1, head, 1));
        let (q, keys) = (q.narrow(2, 0, 64), &attended.heads[head]);
        let scores = q.matmul(k.swap_dims(2, 3)) / (DIM as f32).sqrt();
        let matrix = softmax(scores.clone(), 3);
        let mass = values(matrix.clone().mean_dim(2));
        let recall: f32 = keys.iter().map(|&key| mass[key]).sum();

        let mask: Vec<f32> = (0..TOKENS)
            .map(|key| f32::from(keys.contains(&key)))
            .collect();
        let mask =
            Tensor::<1>::from_floats(mask.as_slice(), &v.device()).reshape([1, 1, 1, TOKENS]);
        let kept = matrix.clone() * mask;
        let (output, dense) = (
            (kept.clone() / kept.sum_dim(3)).matmul(v.clone()),
            matrix.matmul(v),
        );
        let norm = |x: Tensor<4>| x.square().sum().into_scalar::<f32>().sqrt();

        let by_tile =
            |keys: &[f32]| -> Vec<f32> { keys.chunks(64).map(|it| it.iter().sum()).collect() };
        let (mass, pooled) = (by_tile(&mass), by_tile(&values(scores.mean_dim(2))));
        let gain = |ranking: &[f32]| {
            let mut tiles: Vec<usize> = (0..16).collect();
            tiles.sort_by(|&a, &b| ranking[b].total_cmp(&ranking[a]));
            tiles[..4].iter().map(|&tile| mass[tile]).sum::<f32>() - 0.25
        };
        assert_eq!(keys.len(), 256);
        for (found, expected) in [
            (measured.density, 0.25),
            (measured.recall, recall),
            (measured.error, norm(output - dense.clone()) / norm(dense)),
            (measured.skill(), (recall - 0.25) / gain(&mass)),
            (measured.pooled_skill(), gain(&pooled) / gain(&mass)),
        ] {
            assert!(
                (found - expected).abs() < 1e-4,
                "{measured:?}: {found} is not {expected}"
            );
        }
    }
}

#[test]
fn the_mean_of_the_heads_is_the_blocks_and_a_dense_block_has_no_error() {
    let (attention, x) = (sparse(true), tokens(0, 1));
    let mean = HeadMeasurement::mean(&attention.measure_heads(1, &x, &x, &x).unwrap());
    let block = attention.measure(1, &x, &x).unwrap();
    assert!((mean.recall - block.recall).abs() < 1e-6 && mean.density == block.density);

    let dense = HeadMeasurement::mean(&attention.dense().measure_heads(1, &x, &x, &x).unwrap());
    assert_eq!((dense.recall, dense.density, dense.error), (1.0, 1.0, 0.0));
    assert_eq!(dense.skill(), mean.skill());
    let refused = attention.attended_keys(0, TOKENS, &x, &x).unwrap_err();
    assert!(refused.to_string().contains("no query 1024"));
}

#[test]
fn the_profile_moves_once_a_step_however_many_batches_it_has() {
    // Even attention has a sparsity of 0.1, whichever queries are sampled.
    let (even, broken) = (tokens(0, 0) * 0.0, tokens(0, 0) * f32::NAN);
    let mut attention = module(|_| {});
    train(&mut attention, 0..1);
    let before = attention.status()[0].sparsity[0];
    for x in [&even, &even, &broken, &even] {
        attention.observe(0, x, x).unwrap();
    }
    attention.end_step().unwrap();
    let after = attention.status()[0].sparsity[0];
    assert!(
        before > 0.5 && (after - (0.9 * before + 0.01)).abs() < 1e-3,
        "{before} to {after}"
    );
}
