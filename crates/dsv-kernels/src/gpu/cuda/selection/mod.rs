//! Scoring and exact top-k on tensor cores, for bf16 rows of 16 to 128 columns.
//!
//! A cube takes eight lines in five passes: one for the softmax denominators, three for a radix
//! select and one to settle the last ties. Scores are stored between passes, unless those of one
//! wave of cubes are too many for that. Then they are computed anew in each.

mod masses;
mod scores;

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch, multiprocessors};
use dsv_compute::ptx::prefetch;

use super::ptx::{Words, count_in_shared, load_shared_word, reserve_shared, shuffle, store_shared};
use super::tile::{lane, plane};
use crate::gpu::quota::{Quota, upload_quota};
use crate::gpu::top_k::first_ties;
use crate::problem::{self, Scoring};
pub use masses::scores_on_tensor_cores;
use scores::{
    DIGIT_BITS, DIGITS, HIGHEST_SCORE, LINES, REQUIRED_SCORE, Rows, cubes, own_line, rows,
};

/// One more than the digits, so that equal digits of different lines fall in different banks.
const HISTOGRAM_STRIDE: u32 = DIGITS + 1;

/// The most scores that are stored at a time: 1.25 GiB of them.
const MOST_STORED: usize = 5 << 26;

/// A plane asks for stored scores so many of its words before it reads them.
const AHEAD: u32 = 3;

pub fn select_on_tensor_cores(
    queries: CubeTensor,
    keys: CubeTensor,
    quota: &problem::Quota,
    words: usize,
    sizes: Scoring,
) -> CubeTensor {
    let tensors = [queries, keys].map(into_contiguous);
    let keys = &tensors[1];
    let len = sizes.heads * sizes.lines() * words;
    let any_required = quota.each > 0;
    let [bits, tied, required] =
        [len, len, if any_required { len } else { 1 }].map(|len| empty(keys, [len], DType::I32));
    let cubes = cubes(&sizes);
    let each = LINES as usize * 32 * words;
    let wave = multiprocessors(&keys.client);
    let fitting = match cubes * each <= MOST_STORED {
        true => cubes,
        false => MOST_STORED / each / wave * wave,
    };
    let stores = fitting > 0;
    let stored = empty(keys, [(fitting * each).max(4)], DType::U32);
    let at_once = if stores { fitting } else { cubes };
    for first in (0..cubes).step_by(at_once) {
        launch!(
            select_eight_lines,
            &keys.client,
            CubeCount::new_1d(at_once.min(cubes - first) as u32),
            CUBE,
            rows(&tensors, &sizes, first),
            upload_quota(&keys.client, quota),
            buffer(&bits),
            buffer(&tied),
            buffer(&required),
            buffer(&stored),
            words as u32,
            any_required,
            stores
        );
    }
    bits
}

#[cube]
fn bin(histogram: u32, line: u32, digit: u32) -> u32 {
    histogram + 4 * (line * HISTOGRAM_STRIDE + digit)
}

/// A plane finds the next digit of its line's threshold, and clears the line's histogram.
#[cube]
fn refine(histogram: u32, thresholds: &mut [u32], missing: &mut [u32], shift: u32) {
    let line = plane() as usize;
    let wanted = missing[plane() as usize];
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

/// Each plane writes the bitmap of its line's required units.
#[cube]
fn mark_required(rows: &Rows, quota: &Quota, required: &mut [u32], words: u32) {
    let line = rows.line(plane());
    if line < rows.lines {
        for word in range_stepped(lane(), words, 32u32) {
            let mut marked = 0u32;
            for index in 0..quota.required(rows.head()) {
                let unit = quota.unit(line, index);
                marked |= u32::cast_from(unit / 32 == word) << (unit % 32);
            }
            required[((rows.head() * rows.lines + line) * words + word) as usize] = marked;
        }
    }
}

#[cube(launch_unchecked)]
fn select_eight_lines(
    rows: &Rows,
    quota: &Quota,
    bits: &mut [u32],
    tied: &mut [u32],
    required: &mut [u32],
    stored: &mut [Words],
    words: u32,
    #[comptime] any_required: bool,
    #[comptime] stores: bool,
) {
    let histogram = reserve_shared(comptime!(4 * LINES * HISTOGRAM_STRIDE));
    let mut thresholds = Shared::<[u32]>::new_slice(LINES as usize);
    let mut missing = Shared::<[u32]>::new_slice(LINES as usize);
    for i in range_stepped(UNIT_POS, LINES * HISTOGRAM_STRIDE, CUBE) {
        store_shared::<u32>(histogram + 4 * i, 0u32);
    }
    if UNIT_POS < LINES {
        thresholds[UNIT_POS as usize] = 0;
        missing[UNIT_POS as usize] = quota.count(rows.head());
    }
    if any_required {
        mark_required(rows, quota, required, words);
    }
    let proxies = rows.load_proxies();
    let exponents = rows.exponents(&proxies);

    // One loop for all passes, so that each sees the scores from the same instructions.
    for pass in 0..4u32 {
        let counting = pass < 3;
        let writing = pass >= 2;
        let known = 30 - pass * DIGIT_BITS;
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
                let mut scores = Array::<u32>::new(8usize);
                let own = (CUBE_POS_X * words + word) as usize * 64 + lane() as usize;
                if stores.runtime() && pass > 0 {
                    #[unroll]
                    for half in 0..2usize {
                        let four = stored[own + 32 * half];
                        if counting && word + AHEAD * LINES < words {
                            let ahead = comptime!((64 * AHEAD * LINES) as usize);
                            prefetch(&*stored, own + 32 * half + ahead, 16usize);
                        }
                        #[unroll]
                        for i in 0..4usize {
                            scores[4 * half + i] = four.extract(i);
                        }
                    }
                } else {
                    let fresh = rows.scores(word, &proxies, &exponents);
                    #[unroll]
                    for half in 0..2usize {
                        let mut four = Words::empty();
                        #[unroll]
                        for i in 0..4usize {
                            let score = min(u32::reinterpret(fresh[4 * half + i]), HIGHEST_SCORE);
                            scores[4 * half + i] = score;
                            four.insert(i, score);
                        }
                        if stores {
                            stored[own + 32 * half] = four;
                        }
                    }
                }
                #[unroll]
                for side in 0..2usize {
                    let line = own_line(side);
                    let cut = cuts[side] >> known;
                    let mut marked = 0u32;
                    if any_required {
                        let last = min(rows.line(line), rows.lines - 1);
                        marked = required
                            [((rows.head() * rows.lines + last) * words + word) as usize]
                            >> (lane() / 4);
                    }
                    let mut higher = 0u32;
                    let mut equal = 0u32;
                    #[unroll]
                    for i in 0..4usize {
                        let bit = comptime!(1u32 << (8 * i));
                        let score = select(marked & bit != 0, REQUIRED_SCORE, scores[2 * i + side]);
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
