//! Scoring and exact top-k on tensor cores, for bf16 rows of 16 columns.
//!
//! A cube takes eight lines and stores no score at all: it computes them anew in each pass, one for
//! the softmax denominators, three for a radix select and one to settle the last ties. Each product has
//! 16 units as its rows and one proxy of the eight lines as its columns, so a lane sums over proxies
//! and over a unit's rows in its own registers.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::ptx::{
    Words, count_in_shared, exp2, load_shared_word, log2, mma_values, reserve_shared, shuffle,
    store_shared,
};
use super::tile::{lane, plane};
use crate::gpu::dims::LOWEST;
use crate::gpu::launch::{CUBE, buffer, empty, launch, upload};
use crate::gpu::scoring::filled;
use crate::gpu::top_k::first_ties;
use crate::problem::Scoring;

/// Lines in a cube: as many as its planes, so that each plane can search one line's histogram.
const LINES: u32 = 8;

/// Scores are below 2, which leaves 30 bits: three digits of 10.
const DIGIT_BITS: u32 = 10;
const DIGITS: u32 = 1 << DIGIT_BITS;
const HIGHEST_SCORE: u32 = (1 << 30) - 1;

/// One more than the digits, so that equal digits of different lines fall in different banks.
const HISTOGRAM_STRIDE: u32 = DIGITS + 1;

/// Four of a row's values. Products do not care in which order the columns come.
type Quarter = Vector<u32, Const<2>>;

pub fn select_on_tensor_cores(
    queries: CubeTensor,
    keys: CubeTensor,
    counts: &[u32],
    words: usize,
    sizes: Scoring,
) -> CubeTensor {
    let (queries, keys) = (into_contiguous(queries), into_contiguous(keys));
    let [bits, tied] =
        [(); 2].map(|()| empty(&keys, [sizes.heads * sizes.lines() * words], DType::I32));
    let cubes = CubeCount::new_1d((sizes.heads * sizes.lines().div_ceil(LINES as usize)) as u32);
    let rows = || {
        RowsLaunch::new(
            buffer(&queries),
            buffer(&keys),
            sizes.lines() as u32,
            sizes.query_rows as u32,
            sizes.key_rows as u32,
            sizes.rows_per_unit as u32,
            sizes.units() as u32,
            sizes.last_weight,
            sizes.scale * std::f32::consts::LOG2_E,
            sizes.proxies,
        )
    };
    launch!(
        select_eight_lines,
        &keys.client,
        cubes,
        CUBE,
        rows(),
        upload(&keys.client, counts),
        buffer(&bits),
        buffer(&tied),
        words as u32
    );
    bits
}

#[derive(CubeType, CubeLaunch)]
struct Rows {
    queries: Box<[Quarter]>,
    keys: Box<[Quarter]>,
    /// Lines in a head.
    lines: u32,
    query_rows: u32,
    key_rows: u32,
    rows_per_unit: u32,
    units: u32,
    last_weight: f32,
    /// The scale of the products, times log2(e).
    rate: f32,
    #[cube(comptime)]
    proxies: usize,
}

/// What a lane holds of one row from each of 32 units: the units `lane / 4 + 8 * i`.
#[derive(CubeType)]
struct Keys {
    /// Left operands for `i` of 0 and 1, and of 2 and 3.
    operands: Array<Words>,
    /// 0 for a row that does not exist.
    weights: Array<f32>,
}

