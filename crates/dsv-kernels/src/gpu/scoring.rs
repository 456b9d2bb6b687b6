//! Scores one line a cube. A line's scores live only in that cube's row of a small scratch buffer,
//! from which the top-k reads them, so all its passes see the same bits.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Quad;
use super::dims::LOWEST;
use super::launch::{CUBE, buffer, cubes_for, empty, launch, multiprocessors};
use super::quota::{Quota, upload_quota};
use super::top_k::{fewest_holding, mark_best};
use crate::problem::{self, Scoring};

/// Cubes launched for each multiprocessor; each takes line after line.
const CUBES_PER_MULTIPROCESSOR: usize = 4;

/// A finite score is at most about 1. Those that are not finite rank as this, and required units above it.
const SCORE_CAP: f32 = 2.0;

/// The host's side of the three scoring kernels.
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
        let (client, quads) = (&queries.client, sizes.rank / 4);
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

    pub fn critical(&self, mass: f32) -> CubeTensor {
        let out = empty(&self.keys, [self.lines], DType::F32);
        launch!(
            count_critical,
            &out.client,
            self.count(),
            CUBE,
            self.rows(),
            self.scratch(),
            buffer(&out),
            mass
        );
        out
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
#[cube(launch_unchecked, create_dummy_kernel)]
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
        let (quad, rest) = (position / units % quads, position / units / quads);
        let (head, row) = (
            rest / rows_per_unit,
            position % units * rows_per_unit + rest % rows_per_unit,
        );
        let mut value = Quad::new(0.0f32);
        if row < key_rows {
            value = rows[((head * key_rows + row) * quads + quad) as usize];
        }
        out[ABSOLUTE_POS] = value;
    }
}

#[derive(CubeType, CubeLaunch)]
struct Rows {
    queries: Box<[Quad]>,
    /// As [`interleave`] leaves them.
    keys: Box<[Quad]>,
    lines: u32,
    lines_per_head: u32,
    query_rows: u32,
    key_rows: u32,
    rows_per_unit: u32,
    units: u32,
    last_weight: f32,
    scale: f32,
    #[cube(comptime)]
    proxies: usize,
    #[cube(comptime)]
    quads: usize,
}

#[cube]
impl Rows {
    /// The product of each proxy with the `part`-th key row of `unit`.
    fn logits(&self, proxies: &[Quad], head: u32, unit: u32, part: u32) -> Array<f32> {
        let mut logits = filled(0.0f32, self.proxies);
        let start =
            ((head * self.rows_per_unit + part) * self.units) as usize * self.quads + unit as usize;
        #[unroll(self.quads <= 8)]
        for quad in 0..self.quads {
            let key = self.keys[start + quad * self.units as usize];
            #[unroll]
            for proxy in 0..self.proxies {
                let query = proxies[proxy * self.quads + quad];
                #[unroll]
                for i in 0..4usize {
                    logits[proxy] = fma(query.extract(i), key.extract(i), logits[proxy]);
                }
            }
        }
        logits
    }

    /// Key rows in `unit`.
    fn parts(&self, unit: u32) -> u32 {
        min(
            self.rows_per_unit,
            self.key_rows - unit * self.rows_per_unit,
        )
    }

    fn weight(&self, unit: u32, part: u32) -> f32 {
        select(
            unit * self.rows_per_unit + part + 1 == self.key_rows,
            self.last_weight,
            1.0f32,
        )
    }

