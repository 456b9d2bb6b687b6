//! Scores one line a cube. A line's scores live only in that cube's row of a small scratch buffer,
//! from which the top-k reads them, so all its passes see the same bits.

mod rows;

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, Quad, buffer, cubes_for, empty, launch, len, multiprocessors};

use super::quota::{Quota, upload_quota};
use super::top_k::{fewest_holding, mark_best};
use crate::problem::{self, Scoring};
pub use rows::filled;
use rows::{Rows, RowsLaunch};

/// Cubes launched for each multiprocessor; each takes line after line.
const CUBES_PER_MULTIPROCESSOR: usize = 4;

/// A finite score is at most about 1. Those that are not finite rank as this, and required units above it.
const SCORE_CAP: f32 = 2.0;

/// The host's side of the two scoring kernels.
pub struct Scorer {
    queries: CubeTensor,
    keys: CubeTensor,
    sizes: Scoring,
    lines: usize,
    cubes: usize,
}

impl Scorer {
    pub fn new(queries: CubeTensor, keys: CubeTensor, sizes: Scoring) -> Self {
        let (queries, rows) = (into_contiguous(queries), into_contiguous(keys));
        let client = &queries.client;
        let quads = sizes.rank / 4;
        let len = sizes.heads * sizes.units() * sizes.rows_per_unit * quads;
        let keys = empty(&rows, [4 * len], DType::F32);
        launch!(
            interleave,
            client,
            cubes_for(client, len, CUBE),
            CUBE,
            buffer(&rows),
            buffer(&keys),
            len as u32,
            sizes.key_rows as u32,
            sizes.rows_per_unit as u32,
            quads as u32
        );
        let lines = sizes.heads * sizes.lines();
        let cubes = lines.min(CUBES_PER_MULTIPROCESSOR * multiprocessors(client));
        Self {
            queries,
            keys,
            sizes,
            lines,
            cubes,
        }
    }

    /// Every line's scores. Where a line has too few units to occupy a cube, they are scored in pieces.
    pub fn scores(queries: CubeTensor, keys: CubeTensor, whole: Scoring) -> CubeTensor {
        let wanted = (CUBE as usize).div_ceil(whole.units()).next_power_of_two();
        let pieces = wanted.min(whole.rows_per_unit);
        let sizes = Scoring {
            rows_per_unit: whole.rows_per_unit / pieces,
            ..whole
        };
        let scorer = Self::new(queries, keys, sizes);
        let out = empty(&scorer.keys, [scorer.lines * whole.units()], DType::F32);
        launch!(
            write_scores,
            &out.client,
            scorer.count(),
            CUBE,
            scorer.rows(),
            scorer.scratch(),
            buffer(&out),
            pieces as u32
        );
        out
    }

    pub fn select(&self, quota: &problem::Quota, words: usize) -> CubeTensor {
        let bits = empty(&self.keys, [self.lines * words], DType::I32);
        launch!(
            select_best,
            &bits.client,
            self.count(),
            CUBE,
            self.rows(),
            self.scratch(),
            upload_quota(&bits.client, quota),
            buffer(&bits),
            words as u32
        );
        bits
    }

    fn count(&self) -> CubeCount {
        CubeCount::new_1d(self.cubes as u32)
    }

    fn scratch(&self) -> BufferArg {
        buffer(&empty(
            &self.keys,
            [self.cubes * self.sizes.units()],
            DType::F32,
        ))
    }

    fn rows(&self) -> RowsLaunch {
        let sizes = &self.sizes;
        RowsLaunch::new(
            buffer(&self.queries),
            buffer(&self.keys),
            self.lines as u32,
            sizes.lines() as u32,
            sizes.query_rows as u32,
            sizes.key_rows as u32,
            sizes.rows_per_unit as u32,
            sizes.units() as u32,
            sizes.last_weight,
            sizes.scale,
            sizes.proxies,
            sizes.rank / 4,
        )
    }
}

/// Reorders key rows to `[head, row in unit, quad, unit]`, so that neighbouring units read
/// neighbouring addresses. Rows past the end become zeros.
#[cube(launch_unchecked)]
fn interleave(
    rows: &[Quad],
    out: &mut [Quad],
    len: u32,
    key_rows: u32,
    rows_per_unit: u32,
    quads: u32,
) {
    let position = ABSOLUTE_POS as u32;
    if position < len {
        let units = key_rows.div_ceil(rows_per_unit);
        let quad = position / units % quads;
        let rest = position / units / quads;
        let head = rest / rows_per_unit;
        let row = position % units * rows_per_unit + rest % rows_per_unit;
        let mut value = Quad::new(0.0f32);
        if row < key_rows {
            value = rows[((head * key_rows + row) * quads + quad) as usize];
        }
        out[ABSOLUTE_POS] = value;
    }
}

#[cube(launch_unchecked)]
fn write_scores(rows: &Rows, scratch: &mut [f32], scores: &mut [f32], pieces: u32) {
    let start = CUBE_POS_X * rows.units;
    let units = rows.units.div_ceil(pieces);
    for line in range_stepped(CUBE_POS_X, rows.lines, CUBE_COUNT_X) {
        rows.score(line, scratch, start);
        for unit in range_stepped(UNIT_POS, units, CUBE_DIM) {
            let mut mass = 0.0f32;
            for piece in unit * pieces..min((unit + 1) * pieces, rows.units) {
                mass += scratch[(start + piece) as usize];
            }
            scores[(line * units + unit) as usize] = mass;
        }
    }
}

#[cube(launch_unchecked)]
fn select_best(rows: &Rows, scratch: &mut [f32], quota: &Quota, bits: &mut [u32], words: u32) {
    let start = CUBE_POS_X * rows.units;
    for line in range_stepped(CUBE_POS_X, rows.lines, CUBE_COUNT_X) {
        rows.score(line, scratch, start);
        for unit in range_stepped(start + UNIT_POS, start + rows.units, CUBE_DIM) {
            let score = u32::reinterpret(scratch[unit as usize]);
            scratch[unit as usize] = f32::reinterpret(min(score, comptime!(SCORE_CAP.to_bits())));
        }
        sync_storage();
        sync_cube();
        let head = line / rows.lines_per_head;
        for index in range_stepped(UNIT_POS, quota.required(head), CUBE_DIM) {
            let unit = quota.unit(line % rows.lines_per_head, index);
            scratch[(start + unit) as usize] = 2.0 * SCORE_CAP;
        }
        sync_storage();
        sync_cube();
        let count = quota.count(head);
        mark_best(
            &*scratch,
            start,
            rows.units,
            count,
            bits,
            line * words,
            words,
        );
    }
}

/// For each line of `units` scores, the fewest that sum to `mass`.
pub fn critical(scores: &CubeTensor, units: usize, mass: f32) -> CubeTensor {
    let lines = len(scores) / units;
    let out = empty(scores, [lines], DType::F32);
    launch!(
        count_critical,
        &out.client,
        cubes_for(&out.client, lines, 1),
        CUBE,
        buffer(scores),
        buffer(&out),
        units as u32,
        mass
    );
    out
}

#[cube(launch_unchecked)]
fn count_critical(scores: &[f32], out: &mut [f32], units: u32, mass: f32) {
    if CUBE_POS < out.len() {
        let count = fewest_holding(scores, CUBE_POS as u32 * units, units, mass);
        if UNIT_POS == 0 {
            out[CUBE_POS] = f32::cast_from(count);
        }
    }
}
