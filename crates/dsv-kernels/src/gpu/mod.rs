//! The CubeCL paths. Each has three attention kernels: the forward pass and dQ walk a group's keys,
//! and dK with dV walks the groups that see some keys, so tiles need no atomics.

// In `#[cube]` code a compile-time `if` must stay apart from a run-time one, and remainders are
// written as the hardware computes them.
#![allow(
    clippy::collapsible_if,
    clippy::manual_is_multiple_of,
    clippy::too_many_arguments
)]

mod bitmap;
mod cuda;
mod dims;
mod few_keys;
mod inputs;
mod lists;
mod portable;
mod quota;
mod scan;
mod scoring;
mod tail;
#[cfg(test)]
mod tests;
mod top_k;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::empty;

use crate::KernelPath;
use crate::backend::Kernels;
use crate::problem::{Part, Problem, Quota, Scoring};
use inputs::{Inputs, Upstream};

/// dQ, dK and dV.
fn gradients(inputs: &Inputs, upstream: &Upstream) -> [CubeTensor; 3] {
    let (q, problem) = (&inputs.q, inputs.problem);
    let dq = empty(q, q.shape().dims::<4>(), q.dtype);
    let gradients = match problem.path {
        KernelPath::Portable => portable::backward(inputs, upstream, &dq),
        _ => cuda::backward(inputs, upstream, &dq),
    };
    let [dk, dv] = tail::finish_gradients(gradients.keys, &gradients.tail, problem);
    [dq, dk, dv]
}

impl Kernels for CubeBackend {
    fn forward(
        q: CubeTensor,
        k: CubeTensor,
        v: CubeTensor,
        bits: CubeTensor,
        problem: Problem,
    ) -> (CubeTensor, CubeTensor) {
        let [batch, heads, queries, head_dim] = q.shape().dims();
        let output = empty(&q, [batch, heads, queries, head_dim], q.dtype);
        let log_sum_exp = empty(&q, [batch, heads, queries], DType::F32);
        let inputs = Inputs::new([q, k, v, bits], problem);
        match problem.path {
            KernelPath::Portable => portable::forward(&inputs, &output, &log_sum_exp),
            _ => cuda::forward(&inputs, &output, &log_sum_exp),
        }
        (output, log_sum_exp)
    }

    fn backward(
        q: CubeTensor,
        k: CubeTensor,
        v: CubeTensor,
        bits: CubeTensor,
        output: CubeTensor,
        log_sum_exp: CubeTensor,
        d_output: CubeTensor,
        problem: Problem,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let inputs = Inputs::new([q, k, v, bits], problem);
        let [output, log_sum_exp, d_output] = [output, log_sum_exp, d_output].map(into_contiguous);
        let upstream = Upstream {
            output,
            log_sum_exp,
            d_output,
        };
        match few_keys::parts(&inputs) {
            1 => gradients(&inputs, &upstream),
            parts => few_keys::gradients_in(parts, inputs, upstream, gradients),
        }
        .into()
    }

    fn run_means(x: CubeTensor, run: usize, dtype: DType) -> CubeTensor {
        let [means] = tail::run_means([&into_contiguous(x)], run, dtype);
        means
    }

    fn select(
        queries: CubeTensor,
        keys: CubeTensor,
        quota: Quota,
        words: usize,
        scoring: Scoring,
    ) -> CubeTensor {
        match keys.dtype {
            DType::BF16 => cuda::select_on_tensor_cores(queries, keys, &quota, words, scoring),
            _ => scoring::Scorer::new(queries, keys, scoring).select(&quota, words),
        }
    }

    fn part_of(bits: CubeTensor, part: Part) -> CubeTensor {
        bitmap::part_of(&bits, &part)
    }

    fn unions(bits: CubeTensor, heads: usize, words: usize) -> CubeTensor {
        bitmap::unions(&bits, heads, words)
    }

    fn scores(queries: CubeTensor, keys: CubeTensor, scoring: Scoring) -> CubeTensor {
        match keys.dtype {
            DType::BF16 => cuda::scores_on_tensor_cores(queries, keys, scoring),
            _ => scoring::Scorer::scores(queries, keys, scoring),
        }
    }

    fn critical(queries: CubeTensor, keys: CubeTensor, mass: f32, scoring: Scoring) -> CubeTensor {
        scoring::critical(&Self::scores(queries, keys, scoring), scoring.units(), mass)
    }
}
