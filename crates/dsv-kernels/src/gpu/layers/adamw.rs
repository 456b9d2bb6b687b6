//! AdamW's two kernels.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::sums::{cube_sum, team};
use super::{len, owned};
use crate::gpu::launch::{CUBE, buffer, cubes_for, empty, launch};
use crate::layers::AdamWStep;

/// Values that a unit adds up, at least, before another cube joins in.
const SHORTEST_SUM: usize = 16;

#[derive(CubeType, CubeLaunch)]
struct State {
    value: Box<[f32]>,
    mean: Box<[f32]>,
    square: Box<[f32]>,
    average: Box<[f32]>,
}

#[derive(CubeType, CubeLaunch)]
struct Factors {
    gradient_scale: f32,
    keep_mean: f32,
    keep_square: f32,
    keep_value: f32,
    keep_average: f32,
    /// Both include the correction for moments that start at zero.
    rate: f32,
    square_scale: f32,
    epsilon: f32,
}

/// Updates a state's tensors, given in order. Each is changed in place unless it is shared.
pub fn step(gradient: CubeTensor, state: Vec<CubeTensor>, step: AdamWStep) -> Vec<CubeTensor> {
    let gradient = &into_contiguous(gradient);
    let (client, count) = (&gradient.client, len(gradient));
    let state: Vec<_> = state.into_iter().map(owned).collect();
    let [value, mean, square] = [0, 1, 2].map(|at| buffer(&state[at]));
    let average = buffer(
        &state
            .get(3)
            .cloned()
            .unwrap_or_else(|| empty(gradient, [1], DType::F32)),
    );
    let [mean_bias, square_bias] = step.biases();
    let factors = FactorsLaunch::new(
        step.gradient_scale,
        step.betas[0],
        step.betas[1],
        1.0 - step.rate * step.weight_decay,
        step.average_decay,
        step.rate / mean_bias,
        square_bias.recip(),
        step.epsilon,
    );
    launch!(
        update,
        client,
        cubes_for(client, count, CUBE),
        CUBE,
        buffer(gradient),
        StateLaunch::new(value, mean, square, average),
        factors,
        count as u32,
        state.len() > 3
    );
    state
}

pub fn squared_norm(tensors: Vec<CubeTensor>) -> CubeTensor {
    let cubes = |x: &CubeTensor| team(&x.client, len(x) / (SHORTEST_SUM * CUBE as usize), 1);
    let sum = |x: &CubeTensor, cubes: usize, out: &CubeTensor, first: usize, square: bool| {
        launch!(
            sum_values,
            &x.client,
            CubeCount::Static(cubes as u32, 1, 1),
            CUBE,
            buffer(x),
            buffer(out),
            len(x) as u32,
            first as u32,
            square
        )
    };
    let partial = empty(&tensors[0], [tensors.iter().map(cubes).sum()], DType::F32);
    let mut first = 0;
    for x in tensors.into_iter().map(into_contiguous) {
        sum(&x, cubes(&x), &partial, first, true);
        first += cubes(&x);
    }
    let total = empty(&partial, [1], DType::F32);
    sum(&partial, 1, &total, 0, false);
    total
}

#[cube]
fn follow(old: f32, new: f32, keep: f32) -> f32 {
    old * keep + new * (1.0f32 - keep)
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn update(
    gradient: &[f32],
    state: &mut State,
    factors: &Factors,
    count: u32,
    #[comptime] averaged: bool,
) {
    let at = ABSOLUTE_POS;
    if at < count as usize {
        let gradient = gradient[at] * factors.gradient_scale;
        let mean = follow(state.mean[at], gradient, factors.keep_mean);
        let square = follow(state.square[at], gradient * gradient, factors.keep_square);
        let spread = (square * factors.square_scale).sqrt() + factors.epsilon;
        let value = state.value[at] * factors.keep_value - mean / spread * factors.rate;
        if averaged {
            state.average[at] = follow(state.average[at], value, factors.keep_average);
        }
        state.value[at] = value;
        state.mean[at] = mean;
        state.square[at] = square;
    }
}

/// Each cube writes its share of the sum of `x`, or of its squares, from `out[first]` on.
#[cube(launch_unchecked, create_dummy_kernel)]
fn sum_values(x: &[f32], out: &mut [f32], count: u32, first: u32, #[comptime] square: bool) {
    let mut sum = 0.0f32;
    for at in range_stepped(CUBE_POS_X * CUBE + UNIT_POS, count, CUBE_COUNT_X * CUBE) {
        let value = x[at as usize];
        if square {
            sum += value * value;
        } else {
            sum += value;
        }
    }
    let total = cube_sum(Vector::<f32, Const<1>>::new(sum), comptime!(CUBE as usize));
    if UNIT_POS == 0 {
        out[(first + CUBE_POS_X) as usize] = total.extract(0usize);
    }
}
