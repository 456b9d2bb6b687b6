//! Muon's kernels. Several matrices lie in one buffer, so that all products are batched.
//!
//! An iteration takes `x` to `z x`, where `z = a + b g + c g²` and `g = x xᵀ`; so it takes `g` to
//! `z g z`. Several iterations therefore run on the small `g` alone, and the product of their `z`
//! meets `x` once.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::{into_contiguous, slice};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::linear::Product;
use super::sums::cube_sum;
use super::{len, owned, view, with_float};
use crate::gpu::Quad;
use crate::gpu::launch::{CUBE, buffer, cubes_for, empty, launch};
use crate::layers::MuonStep;
use crate::layers::muon::{COEFFICIENTS, ITERATIONS, LEAST_NORM};

/// Iterations between two Gram matrices that are taken from `x`. Rounding gives `g` small negative
/// eigenvalues, which would grow out of bounds over all five.
const ROUNDS: &[usize] = &[3, ITERATIONS - 3];
/// A nearly square matrix gains nothing from that: each further iteration costs two more products.
const SQUARE_ROUNDS: &[usize] = &[1; ITERATIONS];

/// The momentum, changed in place unless it is shared, and the direction.
pub fn accumulate(
    momentum: CubeTensor,
    gradient: CubeTensor,
    step: MuonStep,
    dtype: DType,
) -> [CubeTensor; 2] {
    let (momentum, gradient) = (owned(momentum), into_contiguous(gradient));
    let (direction, quads) = (
        empty(&gradient, [len(&gradient)], dtype),
        len(&gradient) / 4,
    );
    with_float!(F of direction, launch!(
        nesterov::<F>,
        &gradient.client,
        cubes_for(&gradient.client, quads, CUBE),
        CUBE,
        buffer(&gradient),
        buffer(&momentum),
        buffer(&direction),
        step.gradient_scale,
        step.momentum,
        quads as u32
    ));
    [momentum, direction]
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn nesterov<F: Float>(
    gradient: &[Quad],
    momentum: &mut [Quad],
    direction: &mut [Vector<F, Const<4>>],
    gradient_scale: f32,
    keep: f32,
    quads: u32,
) {
    let at = ABSOLUTE_POS;
    if at < quads as usize {
        let gradient = gradient[at] * Quad::new(gradient_scale);
        let sum = momentum[at] * Quad::new(keep) + gradient;
        momentum[at] = sum;
        direction[at] = Vector::cast_from(sum * Quad::new(keep) + gradient);
    }
}

/// The flat `matrices` as `[matrices, rows, columns]`.
pub fn stack(matrices: Vec<CubeTensor>, [rows, columns]: [usize; 2]) -> CubeTensor {
    let x = empty(
        &matrices[0],
        [matrices.len(), rows, columns],
        matrices[0].dtype,
    );
    let quads = rows * columns / 4;
    for (index, matrix) in matrices.into_iter().map(into_contiguous).enumerate() {
        with_float!(F of x, launch!(
            copy_to::<F>,
            &x.client,
            cubes_for(&x.client, quads, CUBE),
            CUBE,
            buffer(&matrix),
            buffer(&x),
            (index * quads) as u32,
            quads as u32
        ));
    }
    x
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn copy_to<F: Float>(
    from: &[Vector<F, Const<4>>],
    to: &mut [Vector<F, Const<4>>],
    first: u32,
    quads: u32,
) {
    if ABSOLUTE_POS < quads as usize {
        to[first as usize + ABSOLUTE_POS] = from[ABSOLUTE_POS];
    }
}

pub fn orthogonalise(matrices: Vec<CubeTensor>, [rows, columns]: [usize; 2]) -> Vec<CubeTensor> {
    let (count, each) = (matrices.len(), rows * columns);
    let oblong = rows.max(columns) >= 2 * rows.min(columns);
    let rounds = if oblong { ROUNDS } else { SQUARE_ROUNDS };
    let mut x = stack(matrices, [rows, columns]);
    for (round, &iterations) in rounds.iter().enumerate() {
        x = iterate(&x, rows > columns, iterations, round == 0);
    }
    let x = view(&x, [count * each]);
    let ranges = (0..count).map(|index| index * each..(index + 1) * each);
    ranges.map(|values| slice(x.clone(), &[values])).collect()
}

/// `x` after so many `iterations`. With `normalise`, each matrix is first divided by its Frobenius
/// norm, which is the root of its Gram matrix's trace.
fn iterate(x: &CubeTensor, tall: bool, iterations: usize, normalise: bool) -> CubeTensor {
    let [a, b, c] = COEFFICIENTS;
    // `z` is held without its `a`, which rounding would blur.
    let apply = |z: &CubeTensor, to: &CubeTensor| {
        let addend = Some((to, a));
        Product {
            addend,
            ..Product::new(z, to, [false; 2])
        }
        .run()
    };
    let mut gram = Product::new(x, x, [tall, !tall]).run();
    let traces = normalise.then(|| traces(&gram));
    if let Some(traces) = &traces {
        shift_and_scale(&gram, 0.0, Some((traces, 1.0)));
    }
    let mut factor = None;
    for iteration in 1..=iterations {
        let z = Product {
            scale: c,
            addend: Some((&gram, b)),
            ..Product::new(&gram, &gram, [false; 2])
        }
        .run();
        if iterations == 1 && !normalise {
            let [left, right] = if tall { [x, &z] } else { [&z, x] };
            let addend = Some((x, a));
            return Product {
                addend,
                ..Product::new(left, right, [false; 2])
            }
            .run();
        }
        if iteration < iterations {
            gram = apply(&z, &apply(&z, &gram));
        }
        factor = Some(match factor {
            Some(earlier) => apply(&z, &earlier),
            None => {
                shift_and_scale(&z, a, traces.as_ref().map(|traces| (traces, 0.5)));
                z
            }
        });
    }
    let factor = factor.expect("there is an iteration");
    match tall {
        true => Product::new(x, &factor, [false, true]).run(),
        false => Product::new(&factor, x, [false; 2]).run(),
    }
}

/// Of each matrix in `[count, side, side]`.
pub fn traces(x: &CubeTensor) -> CubeTensor {
    let [count, side, _] = x.shape().dims();
    let traces = empty(x, [count], DType::F32);
    with_float!(F of x, launch!(
        sum_diagonal::<F>,
        &x.client,
        CubeCount::new_1d(count as u32),
        CUBE,
        buffer(x),
        buffer(&traces),
        side as u32
    ));
    traces
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn sum_diagonal<F: Float>(x: &[F], traces: &mut [f32], side: u32) {
    let mut sum = 0.0f32;
    for row in range_stepped(UNIT_POS, side, CUBE) {
        sum += f32::cast_from(x[((CUBE_POS_X * side + row) * side + row) as usize]);
    }
    let total = cube_sum(Vector::<f32, Const<1>>::new(sum), comptime!(CUBE as usize));
    if UNIT_POS == 0 {
        traces[CUBE_POS_X as usize] = max(total.extract(0usize), LEAST_NORM * LEAST_NORM);
    }
}

/// Adds `shift` to the diagonal of each matrix in `[count, side, side]`, then divides the matrix by
/// a power of its value in `divisors`. It works in place.
pub fn shift_and_scale(x: &CubeTensor, shift: f32, divisors: Option<(&CubeTensor, f32)>) {
    let (quads, unused) = (len(x) / 4, empty(x, [1], DType::F32));
    let (divisors, power) = divisors.unwrap_or((&unused, 0.0));
    with_float!(F of x, launch!(
        shift_then_divide::<F>,
        &x.client,
        cubes_for(&x.client, quads, CUBE),
        CUBE,
        buffer(x),
        buffer(divisors),
        shift,
        power,
        x.shape()[1] as u32,
        quads as u32
    ));
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn shift_then_divide<F: Float>(
    x: &mut [Vector<F, Const<4>>],
    divisors: &[f32],
    shift: f32,
    power: f32,
    side: u32,
    quads: u32,
) {
    let at = ABSOLUTE_POS as u32;
    if at < quads {
        let (line, column) = (at / (side / 4), at % (side / 4) * 4);
        let mut values = Quad::cast_from(x[ABSOLUTE_POS]);
        #[unroll]
        for i in 0..4usize {
            let added = select(column + i as u32 == line % side, shift, 0.0f32);
            values.insert(i, values.extract(i) + added);
        }
        if power != 0.0 {
            values *= Quad::new(divisors[(line / side) as usize].powf(-power));
        }
        x[ABSOLUTE_POS] = Vector::cast_from(values);
    }
}

/// The value and its average are changed in place unless they are shared.
pub fn descend(
    value: CubeTensor,
    average: Option<CubeTensor>,
    update: CubeTensor,
    [keep_value, distance, keep_average]: [f32; 3],
) -> (CubeTensor, Option<CubeTensor>) {
    let (value, average, update) = (owned(value), average.map(owned), into_contiguous(update));
    let (quads, unused) = (len(&value) / 4, || empty(&value, [4], DType::F32));
    with_float!(F of update, launch!(
        subtract_update::<F>,
        &value.client,
        cubes_for(&value.client, quads, CUBE),
        CUBE,
        buffer(&update),
        buffer(&value),
        buffer(&average.clone().unwrap_or_else(unused)),
        keep_value,
        distance,
        keep_average,
        quads as u32,
        average.is_some()
    ));
    (value, average)
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn subtract_update<F: Float>(
    update: &[Vector<F, Const<4>>],
    value: &mut [Quad],
    average: &mut [Quad],
    keep_value: f32,
    distance: f32,
    keep_average: f32,
    quads: u32,
    #[comptime] averaged: bool,
) {
    let at = ABSOLUTE_POS;
    if at < quads as usize {
        let moved =
            value[at] * Quad::new(keep_value) - Quad::cast_from(update[at]) * Quad::new(distance);
        value[at] = moved;
        if averaged {
            average[at] =
                average[at] * Quad::new(keep_average) + moved * Quad::new(1.0f32 - keep_average);
        }
    }
}
