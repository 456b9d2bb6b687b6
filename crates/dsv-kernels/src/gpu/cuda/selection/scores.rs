//! The scores of a cube's eight lines. Each product has 16 units as its rows and one proxy of each line
//! as its columns, so a lane sums over proxies and over a unit's rows in its own registers.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::buffer;

use crate::gpu::cuda::ptx::{Words, exp2, log2, mma_add_values, mma_values, shuffle};
use crate::gpu::cuda::tile::{lane, plane};
use crate::gpu::dims::LOWEST;
use crate::gpu::scoring::filled;
use crate::problem::Scoring;

/// Lines in a cube: as many as its planes, so that each plane can search one line's histogram.
pub const LINES: u32 = 8;

/// Scores are below 2, which leaves 30 bits: three digits of 10.
pub const DIGIT_BITS: u32 = 10;
pub const DIGITS: u32 = 1 << DIGIT_BITS;

/// The score of a required unit. All others are capped below it, NaN too.
pub const REQUIRED_SCORE: u32 = (1 << (3 * DIGIT_BITS)) - 1;

pub const HIGHEST_SCORE: u32 = REQUIRED_SCORE - 1;

/// A softmax's denominator that is larger than this, about 2^100, counts as overflowed.
const LARGEST_SUM: f32 = 1.0e30;

/// Four of the 16 values in a *chunk* of a row. Products do not care in which order the columns come.
type Quarter = Vector<u32, Const<2>>;

#[derive(CubeType, CubeLaunch)]
pub struct Rows {
    queries: Box<[Quarter]>,
    keys: Box<[Quarter]>,
    /// The cubes that earlier launches took.
    first_cube: u32,
    /// Lines in a head.
    pub lines: u32,
    query_rows: u32,
    key_rows: u32,
    rows_per_unit: u32,
    pub units: u32,
    last_weight: f32,
    /// The scale of the products, times log2(e).
    rate: f32,
    #[cube(comptime)]
    proxies: usize,
    #[cube(comptime)]
    chunks: usize,
}

/// The cubes that all lines need.
pub fn cubes(sizes: &Scoring) -> usize {
    sizes.heads * sizes.lines().div_ceil(LINES as usize)
}

/// Contiguous queries and keys, for a launch that starts at `first_cube`.
pub fn rows([queries, keys]: &[CubeTensor; 2], sizes: &Scoring, first_cube: usize) -> RowsLaunch {
    RowsLaunch::new(
        buffer(queries),
        buffer(keys),
        first_cube as u32,
        sizes.lines() as u32,
        sizes.query_rows as u32,
        sizes.key_rows as u32,
        sizes.rows_per_unit as u32,
        sizes.units() as u32,
        sizes.last_weight,
        sizes.scale * std::f32::consts::LOG2_E,
        sizes.proxies,
        sizes.rank / 16,
    )
}

/// The right operands for each proxy of the cube's lines.
#[derive(CubeType)]
pub struct Proxies {
    first_chunk: Array<Quarter>,
    /// The other chunks, by proxy, chunk and lane. They would not fit in registers beside the keys.
    rest: Shared<[Quarter]>,
}

/// What a lane holds of one row from each of 32 units: the units `lane / 4 + 8 * i`.
#[derive(CubeType)]
struct Keys {
    /// For each chunk, left operands for `i` of 0 and 1, and of 2 and 3.
    operands: Array<Words>,
    /// 0 for a row that does not exist.
    weights: Array<f32>,
    #[cube(comptime)]
    chunks: usize,
}

#[cube]
impl Keys {
    /// The products with one proxy: entry `2 * i + side` is for the lane's line `side`.
    fn logits(&self, proxies: &Proxies, proxy: usize) -> Array<f32> {
        let mut logits = Array::<f32>::new(8usize);
        #[unroll]
        for half in 0..2usize {
            let mut products = mma_values(self.operands[half], proxies.first_chunk[proxy]);
            #[unroll]
            for chunk in 1..self.chunks {
                let at = proxy * comptime!((self.chunks - 1) * 32) + comptime!((chunk - 1) * 32);
                let right = proxies.rest[at + lane() as usize];
                products = mma_add_values(self.operands[2 * chunk + half], right, products);
            }
            #[unroll]
            for i in 0..4usize {
                logits[4 * half + i] = products.extract(i);
            }
        }
        logits
    }
}

