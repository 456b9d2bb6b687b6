//! Muon's kernels. The bands of several matrices lie in one buffer, so that all products are batched.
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
use crate::layers::muon::{COEFFICIENTS, ITERATIONS, LEAST_NORM};
use crate::layers::{Bands, MuonStep};

/// Iterations between two Gram matrices that are taken from `x`. Rounding gives `g` small negative
/// eigenvalues, which would grow out of bounds over all five.
const ROUNDS: [usize; 2] = [3, ITERATIONS - 3];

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

/// The bands of all `matrices` as `[bands, rows, columns]`.
pub fn stack(matrices: Vec<CubeTensor>, bands: Bands) -> CubeTensor {
    let [rows, columns] = bands.shape();
    let shape = [matrices.len() * bands.count, rows, columns];
    let x = empty(&matrices[0], shape, matrices[0].dtype);
    for (index, matrix) in matrices.into_iter().enumerate() {
        copy(&into_contiguous(matrix), &x, index, bands, true);
    }
    x
}

pub fn orthogonalise(matrices: Vec<CubeTensor>, bands: Bands) -> Vec<CubeTensor> {
    let (count, each) = (matrices.len(), bands.values());
    let mut x = stack(matrices, bands);
    for (round, iterations) in ROUNDS.into_iter().enumerate() {
        x = iterate(&x, bands.is_tall(), iterations, round == 0);
    }
    let x = view(&x, [count * each]);
    let matrix = |index: usize| {
        // Bands of rows lie as their matrix does.
        if bands.shape()[1] == bands.matrix[1] {
            let values = index * each..(index + 1) * each;
            return slice(x.clone(), std::slice::from_ref(&values));
        }
        let matrix = empty(&x, [each], x.dtype);
        copy(&x, &matrix, index, bands, false);
        matrix
    };
    (0..count).map(matrix).collect()
}

/// `x` after so many `iterations`. With `normalise`, each band is first divided by its Frobenius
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

/// Copies the `index`-th matrix into the batch of bands, or out of it.
fn copy(from: &CubeTensor, to: &CubeTensor, index: usize, bands: Bands, inwards: bool) {
    let quads = bands.values() / 4;
    with_float!(F of from, launch!(
        copy_bands::<F>,
        &from.client,
        cubes_for(&from.client, quads, CUBE),
        CUBE,
        buffer(from),
        buffer(to),
        (index * quads) as u32,
        bands.matrix[0] as u32,
        bands.matrix[1] as u32 / 4,
        bands.shape()[1] as u32 / 4,
        u32::from(inwards)
    ));
}

/// Widths count quads.
#[cube(launch_unchecked, create_dummy_kernel)]
fn copy_bands<F: Float>(
    from: &[Vector<F, Const<4>>],
    to: &mut [Vector<F, Const<4>>],
    first: u32,
    rows: u32,
    width: u32,
    band_width: u32,
    inwards: u32,
) {
    let at = ABSOLUTE_POS as u32;
    if at < rows * width {
        let (row, column) = (at / width, at % width);
        let banded = first + (column / band_width * rows + row) * band_width + column % band_width;
        let source = select(inwards != 0, at, banded);
        to[select(inwards != 0, banded, at) as usize] = from[source as usize];
    }
}

/// Of each matrix in `[bands, side, side]`.
pub fn traces(x: &CubeTensor) -> CubeTensor {
    let [bands, side, _] = x.shape().dims();
    let traces = empty(x, [bands], DType::F32);
    with_float!(F of x, launch!(
        sum_diagonal::<F>,
        &x.client,
        CubeCount::new_1d(bands as u32),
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

/// Adds `shift` to the diagonal of each matrix in `[bands, side, side]`, then divides the matrix by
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
