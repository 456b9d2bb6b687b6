//! Whole-tile products on `wgmma`. Each function only starts its product: the caller goes on, and
//! calls `await_products` before it touches the sums or the left operand again.

use cubecl::prelude::*;

use super::ptx::{wgmma_commit, wgmma_fence, wgmma_registers, wgmma_shared};
use crate::gpu::cuda::plan::PANEL_ROW;
use crate::gpu::cuda::ptx::Registers;
use crate::gpu::cuda::tile::Tile;

fn operation(sums: Registers) -> String {
    format!(
        "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16 {}",
        2 * sums.len,
        sums.list(0, sums.len)
    )
}

/// The low word of a tile's descriptor: its address and the size of a panel, both in 16 bytes.
#[cube]
fn descriptor(tile: &Tile) -> u32 {
    (tile.address >> 4) + comptime!((tile.rows * PANEL_ROW / 16) << 16)
}

/// The offset of columns `16 * step..16 * step + 16` in a tile of `rows`, in 16 bytes.
fn columns(rows: u32, step: u32) -> u32 {
    (step / 4 * rows * PANEL_ROW + step % 4 * 32) / 16
}

/// `sums = a · bᵀ`, with the warpgroup's 64 rows of `a` in registers.
#[cube]
pub fn product_transposed(#[comptime] sums: Registers, #[comptime] a: Registers, b: &Tile) {
    wgmma_fence();
    #[unroll]
    for step in 0..comptime!(a.len / 4) {
        let flags = comptime!(format!("{}, 1, 1, 0", step.min(1)));
        wgmma_registers(
            comptime!(operation(sums)),
            comptime!(a.list(4 * step, 4)),
            descriptor(b),
            comptime!(columns(b.rows, step as u32)),
            flags,
        );
    }
    wgmma_commit();
}

/// `sums = a · bᵀ`, for the 64 rows of the tile `a` from `row` on.
#[cube]
pub fn tile_product_transposed(
    #[comptime] sums: Registers,
    a: &Tile,
    row: u32,
    b: &Tile,
    #[comptime] head_dim: u32,
) {
    let own = Tile::at(a.address + row * PANEL_ROW, a.rows);
    wgmma_fence();
    #[unroll]
    for step in 0..comptime!(head_dim / 16) {
        let flags = comptime!(format!("{}, 1, 1, 0, 0", step.min(1)));
        wgmma_shared(
            comptime!(operation(sums)),
            descriptor(&own),
            comptime!(columns(a.rows, step)),
            descriptor(b),
            comptime!(columns(b.rows, step)),
            flags,
        );
    }
    wgmma_commit();
}

/// `sums += a · b`
#[cube]
pub fn add_product(#[comptime] sums: Registers, #[comptime] a: Registers, b: &Tile) {
    wgmma_fence();
    #[unroll]
    for step in 0..comptime!(a.len / 4) {
        let rows = comptime!(step as u32 * PANEL_ROW);
        wgmma_registers(
            comptime!(operation(sums)),
            comptime!(a.list(4 * step, 4)),
            descriptor(b),
            rows,
            comptime!("1, 1, 1, 1".to_string()),
        );
    }
    wgmma_commit();
}

/// `sums = aᵀ · b`, where `a` is one panel.
#[cube]
pub fn transposed_tile_product(#[comptime] sums: Registers, a: &Tile, b: &Tile) {
    wgmma_fence();
    #[unroll]
    for step in 0..comptime!(a.rows / 16) {
        let rows = comptime!(step * PANEL_ROW);
        wgmma_shared(
            comptime!(operation(sums)),
            descriptor(a),
            rows,
            descriptor(b),
            rows,
            comptime!(format!("{}, 1, 1, 1, 1", step.min(1))),
        );
    }
    wgmma_commit();
}
