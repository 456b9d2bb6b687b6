//! Cases that fill a GPU: many more jobs than multiprocessors, and tensors of over 2^31 elements.

use burn::tensor::{Device, Tensor};
use dsv_compute::check::Verdict;
use dsv_compute::spare_memory;

use super::attention::{Case, HEADS, differentiate};
use super::outcome::Outcome;
use super::scoring;
use crate::{KernelPath, Pattern, Unit};

const LONG: usize = 1023;
const SHORT: usize = 65;
const HEAD_DIM: usize = 128;
const BATCH: usize = (1 << 31) / (HEADS * LONG * HEAD_DIM) + 2;

/// Large tensors alive at once, with room for the allocator's rounding.
const LIVE_TENSORS: usize = 8;

pub fn many_jobs(device: &Device, path: KernelPath, report: &mut impl FnMut(Outcome)) {
    for (unit, tail, budgets) in [
        (Unit::Tile128, false, [0.0, 0.3]),
        (Unit::Tile128, true, [0.2, 0.7]),
        (Unit::Key, true, [0.1, 0.7]),
    ] {
        let sparse = Some((
            Pattern::new(128, unit)
                .expect("a valid group")
                .with_tail(tail),
            budgets,
        ));
        let case = Case {
            batch: 48,
            queries: 600,
            keys: 700,
            head_dim: HEAD_DIM,
            sparse,
            logits: 1.0,
            seed: 0,
        };
        report(Outcome::new(case, path, case.check(device, path)));
    }
}

/// Selects among more scores than are stored at a time, which takes several launches.
pub fn many_scores(device: &Device, path: KernelPath, report: &mut impl FnMut(Outcome)) {
    let case = scoring::Case {
        queries: 1 << 17,
        keys: 200_001,
        rank: 16,
        pattern: Pattern::new(128, Unit::Key).expect("a valid group"),
        runs: [16, 1],
        budgets: [0.01, 0.002],
        scores: scoring::Scores::Spread,
        required: 0,
        seed: 0,
    };
    report(Outcome::new(case, path, case.check_top_k(device, path)));
}

/// Checks long queries, then long keys, as the last item of a huge batch of zeros.
pub fn many_elements(device: &Device, path: KernelPath, report: &mut impl FnMut(Outcome)) {
    let device = device.clone().without_autodiff();
    let needed = LIVE_TENSORS * BATCH * HEADS * LONG * HEAD_DIM * path.dtype().size();
    if spare_memory(&device).is_none_or(|bytes| bytes < needed as u64) {
        let reason = format!("skipped: it needs {} GiB of device memory", needed >> 30);
        return report(Outcome::new(
            "attention over 2^31 elements",
            path,
            Ok(reason),
        ));
    }
    for (queries, keys) in [(LONG, SHORT), (SHORT, LONG)] {
        let sparse = Some((Pattern::default().with_tail(true), [0.3, 0.6]));
        let case = Case {
            batch: 1,
            queries,
            keys,
            head_dim: HEAD_DIM,
            sparse,
            logits: 1.0,
            seed: 0,
        };
        report(Outcome::new(
            format!("{case}, over 2^31 elements"),
            path,
            check(&case, &device, path),
        ));
        device.memory_cleanup();
    }
}

fn check(case: &Case, device: &Device, path: KernelPath) -> Verdict {
    let inputs = case.inputs(path.dtype());
    let tensors = case.upload(&inputs, device, path.dtype()).map(|last| {
        let [_, heads, tokens, head_dim] = last.dims();
        Tensor::zeros([BATCH, heads, tokens, head_dim], (device, path.dtype()))
            .slice_assign(BATCH - 1..BATCH, last)
    });
    let selection = case.selection(BATCH, device, |_, head, group| case.units(0, head, group));
    let results = selection.and_then(|selection| differentiate(path, tensors, selection.as_ref()));
    case.judge(
        results
            .map_err(|error| error.to_string())?
            .map(|x| x.narrow(0, BATCH - 1, 1)),
        &inputs,
    )
}
