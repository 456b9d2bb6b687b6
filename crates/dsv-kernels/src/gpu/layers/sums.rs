//! Sums over the units of a cube, and over the tokens of a tensor.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{view, with_float};
use crate::gpu::Quad;
use crate::gpu::launch::{CUBE, buffer, empty, launch, multiprocessors};

/// A cube sums this many quads of each row that it visits.
const COLUMNS: u32 = 32;
/// The same in the second pass, where narrow strips give more cubes something to do.
const FINISHING_COLUMNS: u32 = 4;
/// Rows that a cube reads, at least, before another joins in.
const SHORTEST_SUM: usize = 64;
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

/// How many cubes share `rows`, so that with `beside` such teams the device is full.
pub fn team(client: &Client, rows: usize, beside: usize) -> usize {
    (8 * multiprocessors(client) / beside).min(rows).max(1)
}

/// Sums `[groups, rows, width]` to f32 `[groups, 1, width]`.
pub fn column_sums(x: &CubeTensor) -> CubeTensor {
    finish(&partial_sums(x, false, None))
}

/// Sums the few rows that a team of cubes left, `[groups, team, width]`.
pub fn finish(partial: &CubeTensor) -> CubeTensor {
    match partial.shape()[1] {
        1 => partial.clone(),
        _ => partial_sums(partial, true, None),
    }
}

/// The gradients of `y` and `gate` in `y · gate`.
pub fn gate_gradients(d_output: &CubeTensor, y: &CubeTensor, gate: &CubeTensor) -> [CubeTensor; 2] {
    let (shape @ [batch, tokens, width], gates) = (y.shape().dims(), gate.shape()[0]);
    let dy = empty(y, shape, y.dtype);
    let by_gate = view(d_output, [gates, batch * tokens / gates, width]);
    let d_gate = finish(&partial_sums(&by_gate, false, Some([y, gate, &dy])));
    [dy, d_gate]
}

fn partial_sums(x: &CubeTensor, last: bool, gated: Option<[&CubeTensor; 3]>) -> CubeTensor {
    let ([groups, rows, width], client) = (x.shape().dims(), &x.client);
    let columns = if last { FINISHING_COLUMNS } else { COLUMNS };
    let strips = (width / 4).div_ceil(columns as usize);
    let cubes = match last {
        true => 1,
        false => team(client, rows / SHORTEST_SUM, groups * strips),
    };
    let out = empty(x, [groups, cubes, width], DType::F32);
    let unused = empty(x, [4], x.dtype);
    let [y, gate, dy] = gated.unwrap_or([x, x, &unused]);
    with_float!(F of x, launch!(
        sum_columns::<F>,
        client,
        CubeCount::Static(strips as u32, cubes as u32, groups as u32),
        CUBE,
        buffer(x),
        buffer(y),
        buffer(gate),
        buffer(dy),
        buffer(&out),
        rows as u32,
        width as u32 / 4,
        columns,
        gated.is_some()
    ));
    out
}

/// Sums `x`; or when `gated`, sums `x · y` and writes `x · gate` to `dy`.
#[cube(launch_unchecked, create_dummy_kernel)]
fn sum_columns<F: Float>(
    x: &[Vector<F, Const<4>>],
    y: &[Vector<F, Const<4>>],
    gate: &[Quad],
    dy: &mut [Vector<F, Const<4>>],
    out: &mut [Quad],
    rows: u32,
    quads: u32,
    #[comptime] columns: u32,
    #[comptime] gated: bool,
) {
    let at_once = comptime!(CUBE / columns);
    let (group, column) = (CUBE_POS_Z, CUBE_POS_X * columns + UNIT_POS % columns);
    let mut sum = Quad::new(0.0f32);
    if column < quads {
        let first = CUBE_POS_Y * at_once + UNIT_POS / columns;
        for row in range_stepped(first, rows, CUBE_COUNT_Y * at_once) {
            let at = ((group * rows + row) * quads + column) as usize;
            let value = Quad::cast_from(x[at]);
            if gated {
                sum += value * Quad::cast_from(y[at]);
                dy[at] = Vector::cast_from(value * gate[(group * quads + column) as usize]);
            } else {
                sum += value;
            }
        }
    }
    let mut sums = Shared::<[Quad]>::new_slice(comptime!(CUBE as usize));
    sums[UNIT_POS as usize] = sum;
    sync_cube();
    if UNIT_POS < columns && column < quads {
        #[unroll]
        for row in 1..at_once {
            sum += sums[(row * columns + UNIT_POS) as usize];
        }
        out[((group * CUBE_COUNT_Y + CUBE_POS_Y) * quads + column) as usize] = sum;
    }
}