/// Which of the cube's lines a lane's results for `side` belong to.
#[cube]
pub fn own_line(#[comptime] side: usize) -> u32 {
    lane() % 4 * 2 + comptime!(side as u32)
}

#[cube]
impl Rows {
    pub fn head(&self) -> u32 {
        (self.first_cube + CUBE_POS_X) / self.lines.div_ceil(LINES)
    }

    /// The cube's `index`-th line within its head. It may lie past the end.
    pub fn line(&self, index: u32) -> u32 {
        (self.first_cube + CUBE_POS_X) % self.lines.div_ceil(LINES) * LINES + index
    }

    /// The lane's quarter of a chunk of `row`, which counts over all heads.
    fn place(&self, row: u32, chunk: usize) -> usize {
        (row as usize * self.chunks + chunk) * 4 + lane() as usize % 4
    }

    /// The whole cube calls this together.
    pub fn load_proxies(&self) -> Proxies {
        let mut first_chunk = Array::<Quarter>::new(self.proxies);
        let others = comptime!(self.chunks - 1);
        let mut rest =
            Shared::<[Quarter]>::new_slice(comptime!((self.proxies * others * 32).max(1)));
        #[unroll]
        for proxy in 0..self.proxies {
            let row = min(
                self.line(lane() / 4) * self.proxies as u32 + proxy as u32,
                self.query_rows - 1,
            );
            let row = self.head() * self.query_rows + row;
            first_chunk[proxy] = self.queries[self.place(row, 0usize)];
            if comptime!(others > 0) {
                for chunk in range_stepped(plane() as usize, others, LINES as usize) {
                    rest[(proxy * others + chunk) * 32 + lane() as usize] =
                        self.queries[self.place(row, chunk + 1)];
                }
            }
        }
        sync_cube();
        Proxies { first_chunk, rest }
    }

