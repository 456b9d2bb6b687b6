//! Means over runs of tokens, the weight of each in the tail, and the way back for their gradients.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_common::TAIL_RUN;
use dsv_compute::launch::{CUBE, Quad, cubes_for, empty, launch, list};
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

/// The mean of each `run` of tokens in contiguous `tensors` of one shape and type, as `dtype`.
pub fn run_means<const N: usize>(
    tensors: [&CubeTensor; N],
    run: usize,
    dtype: DType,
) -> [CubeTensor; N] {
    let x = tensors[0];
    let [batch, heads, tokens, width] = x.shape().dims();
    let out = tensors.map(|x| empty(x, [batch, heads, tokens.div_ceil(run), width], dtype));
    let client = &x.client;
    let len = out[0].shape().num_elements() / 4;
    macro_rules! between {
        ($from:ty, $to:ty) => {
            launch!(
                average::<$from, $to>,
                client,
                cubes_for(client, len, CUBE),
                CUBE,
                list(tensors),
                list(&out),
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
    tensors: &Sequence<Box<[Vector<I, Const<4>>]>>,
    out: &mut Sequence<Box<[Vector<O, Const<4>>]>>,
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
        #[unroll]
        for i in 0..tensors.len() {
            let mut sum = Quad::new(0.0f32);
            for token in 0..count {
                sum += Quad::cast_from(tensors.index(i)[(start + token * quads) as usize]);
            }
            out.index_mut(i)[ABSOLUTE_POS] =
                Vector::cast_from(sum / Quad::new(f32::cast_from(count)));
        }
    }
}

/// The whole gradients of K and V in the path's type: the keys' own, and their share of the means'.
pub fn finish_gradients(
    keys: [CubeTensor; 2],
    means: &[CubeTensor; 2],
    problem: Problem,
) -> [CubeTensor; 2] {
    let dtype = problem.path.dtype();
    if !problem.pattern.tail() && keys[0].dtype == dtype {
        return keys;
    }
    let out = keys
        .each_ref()
        .map(|x| empty(x, x.shape().dims::<4>(), dtype));
    let client = &keys[0].client;
    let len = out[0].shape().num_elements() / 4;
    macro_rules! between {
        ($from:ty, $to:ty) => {
            launch!(
                spread::<$from, $to>,
                client,
                cubes_for(client, len, CUBE),
                CUBE,
                list(&keys),
                list(means),
                list(&out),
                dims(&problem),
                problem.head_dim as u32 / 4
            )
        };
    }
    match (keys[0].dtype, dtype) {
        (DType::BF16, _) => between!(bf16, bf16),
        (_, DType::BF16) => between!(f32, bf16),
        _ => between!(f32, f32),
    }
    out
}

#[cube(launch_unchecked)]
fn spread<I: Float, O: Float>(
    keys: &Sequence<Box<[Vector<I, Const<4>>]>>,
    means: &Sequence<Box<[Vector<I, Const<4>>]>>,
    out: &mut Sequence<Box<[Vector<O, Const<4>>]>>,
    dims: &Dims,
    #[comptime] quads: u32,
) {
    let row = ABSOLUTE_POS as u32 / quads;
    if row < dims.heads * dims.keys {
        let run = row % dims.keys / RUN;
        let at = (row / dims.keys * dims.runs + run) * quads + ABSOLUTE_POS as u32 % quads;
        let share = Quad::new(1.0 / f32::cast_from(min(dims.keys - run * RUN, RUN)));
        #[unroll]
        for i in 0..keys.len() {
            let mut sum = Quad::cast_from(keys.index(i)[ABSOLUTE_POS]);
            if dims.runs > 0 {
                sum += Quad::cast_from(means.index(i)[at as usize]) * share;
            }
            out.index_mut(i)[ABSOLUTE_POS] = Vector::cast_from(sum);
        }
    }
}
