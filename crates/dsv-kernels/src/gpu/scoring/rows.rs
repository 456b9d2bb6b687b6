//! The scores of one line, in f32.

use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, Quad};

use crate::gpu::dims::LOWEST;

#[derive(CubeType, CubeLaunch)]
pub struct Rows {
    queries: Box<[Quad]>,
    /// `[head, row in unit, quad, unit]`
    keys: Box<[Quad]>,
    pub lines: u32,
    pub lines_per_head: u32,
    query_rows: u32,
    key_rows: u32,
    rows_per_unit: u32,
    pub units: u32,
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
    pub fn score(&self, line: u32, scores: &mut [f32], start: u32) {
        let head = line / self.lines_per_head;
        let first = line % self.lines_per_head * self.proxies as u32;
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
                let logits = self.logits(&proxies, head, unit, part);
                let weight = self.weight(unit, part);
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