    /// The `part`-th row of each unit in the bitmap's `word`.
    fn load_keys(&self, word: u32, part: u32) -> Keys {
        let mut operands = Array::<Words>::new(comptime!(2 * self.chunks));
        let mut weights = Array::<f32>::new(4usize);
        let mut rows = Array::<u32>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let unit = 32 * word + lane() / 4 + comptime!(8 * i as u32);
            let row = unit * self.rows_per_unit + part;
            let last = self.key_rows - 1;
            rows[i] = self.head() * self.key_rows + min(row, last);
            weights[i] = select(
                row < last,
                1.0f32,
                select(row == last, self.last_weight, 0.0f32),
            );
        }
        #[unroll]
        for at in 0..comptime!(2 * self.chunks) {
            let mut operand = Words::empty();
            #[unroll]
            for i in 0..2usize {
                let values = self.keys[self.place(rows[at % 2 * 2 + i], at / 2)];
                operand.insert(i, values.extract(0usize));
                operand.insert(comptime!(i + 2), values.extract(1usize));
            }
            operands[at] = operand;
        }
        Keys {
            operands,
            weights,
            chunks: self.chunks,
        }
    }

    /// Lifts `highest` to the logits of `keys`, and shrinks the `sums` that are taken from it.
    fn raise(
        &self,
        keys: &Keys,
        proxies: &Proxies,
        highest: &mut Array<f32>,
        sums: &mut Array<f32>,
    ) {
        #[unroll(self.chunks == 1)]
        for proxy in 0..self.proxies {
            let logits = keys.logits(proxies, proxy);
            #[unroll]
            for side in 0..2usize {
                let state = 2 * proxy + side;
                let largest = max(
                    max(logits[side], logits[side + 2]),
                    max(logits[side + 4], logits[side + 6]),
                );
                let top = max(highest[state], largest * self.rate);
                sums[state] *= exp2(highest[state] - top);
                highest[state] = top;
            }
        }
    }

    /// For each proxy and side, the log of the softmax's denominator times the line's proxies; huge
    /// for a proxy that does not exist. The whole cube calls this together.
    pub fn exponents(&self, proxies: &Proxies) -> Array<f32> {
        let count = comptime!(2 * self.proxies);
        let mut highest = filled(f32::new(LOWEST), count);
        let mut sums = filled(0.0f32, count);
        // Sums start from the highest of a lane's first logits, which f32 lets later ones exceed by
        // a factor of 2^100. Only a plane whose sums overflow goes again, and follows the highest.
        for attempt in 0..2u32 {
            for word in range_stepped(plane(), self.units.div_ceil(32), LINES) {
                for part in 0..self.rows_per_unit {
                    let keys = self.load_keys(word, part);
                    if attempt == 1 || word + part == plane() {
                        self.raise(&keys, proxies, &mut highest, &mut sums);
                    }
                    // Unrolled, wide rows would take seconds to compile.
                    #[unroll(self.chunks == 1)]
                    for proxy in 0..self.proxies {
                        let logits = keys.logits(proxies, proxy);
                        #[unroll]
                        for i in 0..8usize {
                            let state = 2 * proxy + i % 2;
                            let weight = exp2(fma(logits[i], self.rate, -highest[state]));
                            sums[state] = fma(weight, keys.weights[i / 2], sums[state]);
                        }
                    }
                }
            }
            let mut total = 0.0f32;
            #[unroll(self.chunks == 1)]
            for state in 0..count {
                total += sums[state];
            }
            if attempt == 1 || plane_all(total < f32::new(LARGEST_SUM)) {
                break;
            }
            #[unroll(self.chunks == 1)]
            for state in 0..count {
                sums[state] = 0.0;
            }
        }

        // The planes combine their log-sum-exps through shared memory.
        let mut logs = Shared::<[f32]>::new_slice(comptime!(count * 4 * LINES as usize));
        #[unroll(self.chunks == 1)]
        for state in 0..count {
            let mut log = max(highest[state] + log2(sums[state]), f32::new(LOWEST));
            #[unroll]
            for bit in 2..5u32 {
                log = log_sum(
                    log,
                    shuffle::<f32>(log, comptime!(1u32 << bit).runtime(), "bfly"),
                );
            }
            if lane() < 4 {
                logs[(state * 4 + lane() as usize) * LINES as usize + plane() as usize] = log;
            }
        }
        sync_cube();
        let mut exponents = Array::<f32>::new(count);
        #[unroll(self.chunks == 1)]
        for state in 0..count {
            let mut log =
                logs[(state * 4 + lane() as usize % 4) * LINES as usize + lane() as usize / 4];
            #[unroll]
            for bit in 2..5u32 {
                log = log_sum(
                    log,
                    shuffle::<f32>(log, comptime!(1u32 << bit).runtime(), "bfly"),
                );
            }
            let first = min(
                self.line(own_line(0usize) + state as u32 % 2) * self.proxies as u32,
                self.query_rows,
            );
            let present = min(self.query_rows - first, self.proxies as u32);
            exponents[state] = select(
                present > state as u32 / 2,
                log + log2(f32::cast_from(present)),
                -LOWEST,
            );
        }
        exponents
    }

    /// The lane's eight scores among the units of `word`, ordered as [`Keys::logits`].
    pub fn scores(&self, word: u32, proxies: &Proxies, exponents: &Array<f32>) -> Array<f32> {
        let mut scores = filled(0.0f32, 8usize);
        for part in 0..self.rows_per_unit {
            let keys = self.load_keys(word, part);
            let mut masses = filled(0.0f32, 8usize);
            #[unroll(self.chunks == 1)]
            for proxy in 0..self.proxies {
                let logits = keys.logits(proxies, proxy);
                #[unroll]
                for i in 0..8usize {
                    masses[i] += exp2(fma(logits[i], self.rate, -exponents[2 * proxy + i % 2]));
                }
            }
            #[unroll]
            for i in 0..8usize {
                scores[i] = fma(masses[i], keys.weights[i / 2], scores[i]);
            }
        }
        scores
    }
}

/// log2(2^a + 2^b)
#[cube]
fn log_sum(a: f32, b: f32) -> f32 {
    max(a, b) + log2(1.0 + exp2(-(a - b).abs()))
}
