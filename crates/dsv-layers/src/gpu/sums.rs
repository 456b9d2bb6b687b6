//! Sums over the units of a cube, and over the tokens of a tensor.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, Quad, buffer, empty, launch, len, view};

use super::lists::split;

/// Quads of each row that a cube sums. Narrow strips give more cubes something to do.
const STRIP: u32 = 4;
/// Units that add up the values of a cube.
const ADDERS: usize = 8;

/// The sum of `value` over a cube of `units`, which must all call this together. It goes through
/// shared memory, since wgpu has no plane operations.
#[cube]
pub fn cube_sum<N: Size>(value: Vector<f32, N>, #[comptime] units: usize) -> Vector<f32, N> {
    let mut shared = Shared::<[Vector<f32, N>]>::new_slice(comptime!(units + ADDERS));
    let unit = UNIT_POS as usize;
    shared[unit] = value;
    sync_cube();
    if unit < ADDERS {
        let mut part = value;
        #[unroll]
        for i in 1..comptime!(units / ADDERS) {
            part += shared[i * ADDERS + unit];
        }
        shared[units + unit] = part;
    }
    sync_cube();
    let mut sum = shared[units];
    #[unroll]
    for i in 1..ADDERS {
        sum += shared[units + i];
    }
    sum
}

/// [`cube_sum`] for planes of 32 units. The cube must synchronise before it comes here again.
#[cube]
pub fn sum_by_planes<N: Size>(value: Vector<f32, N>, #[comptime] units: usize) -> Vector<f32, N> {
    let mut shared = Shared::<[Vector<f32, N>]>::new_slice(comptime!(units / 32));
    let own = plane_sum(value);
    if UNIT_POS % 32 == 0 {
        shared[UNIT_POS as usize / 32] = own;
    }
    sync_cube();
    let mut sum = shared[0];
    #[unroll]
    for i in 1..comptime!(units / 32) {
        sum += shared[i];
    }
    sum
}

/// In a cube that is rows of `strip` units, the first row gets the sum of each column's `value`.
#[cube]
pub fn strip_sum<N: Size>(value: Vector<f32, N>, #[comptime] strip: u32) -> Vector<f32, N> {
    let mut shared = Shared::<[Vector<f32, N>]>::new_slice(comptime!(CUBE as usize));
    let mut sum = value;
    shared[UNIT_POS as usize] = value;
    sync_cube();
    if UNIT_POS < strip {
        #[unroll]
        for row in 1..comptime!(CUBE / strip) {
            sum += shared[(row * strip + UNIT_POS) as usize];
        }
    }
    sum
}

/// The gradients of `parameters`, from the rows that cubes left: `[parameters * batch, cubes, width]`.
/// A parameter has a row for each batch item, or one for all.
pub fn totals(partial: &CubeTensor, parameters: &[&CubeTensor]) -> Vec<CubeTensor> {
    let [groups, _, width] = partial.meta.shape().dims();
    let by_item = split(&sum_rows(partial), [1, groups / parameters.len(), width]);
    let total = |(sums, parameter): (CubeTensor, &&CubeTensor)| {
        let shared = len(parameter) < len(&sums);
        let total = if shared { sum_rows(&sums) } else { sums };
        view(&total, parameter.meta.shape().clone())
    };
    by_item.into_iter().zip(parameters).map(total).collect()
}

/// Sums `[groups, rows, width]` to `[groups, 1, width]`.
fn sum_rows(x: &CubeTensor) -> CubeTensor {
    let [groups, rows, width] = x.meta.shape().dims();
    if rows == 1 {
        return x.clone();
    }
    let out = empty(x, [groups, 1, width], DType::F32);
    let quads = width as u32 / 4;
    let cubes = CubeCount::new_2d(quads.div_ceil(STRIP), groups as u32);
    launch!(
        sum_columns,
        &x.client,
        cubes,
        CUBE,
        buffer(x),
        buffer(&out),
        rows as u32,
        quads
    );
    out
}

#[cube(launch_unchecked)]
fn sum_columns(x: &[Quad], out: &mut [Quad], rows: u32, quads: u32) {
    let group = CUBE_POS_Y;
    let column = CUBE_POS_X * STRIP + UNIT_POS % STRIP;
    let mut sum = Quad::new(0.0f32);
    if column < quads {
        for row in range_stepped(UNIT_POS / STRIP, rows, comptime!(CUBE / STRIP)) {
            sum += x[((group * rows + row) * quads + column) as usize];
        }
    }
    let total = strip_sum(sum, STRIP);
    if UNIT_POS < STRIP && column < quads {
        out[(group * quads + column) as usize] = total;
    }
}
