//! Means over runs of tokens, the weight of each in the tail, and the way back for their gradients.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_common::TAIL_RUN;
use dsv_compute::launch::Quad;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch};
use half::bf16;

use super::dims::{Dims, dims};
use crate::problem::Problem;

const RUN: u32 = TAIL_RUN as u32;

/// How many keys of `run` the group `line` left out: the weight of the run's mean in its softmax.
#[cube]
pub fn unselected(bits: &[u32], line: u32, run: u32, dims: &Dims) -> u32 {
    let mut count = 0u32;
    if run < dims.runs {
        let bitmap = (line * dims.words) as usize;
        let keys = min(dims.keys - run * RUN, RUN);
        if dims.unit == 1 {
            let word = bitmap + 2 * run as usize;
            count = keys - bits[word].count_ones() - bits[word + 1].count_ones();
        } else {
            let unit = select(dims.unit == RUN, run, run / 2);
            count = select(
                (bits[bitmap + unit as usize / 32] >> (unit % 32)) & 1 == 0,
                keys,
                0u32,
            );
        }
    }
    count
}

/// The mean of each `run` of tokens in the contiguous `x`, as `dtype`.
pub fn run_means(x: &CubeTensor, run: usize, dtype: DType) -> CubeTensor {
    let [batch, heads, tokens, width] = x.shape().dims();
    let out = empty(x, [batch, heads, tokens.div_ceil(run), width], dtype);
    let client = &x.client;
    let len = out.shape().num_elements() / 4;
    macro_rules! between {
        ($from:ty, $to:ty) => {
            launch!(
                average::<$from, $to>,
                client,
                cubes_for(client, len, CUBE),
                CUBE,
                buffer(x),
                buffer(&out),
                len as u32,
                tokens as u32,
                width as u32 / 4,
                run as u32
            )
        };
    }
    match (x.dtype, dtype) {
        (DType::BF16, DType::BF16) => between!(bf16, bf16),
        (DType::BF16, _) => between!(bf16, f32),
        _ => between!(f32, f32),
    }
    out
}

#[cube(launch_unchecked)]
fn average<I: Float, O: Float>(
    x: &[Vector<I, Const<4>>],
    out: &mut [Vector<O, Const<4>>],
    len: u32,
    tokens: u32,
    quads: u32,
    run: u32,
) {
    let position = ABSOLUTE_POS as u32;
    if position < len {
        let runs = tokens.div_ceil(run);
        let head = position / quads / runs;
        let first = position / quads % runs * run;
        let start = (head * tokens + first) * quads + position % quads;
        let count = min(run, tokens - first);
        let mut sum = Quad::new(0.0f32);
        for token in 0..count {
            sum += Quad::cast_from(x[(start + token * quads) as usize]);
        }
        out[ABSOLUTE_POS] = Vector::cast_from(sum / Quad::new(f32::cast_from(count)));
    }
}

/// The whole gradient of K or V in the path's type: the keys' own, and their share of the means'.
pub fn finish_gradient(keys: CubeTensor, means: CubeTensor, problem: Problem) -> CubeTensor {
    let dtype = problem.path.dtype();
    if !problem.pattern.tail() && keys.dtype == dtype {
        return keys;
    }
    let out = empty(&keys, keys.shape().dims::<4>(), dtype);
    let client = &keys.client;
    let len = out.shape().num_elements() / 4;
    macro_rules! between {
        ($from:ty, $to:ty) => {
            launch!(
                spread::<$from, $to>,
                client,
                cubes_for(client, len, CUBE),
                CUBE,
                buffer(&keys),
                buffer(&means),
                buffer(&out),
                dims(&problem),
                problem.head_dim as u32 / 4
            )
        };
    }
    match (keys.dtype, dtype) {
        (DType::BF16, _) => between!(bf16, bf16),
        (_, DType::BF16) => between!(f32, bf16),
        _ => between!(f32, f32),
    }
    out
}

#[cube(launch_unchecked)]
fn spread<I: Float, O: Float>(
    keys: &[Vector<I, Const<4>>],
    means: &[Vector<I, Const<4>>],
    out: &mut [Vector<O, Const<4>>],
    dims: &Dims,
    #[comptime] quads: u32,
) {
    let row = ABSOLUTE_POS as u32 / quads;
    if row < dims.heads * dims.keys {
        let mut sum = Quad::cast_from(keys[ABSOLUTE_POS]);
        if dims.runs > 0 {
            let head = row / dims.keys;
            let run = row % dims.keys / RUN;
            let mean =
                means[((head * dims.runs + run) * quads + ABSOLUTE_POS as u32 % quads) as usize];
            sum += Quad::cast_from(mean)
                * Quad::new(1.0 / f32::cast_from(min(dims.keys - run * RUN, RUN)));
        }
        out[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}
