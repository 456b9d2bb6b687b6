//! AdamW and the norm of the gradients, each on many tensors a launch.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch, len, list};

use super::lists::{columns, grid, longest, start, stride};
use super::sums::cube_sum;

/// Values that a unit adds up, at least, before another cube joins in.
const SHORTEST_SUM: usize = 64;

#[derive(Clone, Copy, CubeType, CubeLaunch)]
pub struct Factors {
    pub gradient_scale: f32,
    pub keep_mean: f32,
    pub keep_square: f32,
    pub keep_value: f32,
    pub keep_average: f32,
    /// Both include the correction for moments that start at zero.
    pub rate: f32,
    pub square_scale: f32,
    pub epsilon: f32,
}

fn lanes(tensors: &[CubeTensor]) -> usize {
    let in_quads = tensors.iter().all(|x| len(x).is_multiple_of(4));
    if in_quads { 4 } else { 1 }
}

/// Updates the values, means, squares and any averages in place. `clip` is as for [`clip_factor`].
pub fn step(
    gradients: &[CubeTensor],
    state: &[Vec<CubeTensor>; 4],
    clip: &[CubeTensor],
    factors: Factors,
) {
    let client = &gradients[0].client;
    let lanes = lanes(gradients);
    let most = longest(client, 5);
    for (index, gradients) in gradients.chunks(most).enumerate() {
        let part = |at: usize| state[at].iter().skip(index * most).take(most);
        launch!(
            adamw,
            client,
            grid(gradients, lanes),
            CUBE,
            lanes,
            list(gradients),
            list(part(0)),
            list(part(1)),
            list(part(2)),
            list(part(3)),
            list(clip),
            FactorsLaunch::new(
                factors.gradient_scale,
                factors.keep_mean,
                factors.keep_square,
                factors.keep_value,
                factors.keep_average,
                factors.rate,
                factors.square_scale,
                factors.epsilon
            )
        );
    }
}

#[cube]
pub fn follow<N: Size>(old: Vector<f32, N>, new: Vector<f32, N>, keep: f32) -> Vector<f32, N> {
    old * Vector::new(keep) + new * Vector::new(1.0f32 - keep)
}

/// The one value in `clip`, or 1 if that is empty. The unit ends here if the value is negative.
#[cube]
pub fn clip_factor(clip: &Sequence<Box<[f32]>>) -> f32 {
    let mut factor = 1.0f32;
    let given = clip.len();
    if comptime!(given > 0) {
        factor = clip.index(0usize)[0];
        if factor < 0.0 {
            terminate!();
        }
    }
    factor
}

#[cube(launch_unchecked)]
fn adamw<N: Size>(
    gradients: &Sequence<Box<[Vector<f32, N>]>>,
    values: &mut Sequence<Box<[Vector<f32, N>]>>,
    means: &mut Sequence<Box<[Vector<f32, N>]>>,
    squares: &mut Sequence<Box<[Vector<f32, N>]>>,
    averages: &mut Sequence<Box<[Vector<f32, N>]>>,
    clip: &Sequence<Box<[f32]>>,
    factors: &Factors,
) {
    let scale = factors.gradient_scale * clip_factor(clip);
    let averaged = averages.len();
    #[unroll]
    for i in 0..gradients.len() {
        if CUBE_POS_Y as usize == i {
            for at in range_stepped(start(), gradients.index(i).len(), stride()) {
                let gradient = gradients.index(i)[at] * Vector::new(scale);
                let mean = follow(means.index(i)[at], gradient, factors.keep_mean);
                let square = follow(
                    squares.index(i)[at],
                    gradient * gradient,
                    factors.keep_square,
                );
                let spread = (square * Vector::new(factors.square_scale)).sqrt()
                    + Vector::new(factors.epsilon);
                let value = values.index(i)[at] * Vector::new(factors.keep_value)
                    - mean / spread * Vector::new(factors.rate);
                if comptime!(averaged > 0) {
                    let average = follow(averages.index(i)[at], value, factors.keep_average);
                    averages.index_mut(i)[at] = average;
                }
                values.index_mut(i)[at] = value;
                means.index_mut(i)[at] = mean;
                squares.index_mut(i)[at] = square;
            }
        }
    }
}

pub fn squared_norm(tensors: &[CubeTensor]) -> CubeTensor {
    let client = &tensors[0].client;
    let cubes = |tensors: &[CubeTensor]| columns(tensors, SHORTEST_SUM) * tensors.len();
    let sum = |tensors: &[CubeTensor], grid, lanes, out: &CubeTensor, first: usize, square| {
        launch!(
            sum_list,
            client,
            grid,
            CUBE,
            lanes,
            list(tensors),
            buffer(out),
            first as u32,
            square
        );
    };
    let chunks = tensors.chunks(longest(client, 1));
    let lanes = lanes(tensors);
    let partial = [empty(
        &tensors[0],
        [chunks.clone().map(cubes).sum::<usize>()],
        DType::F32,
    )];
    let mut first = 0;
    for chunk in chunks {
        sum(
            chunk,
            grid(chunk, SHORTEST_SUM),
            lanes,
            &partial[0],
            first,
            true,
        );
        first += cubes(chunk);
    }
    let total = empty(&partial[0], [1], DType::F32);
    sum(&partial, CubeCount::new_single(), 1, &total, 0, false);
    total
}

/// Each cube writes its share of the sum of the values, or of their squares, from `out[first]` on.
#[cube(launch_unchecked)]
fn sum_list<N: Size>(
    tensors: &Sequence<Box<[Vector<f32, N>]>>,
    out: &mut [f32],
    first: u32,
    #[comptime] square: bool,
) {
    let mut sum = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for i in 0..tensors.len() {
        if CUBE_POS_Y as usize == i {
            for at in range_stepped(start(), tensors.index(i).len(), stride()) {
                let value = tensors.index(i)[at];
                if square {
                    sum += value * value;
                } else {
                    sum += value;
                }
            }
        }
    }
    let own = Vector::<f32, Const<1>>::new(sum.vector_sum());
    let total = cube_sum(own, comptime!(CUBE as usize));
    if UNIT_POS == 0 {
        out[(first + CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize] = total.extract(0usize);
    }
}