#[cube]
impl Keys {
    /// The products with one proxy: entry `2 * i + side` is for the lane's line `side`.
    fn logits(&self, proxy: Quarter) -> Array<f32> {
        let mut logits = Array::<f32>::new(8usize);
        #[unroll]
        for half in 0..2usize {
            let products = mma_values(self.operands[half], proxy);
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
fn own_line(#[comptime] side: usize) -> u32 {
    lane() % 4 * 2 + comptime!(side as u32)
}

#[cube]
impl Rows {
    fn head(&self) -> u32 {
        CUBE_POS_X / self.lines.div_ceil(LINES)
    }

    /// The cube's `index`-th line within its head. It may lie past the end.
    fn line(&self, index: u32) -> u32 {
        CUBE_POS_X % self.lines.div_ceil(LINES) * LINES + index
    }

    /// A right operand for each proxy.
    fn load_proxies(&self) -> Array<Quarter> {
        let mut proxies = Array::<Quarter>::new(self.proxies);
        #[unroll]
        for proxy in 0..self.proxies {
            let row = min(
                self.line(lane() / 4) * self.proxies as u32 + proxy as u32,
                self.query_rows - 1,
            );
            proxies[proxy] =
                self.queries[((self.head() * self.query_rows + row) * 4 + lane() % 4) as usize];
        }
        proxies
    }

    /// The `part`-th row of each unit in the bitmap's `word`.
    fn load_keys(&self, word: u32, part: u32) -> Keys {
        let mut operands = Array::<Words>::new(2usize);
        let mut weights = Array::<f32>::new(4usize);
        #[unroll]
        for half in 0..2usize {
            let mut operand = Words::empty();
            #[unroll]
            for i in 0..2usize {
                let (row, last) = (
                    (32 * word + lane() / 4 + comptime!(8 * (2 * half + i) as u32))
                        * self.rows_per_unit
                        + part,
                    self.key_rows - 1,
                );
                let values = self.keys
                    [((self.head() * self.key_rows + min(row, last)) * 4 + lane() % 4) as usize];
                operand.insert(i, values.extract(0usize));
                operand.insert(comptime!(i + 2), values.extract(1usize));
                weights[2 * half + i] = select(
                    row < last,
                    1.0f32,
                    select(row == last, self.last_weight, 0.0f32),
                );
            }
            operands[half] = operand;
        }
        Keys { operands, weights }
    }

    /// For each proxy and side, the log of the softmax's denominator times the line's proxies; huge
    /// for a proxy that does not exist. The whole cube calls this together.
    fn exponents(&self, proxies: &Array<Quarter>) -> Array<f32> {
        let count = comptime!(2 * self.proxies);
        let mut highest = filled(f32::new(LOWEST), count);
        let mut sums = filled(0.0f32, count);
        for word in range_stepped(plane(), self.units.div_ceil(32), LINES) {
            for part in 0..self.rows_per_unit {
                let keys = self.load_keys(word, part);
                #[unroll]
                for proxy in 0..self.proxies {
                    let logits = keys.logits(proxies[proxy]);
                    #[unroll]
                    for side in 0..2usize {
                        let state = comptime!(2 * proxy + side);
                        let largest = max(
                            max(logits[side], logits[side + 2]),
                            max(logits[side + 4], logits[side + 6]),
                        );
                        let top = max(highest[state], largest * self.rate);
                        sums[state] *= exp2(highest[state] - top);
                        highest[state] = top;
                        #[unroll]
                        for i in 0..4usize {
                            sums[state] +=
                                keys.weights[i] * exp2(fma(logits[2 * i + side], self.rate, -top));
                        }
                    }
                }
            }
        }

        // Each plane's logs meet in shared memory.
        let mut logs = Shared::<[f32]>::new_slice(comptime!(count * 4 * LINES as usize));
        #[unroll]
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
        #[unroll]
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
                self.line(own_line(comptime!(state % 2))) * self.proxies as u32,
                self.query_rows,
            );
            let present = min(self.query_rows - first, self.proxies as u32);
            exponents[state] = select(
                present > comptime!(state as u32 / 2),
                log + log2(f32::cast_from(present)),
                -LOWEST,
            );
        }
        exponents
    }

    /// The bits of the lane's eight scores among the units of `word`, ordered as [`Keys::logits`].
    fn scores(&self, word: u32, proxies: &Array<Quarter>, exponents: &Array<f32>) -> Array<u32> {
        let mut scores = filled(0.0f32, 8usize);
        for part in 0..self.rows_per_unit {
            let keys = self.load_keys(word, part);
            let mut masses = filled(0.0f32, 8usize);
            #[unroll]
            for proxy in 0..self.proxies {
                let logits = keys.logits(proxies[proxy]);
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
        let mut bits = Array::<u32>::new(8usize);
        #[unroll]
        for i in 0..8usize {
            bits[i] = min(u32::reinterpret(scores[i]), HIGHEST_SCORE);
        }
        bits
    }
}

/// log2(2^a + 2^b)
#[cube]
fn log_sum(a: f32, b: f32) -> f32 {
    max(a, b) + log2(1.0 + exp2(-(a - b).abs()))
}

#[cube]
fn bin(histogram: u32, line: u32, digit: u32) -> u32 {
    histogram + 4 * (line * HISTOGRAM_STRIDE + digit)
}

/// A plane finds the next digit of its line's threshold, and clears the line's histogram.
#[cube]
fn refine(histogram: u32, thresholds: &mut [u32], missing: &mut [u32], shift: u32) {
    let (line, wanted) = (plane() as usize, missing[plane() as usize]);
    let mut above = 0u32;
    sync_plane();
    for round in 0..DIGITS / 32 {
        let digit = DIGITS - 1 - (round * 32 + lane());
        let own = load_shared_word(bin(histogram, plane(), digit));
        store_shared::<u32>(bin(histogram, plane(), digit), 0u32);
        let through = above + plane_inclusive_sum(own);
        if (through - own < wanted || digit == DIGITS - 1) && through >= wanted {
            thresholds[line] |= digit << shift;
            missing[line] = wanted - (through - own);
        }
        above = shuffle::<u32>(through, 31u32, "idx");
    }
}

/// The bits that the eight lanes of one line hold, together.
#[cube]
fn join(bits: u32) -> u32 {
    let mut word = bits << (lane() / 4);
    #[unroll]
    for bit in 2..5u32 {
        word |= shuffle::<u32>(word, comptime!(1u32 << bit).runtime(), "bfly");
    }
    word
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn select_eight_lines(rows: &Rows, counts: &[u32], bits: &mut [u32], tied: &mut [u32], words: u32) {
    let histogram = reserve_shared(comptime!(4 * LINES * HISTOGRAM_STRIDE));
    let mut thresholds = Shared::<[u32]>::new_slice(LINES as usize);
    let mut missing = Shared::<[u32]>::new_slice(LINES as usize);
    for i in range_stepped(UNIT_POS, LINES * HISTOGRAM_STRIDE, CUBE) {
        store_shared::<u32>(histogram + 4 * i, 0u32);
    }
    if UNIT_POS < LINES {
        thresholds[UNIT_POS as usize] = 0;
        missing[UNIT_POS as usize] = counts[rows.head() as usize];
    }
    let proxies = rows.load_proxies();
    let exponents = rows.exponents(&proxies);

    // One loop for all passes, so that each sees the scores from the same instructions.
    for pass in 0..4u32 {
        let (counting, writing, known) = (pass < 3, pass >= 2, 30 - pass * DIGIT_BITS);
        let next = known - min(known, DIGIT_BITS);
        let mut cuts = Array::<u32>::new(2usize);
        cuts[0] = thresholds[own_line(0usize) as usize];
        cuts[1] = thresholds[own_line(1usize) as usize];
        for round in 0..words.div_ceil(32 * LINES) {
            // The last pass skips the words that the one before it left without a tie.
            let first = 32 * LINES * round + plane();
            let mut open = u32::cast_from(first + LINES * lane() < words);
            if open != 0 && !counting {
                open = 0;
                #[unroll]
                for line in 0..LINES {
                    let last = min(rows.line(line), rows.lines - 1);
                    open |= tied[((rows.head() * rows.lines + last) * words
                        + first
                        + LINES * lane()) as usize];
                }
            }
            let mut remaining = plane_ballot(open != 0).extract(0usize);
            while remaining != 0 {
                let word = first + LINES * remaining.trailing_zeros();
                remaining &= remaining - 1;
                let scores = rows.scores(word, &proxies, &exponents);
                #[unroll]
                for side in 0..2usize {
                    let (line, cut) = (own_line(side), cuts[side] >> known);
                    let mut higher = 0u32;
                    let mut equal = 0u32;
                    #[unroll]
                    for i in 0..4usize {
                        let (score, bit) = (scores[2 * i + side], comptime!(1u32 << (8 * i)));
                        let exists = 32 * word + lane() / 4 + comptime!(8 * i as u32) < rows.units;
                        higher |= select(exists && score >> known > cut, bit, 0u32);
                        equal |= select(exists && score >> known == cut, bit, 0u32);
                        count_in_shared(
                            bin(histogram, line, (score >> next) % DIGITS),
                            counting && equal & bit != 0,
                        );
                    }
                    if writing {
                        let (all_higher, all_equal) = (join(higher), join(equal));
                        if lane() < 4 && rows.line(line) < rows.lines {
                            let place = ((rows.head() * rows.lines + rows.line(line)) * words
                                + word) as usize;
                            bits[place] = all_higher;
                            tied[place] = all_equal;
                        }
                    }
                }
            }
        }
        sync_cube();
        if counting {
            refine(histogram, &mut thresholds, &mut missing, next);
            sync_cube();
        }
    }

    // Each plane adds the first of its line's ties.
    if rows.line(plane()) < rows.lines {
        let start = (rows.head() * rows.lines + rows.line(plane())) * words;
        let mut left = missing[plane() as usize];
        for round in 0..words.div_ceil(32) {
            let word = 32 * round + lane();
            let ties = select(
                word < words,
                tied[(start + min(word, words - 1)) as usize],
                0u32,
            );
            let through = plane_inclusive_sum(ties.count_ones());
            if ties != 0 {
                bits[(start + word) as usize] |=
                    first_ties(ties, left - min(left, through - ties.count_ones()));
            }
            left -= min(left, shuffle::<u32>(through, 31u32, "idx"));
        }
    }
}
