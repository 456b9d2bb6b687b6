//! The layers that only move values.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, view, with_float};

use super::lists::{join, split};

/// Values in a vector of `x`: as many as fill 16 bytes, if runs of this length allow it.
pub fn lanes(x: &CubeTensor, run: usize) -> usize {
    let most = 16 / x.dtype.size();
    if run.is_multiple_of(most) { most } else { 4 }
}

/// The rows of `[batch, rows, width]`.
pub fn unbind(table: &CubeTensor) -> Vec<CubeTensor> {
    let [batch, rows, width] = table.meta.shape().dims();
    let by_row = transpose(&view(table, [1, batch, rows, width]));
    split(&by_row, [batch, 1, width])
}

/// Undoes [`unbind`].
pub fn bind(rows: &[CubeTensor]) -> CubeTensor {
    let [batch, _, width] = rows[0].meta.shape().dims();
    let by_row = view(&join(rows, rows[0].dtype), [1, rows.len(), batch, width]);
    view(&transpose(&by_row), [batch, rows.len(), width])
}

/// Swaps the two middle axes of four.
pub fn transpose(x: &CubeTensor) -> CubeTensor {
    let [batch, outer, inner, width] = x.meta.shape().dims();
    if outer == 1 || inner == 1 {
        return view(x, [batch, inner, outer, width]);
    }
    let out = empty(x, [batch, inner, outer, width], x.dtype);
    let lanes = lanes(x, width);
    with_float!(F of x, launch!(
        swap_middle::<F>,
        &x.client,
        cubes_for(&x.client, len(x) / lanes, CUBE),
        CUBE,
        lanes,
        buffer(x),
        buffer(&out),
        (len(x) / lanes) as u32,
        outer as u32,
        inner as u32,
        width / lanes
    ));
    out
}

#[cube(launch_unchecked)]
fn swap_middle<F: Float, N: Size>(
    x: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    vectors: u32,
    outer: u32,
    inner: u32,
    #[comptime] width: usize,
) {
    if ABSOLUTE_POS < vectors as usize {
        let row = (ABSOLUTE_POS / width) as u32;
        let line = row / inner;
        let j = row % inner;
        let item = line / outer;
        let i = line % outer;
        let moved = ((item * inner + j) * outer + i) as usize;
        out[moved * width + ABSOLUTE_POS % width] = x[ABSOLUTE_POS];
    }
}
