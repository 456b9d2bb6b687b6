//! Guards the adaptive group size, on tokens whose shared keys are known by construction.

use burn::tensor::{Device, Tensor, TensorData};
use dsv_attention::{AttentionConfig, Density, SparseAttention};
use dsv_random::Key;

/// Each `run` of tokens has a direction of its own, so its queries want its keys and no others.
fn runs_of(run: usize) -> Tensor<4> {
    let key = Key::new(0, "noise");
    let value =
        |at: usize| 9.0 * f32::from(at % 32 == at / 32 / run) + 0.01 * key.normal(at as u64);
    let values = (0..1024 * 32).map(value).collect();
    Tensor::from_data(TensorData::new(values, [1, 1, 1024, 32]), &Device::flex())
}

fn module(group: usize, overlap: Option<f64>) -> SparseAttention {
    let mut config = AttentionConfig::default();
    (config.group, config.group_overlap, config.dense_steps) = (group, overlap, Some(2));
    config.density = Some(Density::saturating(0.14));
    config.init(1, 1, 32, 0, &Device::flex()).unwrap()
}

#[test]
fn stage_two_takes_the_largest_group_whose_queries_agree() {
    for (run, largest, overlap, expected) in [
        (128, 128, Some(0.8), 128),
        (64, 128, Some(0.8), 64),
        (32, 128, Some(0.8), 32),
        (128, 64, Some(0.8), 64),
        (32, 128, None, 128),
        // In a group of two runs, one other query in three wants the same keys.
        (64, 128, Some(0.28), 128),
        (64, 128, Some(0.34), 64),
    ] {
        let (mut attention, x) = (module(largest, overlap), runs_of(run));
        for _ in 0..2 {
            assert_eq!(attention.pattern().group(), largest);
            attention.observe(0, &x, &x).unwrap();
            attention.end_step().unwrap();
        }
        let mut resumed = module(largest, overlap);
        resumed.restore(attention.snapshot()).unwrap();
        for attention in [attention.dense(), attention, resumed] {
            let queries = attention.attended_keys(0, 0, &x, &x).unwrap().queries;
            assert_eq!(queries, 0..expected, "runs of {run} at {overlap:?}");
        }
    }
}
