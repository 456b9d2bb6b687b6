//! The backward pass of dense attention on few keys, as in attention to a caption.
//!
//! dK and dV have one job for each tile of keys, which would leave most of a GPU idle. So the
//! queries are cut into parts that run as heads of their own, and the parts' dK and dV are added.

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{
    CUBE, Quad, buffer, cubes_for, empty, launch, len, multiprocessors, view, with_float,
};

use super::inputs::{Inputs, Upstream};
use crate::problem::Problem;

/// Queries in a part, at least.
const SHORTEST_PART: usize = 1024;
/// Jobs for each multiprocessor, at most.
const WAVES: usize = 4;

/// How many equal parts the queries are best cut into; 1 leaves them whole.
pub(super) fn parts(inputs: &Inputs) -> usize {
    let problem = &inputs.problem;
    let jobs = problem.heads * problem.pattern.units(problem.keys);
    let wave = multiprocessors(&inputs.q.client);
    if problem.selected.is_some() || jobs >= wave {
        return 1;
    }
    let most = (WAVES * wave / jobs).min(problem.queries / SHORTEST_PART);
    let equal = (1..=most).rfind(|&parts| problem.queries.is_multiple_of(parts));
    equal.unwrap_or(1)
}

/// dQ, dK and dV, by the `gradients` of the parts.
pub(super) fn gradients_in(
    parts: usize,
    inputs: Inputs,
    upstream: Upstream,
    gradients: fn(&Inputs, &Upstream) -> [CubeTensor; 3],
) -> [CubeTensor; 3] {
    let Problem {
        heads,
        queries,
        keys,
        head_dim,
        ..
    } = inputs.problem;
    let [q_shape, k_shape] = [&inputs.q, &inputs.k].map(|x| x.shape().dims::<4>());
    let cut = |x: &CubeTensor| view(x, [heads, parts, queries / parts, head_dim]);
    let repeated = [heads, parts, keys, head_dim];
    let [k, v] = between_parts([&inputs.k, &inputs.v], repeated, parts, keys * head_dim);
    let problem = Problem {
        heads: heads * parts,
        queries: queries / parts,
        ..inputs.problem
    };
    let tensors = [cut(&inputs.q), k, v, inputs.bits];
    let upstream = Upstream {
        output: cut(&upstream.output),
        log_sum_exp: view(&upstream.log_sum_exp, [heads, parts, queries / parts]),
        d_output: cut(&upstream.d_output),
    };
    let [dq, dk, dv] = gradients(&Inputs::new(tensors, problem), &upstream);
    let [dk, dv] = between_parts([&dk, &dv], k_shape, parts, keys * head_dim);
    [view(&dq, q_shape), dk, dv]
}

/// Brings K and V to `shape`, by repeating each head of `values` for its parts, or by summing over them.
fn between_parts(
    [k, v]: [&CubeTensor; 2],
    shape: [usize; 4],
    parts: usize,
    values: usize,
) -> [CubeTensor; 2] {
    let out = [(); 2].map(|()| empty(k, shape, k.dtype));
    with_float!(F of k, launch!(
        repeat_or_sum::<F>,
        &k.client,
        cubes_for(&k.client, len(&out[0]) / 4, CUBE),
        CUBE,
        buffer(k),
        buffer(v),
        buffer(&out[0]),
        buffer(&out[1]),
        parts,
        values / 4,
        len(&out[0]) < len(k)
    ));
    out
}

#[cube(launch_unchecked)]
fn repeat_or_sum<F: Float>(
    k: &[Vector<F, Const<4>>],
    v: &[Vector<F, Const<4>>],
    k_out: &mut [Vector<F, Const<4>>],
    v_out: &mut [Vector<F, Const<4>>],
    parts: usize,
    quads: usize,
    #[comptime] sum: bool,
) {
    let head = ABSOLUTE_POS / quads;
    let at = ABSOLUTE_POS % quads;
    if ABSOLUTE_POS < k_out.len() {
        if sum {
            let mut k_sum = Quad::new(0.0f32);
            let mut v_sum = Quad::new(0.0f32);
            for part in head * parts..(head + 1) * parts {
                k_sum += Quad::cast_from(k[part * quads + at]);
                v_sum += Quad::cast_from(v[part * quads + at]);
            }
            k_out[ABSOLUTE_POS] = Vector::cast_from(k_sum);
            v_out[ABSOLUTE_POS] = Vector::cast_from(v_sum);
        } else {
            k_out[ABSOLUTE_POS] = k[head / parts * quads + at];
            v_out[ABSOLUTE_POS] = v[head / parts * quads + at];
        }
    }
}
