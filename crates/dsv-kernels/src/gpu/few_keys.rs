//! The backward pass of dense attention on few keys, as in attention to a caption.
//!
//! dK and dV have one job for each tile of keys, which would leave most of a GPU idle. So the
//! queries are cut into parts that run as heads of their own, and the parts' dK and dV are added.

use burn::backend::TensorMetadata;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;

use super::launch::multiprocessors;
use super::layers::{column_sums, view};
use super::{Inputs, Upstream, gradients};
use crate::problem::Problem;

/// Queries in a part, at least.
const SHORTEST_PART: usize = 1024;
/// Jobs for each multiprocessor, at most.
const WAVES: usize = 4;

/// How many equal parts the queries are best cut into; 1 leaves them whole.
pub(super) fn parts(inputs: &Inputs) -> usize {
    let problem = &inputs.problem;
    let (jobs, wave) = (
        problem.heads * problem.pattern.units(problem.keys),
        multiprocessors(&inputs.q.client),
    );
    if problem.selected.is_some() || jobs >= wave {
        return 1;
    }
    let most = (WAVES * wave / jobs).min(problem.queries / SHORTEST_PART);
    let equal = (1..=most).rfind(|&parts| problem.queries.is_multiple_of(parts));
    equal.unwrap_or(1)
}

/// dQ, dK and dV.
pub(super) fn gradients_in(parts: usize, inputs: Inputs, upstream: Upstream) -> [CubeTensor; 3] {
    let Problem {
        heads,
        queries,
        keys,
        head_dim,
        ..
    } = inputs.problem;
    let [q_shape, k_shape] = [&inputs.q, &inputs.k].map(|x| x.shape().dims::<4>());
    let cut = |x: &CubeTensor| view(x, [heads, parts, queries / parts, head_dim]);
    let repeat = |x: &CubeTensor| {
        let shape = [heads, parts, keys * head_dim];
        let all = CubeBackend::float_expand(view(x, [heads, 1, shape[2]]), shape.into());
        view(&into_contiguous(all), [heads, parts, keys, head_dim])
    };
    let problem = Problem {
        heads: heads * parts,
        queries: queries / parts,
        ..inputs.problem
    };
    let tensors = [
        cut(&inputs.q),
        repeat(&inputs.k),
        repeat(&inputs.v),
        inputs.bits,
    ];
    let upstream = Upstream {
        output: cut(&upstream.output),
        log_sum_exp: view(&upstream.log_sum_exp, [heads, parts, queries / parts]),
        d_output: cut(&upstream.d_output),
    };
    let [dq, dk, dv] = gradients(&Inputs::new(tensors, problem), &upstream);
    let sum = |x: CubeTensor| {
        let sums = column_sums(&view(&x, [heads, parts, keys * head_dim]));
        view(
            &cast(view(&sums, [heads * keys * head_dim]), x.dtype),
            k_shape,
        )
    };
    [view(&dq, q_shape), sum(dk), sum(dv)]
}
