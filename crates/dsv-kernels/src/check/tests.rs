//! Guards every path that this machine can run against wrong results: on the self-check's own
//! cases, and on seeded random ones.

use burn::tensor::Device;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::scoring::Scores;
use super::{Depth, attention, run, scoring};
use crate::devices::{cuda, wgpu};
use crate::{KernelPath, Pattern, Unit};

fn self_check(device: &Device, depth: Depth) {
    let mut count = 0;
    let mut failures = Vec::new();
    run(device, depth, |outcome| {
        println!("{} on {}: {}", outcome.name, outcome.path, outcome.detail);
        count += 1;
        failures.extend((!outcome.passed).then_some(outcome));
    });
    assert!(count > 0 && failures.is_empty(), "{failures:#?}");
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![select(vec![1, 113, 1023]), 1..400usize]
}

fn patterns() -> impl Strategy<Value = Pattern> {
    (
        select(vec![32, 64, 128]),
        select(vec![Unit::Key, Unit::Tile64, Unit::Tile128]),
        any::<bool>(),
    )
        .prop_map(|(group, unit, tail)| Pattern::new(group, unit).unwrap().with_tail(tail))
}

fn budgets() -> impl Strategy<Value = [f32; 2]> {
    proptest::array::uniform2(prop_oneof![1 => Just(0.0), 1 => Just(1.0), 4 => 0.0f32..1.0])
}

/// Every head dimension is a kernel to compile, so GPUs get fewer of them.
fn random_cases(device: &Device, cases: u32, head_dims: &[usize]) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2502),
        failure_persistence: None,
        max_shrink_iters: 8,
        ..Config::default()
    };
    let sparse = proptest::option::weighted(0.85, (patterns(), budgets()));
    let attention = (
        1..3usize,
        lengths(),
        lengths(),
        select(head_dims.to_vec()),
        sparse,
        select(vec![1.0, 8.0]),
        any::<u64>(),
    )
        .prop_map(
            |(batch, queries, keys, head_dim, sparse, logits, seed)| attention::Case {
                // The largest errors of only a few queries differ twofold by chance.
                batch: batch.max(32 / queries),
                queries,
                keys,
                head_dim,
                sparse,
                logits,
                seed,
            },
        );
    let result = TestRunner::new(config.clone()).run(&attention, |case| {
        let mut verdicts = KernelPath::available(device)
            .iter()
            .map(|&path| case.check(device, path));
        verdicts.try_for_each(|verdict| verdict.map(drop).map_err(TestCaseError::fail))
    });
    result.unwrap();

    let scores = select(vec![Scores::Spread, Scores::Clustered, Scores::Tied]);
    let scoring = (
        lengths(),
        lengths(),
        patterns(),
        budgets(),
        scores,
        any::<u64>(),
    )
        .prop_map(|(queries, keys, pattern, budgets, scores, seed)| {
            let runs = [pattern.group() / 8, pattern.unit().keys().min(16)];
            scoring::Case {
                queries,
                keys: keys * runs[1] - runs[1] / 2,
                rank: 16,
                pattern,
                runs,
                budgets,
                scores,
                required: (seed % 4) as usize,
                seed,
            }
        });
    TestRunner::new(config)
        .run(&scoring, |case| {
            case.check(device, KernelPath::fastest(device))
                .map(drop)
                .map_err(TestCaseError::fail)
        })
        .unwrap();
}

#[test]
fn the_cpu_path_passes_the_self_check() {
    self_check(&Device::flex(), Depth::Full);
}

#[test]
fn the_cpu_path_passes_random_cases() {
    random_cases(&Device::flex(), 96, &[5, 32, 64, 96, 128, 256]);
}

#[test]
fn the_portable_path_passes_the_self_check() {
    wgpu().inspect(|device| self_check(device, Depth::Full));
}

#[test]
fn the_portable_path_passes_random_cases() {
    wgpu().inspect(|device| random_cases(device, 32, &[5, 64]));
}

#[test]
fn the_cuda_paths_pass_the_self_check() {
    cuda().inspect(|device| self_check(device, Depth::Full));
}

#[test]
fn the_cuda_paths_pass_the_large_cases() {
    cuda().inspect(|device| self_check(device, Depth::Large));
}

#[test]
fn the_cuda_paths_pass_random_cases() {
    cuda().inspect(|device| random_cases(device, 64, &[128]));
}

#[test]
fn the_check_rejects_a_result_for_another_selection() {
    let device = Device::flex();
    let case = attention::cases()[0];
    let inputs = case.inputs(KernelPath::Cpu.dtype());
    let one_short = case
        .selection(1, &device, |item, head, group| {
            case.units(item, head, group).split_off(1)
        })
        .unwrap();
    let tensors = case.upload(&inputs, &device, KernelPath::Cpu.dtype());
    let results = attention::differentiate(KernelPath::Cpu, tensors, one_short.as_ref()).unwrap();
    assert!(case.judge(results, &inputs).is_err());
}
