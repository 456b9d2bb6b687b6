//! Muon's kernels. Several matrices lie in one buffer, so that all products are batched.
//!
//! An iteration takes `x` to `z x`, where `z = a + b g + c g²` and `g = x xᵀ`; so it takes `g` to
//! `z g z`. Several iterations therefore run on the small `g` alone, and the product of their `z`
//! meets `x` once.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{
    CUBE, Quad, buffer, cubes_for, empty, launch, len, list, view, with_float,
};

use super::adamw::{clip_factor, follow};
use super::lists::{grid, longest, start, stride};
use super::product::Product;
use super::sums::cube_sum;

/// Each iteration maps a singular value `s` to `a s + b s³ + c s⁵`.
pub const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
pub const ITERATIONS: usize = 5;
/// Keeps a zero gradient zero when it is normalised.
pub const LEAST_NORM: f32 = 1e-7;

/// Iterations between two Gram matrices that are taken from `x`. Each multiplies the rounding error of
/// `g` by up to 12. With three in a row, bf16 now and then leaves the range in which they converge.
const ROUNDS: &[usize] = &[2, 2, ITERATIONS - 4];
/// A nearly square matrix gains nothing from that: each further iteration costs two more products.
const SQUARE_ROUNDS: &[usize] = &[1; ITERATIONS];

/// Updates the momenta in place, and returns the directions end to end.
pub fn accumulate(
    momenta: &[CubeTensor],
    gradients: &[CubeTensor],
    clip: &[CubeTensor],
    [gradient_scale, keep]: [f32; 2],
    dtype: DType,
) -> CubeTensor {
    let directions = empty(&momenta[0], [momenta.len() * len(&momenta[0])], dtype);
    let most = longest(&directions.client, 2);
    for (index, momenta) in momenta.chunks(most).enumerate() {
        with_float!(F of directions, launch!(
            nesterov::<F>,
            &directions.client,
            grid(momenta, 4),
            CUBE,
            list(gradients.iter().skip(index * most).take(most)),
            list(momenta),
            buffer(&directions),
            list(clip),
            index * most,
            gradient_scale,
            keep
        ));
    }
    directions
}

#[cube(launch_unchecked)]
fn nesterov<F: Float>(
    gradients: &Sequence<Box<[Quad]>>,
    momenta: &mut Sequence<Box<[Quad]>>,
    directions: &mut [Vector<F, Const<4>>],
    clip: &Sequence<Box<[f32]>>,
    first: usize,
    gradient_scale: f32,
    keep: f32,
) {
    let scale = gradient_scale * clip_factor(clip);
    let quads = gradients.index(0usize).len();
    #[unroll]
    for i in 0..gradients.len() {
        if CUBE_POS_Y as usize == i {
            for at in range_stepped(start(), quads, stride()) {
                let gradient = gradients.index(i)[at] * Quad::new(scale);
                let sum = momenta.index(i)[at] * Quad::new(keep) + gradient;
                momenta.index_mut(i)[at] = sum;
                directions[(first + i) * quads + at] =
                    Vector::cast_from(sum * Quad::new(keep) + gradient);
            }
        }
    }
}

pub fn orthogonalise(matrices: CubeTensor, [rows, columns]: [usize; 2]) -> CubeTensor {
    let oblong = rows.max(columns) >= 2 * rows.min(columns);
    let rounds = if oblong { ROUNDS } else { SQUARE_ROUNDS };
    let values = len(&matrices);
    let mut x = view(&{ matrices }, [values / (rows * columns), rows, columns]);
    for (round, &iterations) in rounds.iter().enumerate() {
        x = iterate(&x, rows > columns, iterations, round == 0);
    }
    view(&x, [values])
}

/// `x` after so many `iterations`. With `normalise`, each matrix is first divided by its Frobenius
/// norm, which is the root of its Gram matrix's trace.
fn iterate(x: &CubeTensor, tall: bool, iterations: usize, normalise: bool) -> CubeTensor {
    let [a, b, c] = COEFFICIENTS;
    // `z` is held without its `a`, which rounding would blur.
    let apply = |z: &CubeTensor, to: &CubeTensor| Product::new(z, to, [false; 2]).plus(to, a).run();
    let mut gram = Product::new(x, x, [tall, !tall]).run();
    let traces = normalise.then(|| {
        let traces = traces(&gram);
        shift_and_scale(&gram, 0.0, Some((&traces, 1.0)));
        traces
    });
    let mut factor = None;
    for iteration in 1..=iterations {
        let z = Product {
            scale: c,
            ..Product::new(&gram, &gram, [false; 2]).plus(&gram, b)
        }
        .run();
        if iterations == 1 && !normalise {
            let [left, right] = if tall { [x, &z] } else { [&z, x] };
            return Product::new(left, right, [false; 2]).plus(x, a).run();
        }
        if iteration < iterations {
            let half = apply(&z, &gram);
            gram = apply(&z, &half);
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
fn traces(x: &CubeTensor) -> CubeTensor {
    let [count, side, _] = x.meta.shape().dims();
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

#[cube(launch_unchecked)]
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
fn shift_and_scale(x: &CubeTensor, shift: f32, divisors: Option<(&CubeTensor, f32)>) {
    let quads = len(x) / 4;
    let unused = empty(x, [1], DType::F32);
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
        x.meta.shape()[1] as u32,
        quads as u32
    ));
}

#[cube(launch_unchecked)]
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
        let line = at / (side / 4);
        let column = at % (side / 4) * 4;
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

/// Updates the values and any averages in place. The `updates` lie end to end.
pub fn descend(
    values: &[CubeTensor],
    averages: &[CubeTensor],
    updates: &CubeTensor,
    clip: &[CubeTensor],
    [keep_value, distance, keep_average]: [f32; 3],
) {
    let most = longest(&updates.client, 2);
    for (index, values) in values.chunks(most).enumerate() {
        with_float!(F of updates, launch!(
            subtract_updates::<F>,
            &updates.client,
            grid(values, 4),
            CUBE,
            buffer(updates),
            list(values),
            list(averages.iter().skip(index * most).take(most)),
            list(clip),
            index * most,
            keep_value,
            distance,
            keep_average
        ));
    }
}

#[cube(launch_unchecked)]
fn subtract_updates<F: Float>(
    updates: &[Vector<F, Const<4>>],
    values: &mut Sequence<Box<[Quad]>>,
    averages: &mut Sequence<Box<[Quad]>>,
    clip: &Sequence<Box<[f32]>>,
    first: usize,
    keep_value: f32,
    distance: f32,
    keep_average: f32,
) {
    clip_factor(clip);
    let quads = values.index(0usize).len();
    let averaged = averages.len();
    #[unroll]
    for i in 0..values.len() {
        if CUBE_POS_Y as usize == i {
            for at in range_stepped(start(), quads, stride()) {
                let update = Quad::cast_from(updates[(first + i) * quads + at]);
                let moved =
                    values.index(i)[at] * Quad::new(keep_value) - update * Quad::new(distance);
                values.index_mut(i)[at] = moved;
                if comptime!(averaged > 0) {
                    let average = follow(averages.index(i)[at], moved, keep_average);
                    averages.index_mut(i)[at] = average;
                }
            }
        }
    }
}