    /// Writes the scores of `line` from `scores[start]` on. The whole cube calls this together.
    fn score(&self, line: u32, scores: &mut [f32], start: u32) {
        let (head, first) = (
            line / self.lines_per_head,
            line % self.lines_per_head * self.proxies as u32,
        );
        let present = min(self.query_rows - first, self.proxies as u32);
        let mut proxies = Shared::<[Quad]>::new_slice(comptime!(self.proxies * self.quads));
        for i in range_stepped(
            UNIT_POS,
            comptime!((self.proxies * self.quads) as u32),
            CUBE_DIM,
        ) {
            let source = (head * self.query_rows + first) * self.quads as u32
                + i % (present * self.quads as u32);
            proxies[i as usize] = self.queries[source as usize] * Quad::new(self.scale);
        }
        sync_cube();

        // First pass: each proxy's softmax denominator, as a maximum and a sum relative to it.
        let mut highest = filled(f32::new(LOWEST), self.proxies);
        let mut sums = filled(0.0f32, self.proxies);
        for unit in range_stepped(UNIT_POS, self.units, CUBE_DIM) {
            for part in 0..self.parts(unit) {
                let (logits, weight) = (
                    self.logits(&proxies, head, unit, part),
                    self.weight(unit, part),
                );
                #[unroll]
                for proxy in 0..self.proxies {
                    sums[proxy] = merged_sum(highest[proxy], sums[proxy], logits[proxy], weight);
                    highest[proxy] = max(highest[proxy], logits[proxy]);
                }
            }
        }
        merge_over_cube(&mut highest, &mut sums, self.proxies);
        #[unroll]
        for proxy in 0..self.proxies {
            sums[proxy] = select(
                (proxy as u32) < present,
                1.0 / (sums[proxy] * f32::cast_from(present)),
                0.0f32,
            );
        }

        for unit in range_stepped(UNIT_POS, self.units, CUBE_DIM) {
            let mut mass = 0.0f32;
            for part in 0..self.parts(unit) {
                let logits = self.logits(&proxies, head, unit, part);
                let mut row_mass = 0.0f32;
                #[unroll]
                for proxy in 0..self.proxies {
                    row_mass += quick_exp(logits[proxy] - highest[proxy]) * sums[proxy];
                }
                mass += row_mass * self.weight(unit, part);
            }
            scores[(start + unit) as usize] = mass;
        }
        sync_storage();
        sync_cube();
    }
}

#[cube]
pub fn filled(value: f32, #[comptime] len: usize) -> Array<f32> {
    let mut array = Array::<f32>::new(len);
    #[unroll]
    for i in 0..len {
        array[i] = value;
    }
    array
}

#[cube(fast_math = FastMath::all())]
fn quick_exp(x: f32) -> f32 {
    x.exp()
}

/// `a e^max_a + b e^max_b`, relative to the larger maximum.
#[cube]
fn merged_sum(max_a: f32, a: f32, max_b: f32, b: f32) -> f32 {
    let shrink = quick_exp(-(max_a - max_b).abs());
    select(max_a >= max_b, a + b * shrink, a * shrink + b)
}

/// Replaces each unit's maxima and sums by those of the whole cube.
#[cube]
fn merge_over_cube(highest: &mut Array<f32>, sums: &mut Array<f32>, #[comptime] proxies: usize) {
    let size = comptime!(CUBE as usize);
    let mut maxima = Shared::<[f32]>::new_slice(comptime!(proxies * size));
    let mut totals = Shared::<[f32]>::new_slice(comptime!(proxies * size));
    let own = UNIT_POS as usize;
    #[unroll]
    for proxy in 0..proxies {
        maxima[own * proxies + proxy] = highest[proxy];
        totals[own * proxies + proxy] = sums[proxy];
    }
    // Each round folds the cells to a sixteenth, and keeps the proxies apart.
    #[unroll]
    for round in 0..2usize {
        let cells = comptime!((proxies * size) >> (4 * round + 4));
        sync_cube();
        if own < cells {
            let mut top = maxima[own];
            let mut total = totals[own];
            #[unroll]
            for i in 1..16usize {
                total = merged_sum(top, total, maxima[own + i * cells], totals[own + i * cells]);
                top = max(top, maxima[own + i * cells]);
            }
            maxima[own] = top;
            totals[own] = total;
        }
    }
    sync_cube();
    #[unroll]
    for proxy in 0..proxies {
        highest[proxy] = maxima[proxy];
        sums[proxy] = totals[proxy];
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn write_scores(rows: &Rows, scratch: &mut [f32], scores: &mut [f32], pieces: u32) {
    let (start, units) = (CUBE_POS_X * rows.units, rows.units.div_ceil(pieces));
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

#[cube(launch_unchecked, create_dummy_kernel)]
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

#[cube(launch_unchecked, create_dummy_kernel)]
fn count_critical(rows: &Rows, scratch: &mut [f32], out: &mut [f32], mass: f32) {
    let start = CUBE_POS_X * rows.units;
    for line in range_stepped(CUBE_POS_X, rows.lines, CUBE_COUNT_X) {
        rows.score(line, scratch, start);
        let count = fewest_holding(&*scratch, start, rows.units, mass);
        if UNIT_POS == 0 {
            out[line as usize] = f32::cast_from(count);
        }
    }
}
