//! Tiles of bf16 rows in shared memory, and the moves that fill them and read them.

use cubecl::prelude::*;

use super::plan::{PANEL_ROW, Plan, SCORE_STAGES};
use super::ptx::{self, Registers};
use crate::gpu::dims::NONE;

#[cube]
pub fn lane() -> u32 {
    UNIT_POS % 32
}

#[cube]
pub fn plane() -> u32 {
    UNIT_POS / 32
}

/// `rows` rows, stored as panels of 64 columns. Within a panel, the 16-byte chunks of each row are
/// permuted by the row's number, as TMA and `wgmma` expect and as keeps `ldmatrix` off bank conflicts.
#[derive(CubeType)]
pub struct Tile {
    pub address: u32,
    #[cube(comptime)]
    pub rows: u32,
}

#[cube]
impl Tile {
    pub fn at(address: u32, #[comptime] rows: u32) -> Tile {
        Tile { address, rows }
    }

    /// The address of the eight values from column `8 * chunk` on.
    pub fn chunk(&self, row: u32, chunk: u32) -> u32 {
        self.address + (chunk / 8 * self.rows + row) * PANEL_ROW + ((chunk % 8) ^ (row % 8)) * 16
    }

    /// The row that this unit names to [`gather`](Self::gather), when `planes` planes share the work.
    pub fn own_row(&self, #[comptime] planes: u32) -> u32 {
        let share = comptime!(self.rows / planes);
        plane() % planes * share + (lane() % 8 * 4 + lane() / 8) % share
    }

    /// Starts to copy rows of `matrix` in. Each unit gives the `source` of its
    /// [`own_row`](Self::own_row), or `NONE` for zeros.
    pub fn gather(
        &self,
        matrix: u64,
        source: u32,
        #[comptime] planes: u32,
        #[comptime] head_dim: u32,
    ) {
        // Eight lanes copy a row of a panel, so a plane copies four rows a round.
        let share = comptime!(self.rows / planes);
        let row = plane() % planes * share + lane() / 8;
        let chunk = lane() % 8;
        let start = matrix + u64::cast_from(16 * chunk);
        #[unroll]
        for round in 0..comptime!(share / 4) {
            let from = ptx::shuffle_in_eights(source, round);
            let from_row = start
                + u64::cast_from(select(from == NONE, 0u32, from)) * comptime!(2 * head_dim as u64);
            let to_row = self.chunk(row + round % 2 * 4, chunk) + round / 2 * 8 * PANEL_ROW;
            #[unroll]
            for panel in 0..comptime!(head_dim.div_ceil(64)) {
                let to = to_row + panel * self.rows * PANEL_ROW;
                let from_offset = comptime!((panel * PANEL_ROW) as u64);
                if chunk < comptime!(head_dim / 8 - 8 * panel) {
                    ptx::copy_async(to, from_row + from_offset, from != NONE);
                }
            }
        }
    }

    /// Loads columns `16 * step..16 * step + 16` of the 16 rows from `row` on, as a left operand.
    pub fn load_operand(
        &self,
        #[comptime] target: Registers,
        #[comptime] first: usize,
        row: u32,
        step: u32,
        lane: u32,
    ) {
        ptx::load_matrices(
            target,
            first,
            self.chunk(row + lane % 16, 2 * step + lane / 16),
            false,
        );
    }

    /// Loads all of 16 rows as a left operand.
    pub fn load_rows(&self, #[comptime] target: Registers, row: u32) {
        let lane = ptx::fresh_lane();
        #[unroll]
        for step in 0..comptime!(target.len / 4) {
            self.load_operand(target, comptime!(4 * step), row, step as u32, lane);
        }
    }
}

/// Where a kernel's tiles lie.
#[derive(CubeType)]
pub struct Memory {
    pub base: u32,
    #[cube(comptime)]
    pub plan: Plan,
}

#[cube]
impl Memory {
    pub fn reserve(#[comptime] plan: Plan) -> Memory {
        Memory {
            base: ptx::reserve_shared(comptime!(plan.shared_bytes())),
            plan,
        }
    }

    /// The held tile `which` of the cube's `job`-th job.
    pub fn held(&self, job: u32, #[comptime] which: u32) -> Tile {
        let (stages, tiles, rows) = comptime!((
            self.plan.held_stages,
            self.plan.held_tiles(),
            self.plan.rows
        ));
        Tile::at(
            self.base + (job % stages * tiles + which) * comptime!(self.plan.tile_bytes(rows)),
            rows,
        )
    }

    /// The tile of `stream`, 0 or 1, at the cube's `step`-th step.
    pub fn streamed(&self, step: u32, #[comptime] stream: u32) -> Tile {
        let (start, stages, rows) = comptime!((
            self.plan.stream_offset(stream),
            self.plan.stages,
            self.plan.columns
        ));
        Tile::at(
            self.base + start + step % stages * comptime!(self.plan.tile_bytes(rows)),
            rows,
        )
    }

    /// Within a step's side, the weight of each held row when those are the tail's means.
    pub fn tail_counts(&self, step: u32) -> u32 {
        self.side(step) + comptime!(self.plan.statistics_bytes())
    }

    /// Within a step's side, the place of its first query among all heads'.
    pub fn place(&self, step: u32) -> u32 {
        self.tail_counts(step) + comptime!(self.plan.rows)
    }

    /// Within a step's side, the place of each gathered key among all heads'.
    pub fn key_places(&self, step: u32) -> u32 {
        self.side(step) + comptime!(4 * self.plan.columns)
    }

    /// A step's buffer for dS or P, with a row for each held row.
    pub fn scores(&self, step: u32) -> Tile {
        let (start, rows) = comptime!((self.plan.scores_offset(), self.plan.rows));
        Tile::at(
            self.base + start + step % SCORE_STAGES * rows * PANEL_ROW,
            rows,
        )
    }

    pub fn side(&self, step: u32) -> u32 {
        let (start, stages, bytes) = comptime!((
            self.plan.side_offset(),
            self.plan.stages,
            self.plan.side_bytes()
        ));
        self.base + start + step % stages * bytes
    }
}
