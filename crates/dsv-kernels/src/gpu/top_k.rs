//! Exact radix selection among a line's scores, by one cube of 256 units. Scores are not negative,
//! so their bits sort as they do.

use cubecl::prelude::*;

use super::scan::scan;

/// A softmax mass of 1, in the fixed point that integer atomics can sum.
const WHOLE: f32 = 2_147_483_648.0;

/// Where a descending walk over the scores has gathered the wanted weight.
#[derive(CubeType)]
struct Threshold {
    /// The bits of the last score that is needed.
    bits: u32,
    /// The weight still missing once every higher score is taken.
    missing: u32,
}

#[cube]
fn weight(score: f32, #[comptime] by_mass: bool) -> u32 {
    if by_mass {
        u32::cast_from(score * WHOLE + 0.5)
    } else {
        1u32.runtime()
    }
}

/// Finds the threshold a byte at a time, the highest first. When nothing is wanted, no score
/// reaches it.
#[cube]
fn threshold(
    scores: &[f32],
    start: u32,
    len: u32,
    wanted: u32,
    #[comptime] by_mass: bool,
) -> Threshold {
    let histogram = Shared::<[Atomic<u32>]>::new_slice(256usize);
    let mut found = Shared::<[u32]>::new_slice(2usize);
    let mut prefix = 0u32;
    let mut missing = wanted;
    for byte in 0..4u32 {
        let shift = 24 - 8 * byte;
        let known = !(0xFFFF_FFFFu32 >> (8 * byte));
        // Each unit owns one digit, in descending order.
        let digit = 255 - UNIT_POS;
        histogram[digit as usize].store(0u32);
        sync_cube();
        for i in range_stepped(UNIT_POS, len, CUBE_DIM) {
            let score = scores[(start + i) as usize];
            let bits = u32::reinterpret(score);
            if bits & known == prefix {
                histogram[((bits >> shift) & 255) as usize].fetch_add(weight(score, by_mass));
            }
        }
        sync_cube();
        let own = histogram[digit as usize].load();
        let above = scan(own).before;
        if (above < missing || digit == 255) && (above + own >= missing || digit == 0) {
            found[0] = prefix | (digit << shift);
            found[1] = missing - above;
        }
        sync_cube();
        prefix = found[0];
        missing = found[1];
    }
    Threshold {
        bits: prefix,
        missing,
    }
}

/// Writes the bitmap of the `count` highest scores; ties go to the lower index.
#[cube]
pub fn mark_best(
    scores: &[f32],
    start: u32,
    len: u32,
    count: u32,
    bitmap: &mut [u32],
    first_word: u32,
    words: u32,
) {
    let cut = threshold(scores, start, len, count, false);
    let mut ties_left = cut.missing;
    for round in 0..words.div_ceil(CUBE_DIM) {
        let word = round * CUBE_DIM + UNIT_POS;
        let mut chosen = 0u32;
        let mut tied = 0u32;
        if word < words {
            #[unroll]
            for i in 0..32u32 {
                let index = word * 32 + i;
                let bit = comptime!(1u32 << i);
                let bits = u32::reinterpret(scores[(start + min(index, len - 1)) as usize]);
                chosen |= select(index < len && bits > cut.bits, bit, 0u32);
                tied |= select(index < len && bits == cut.bits, bit, 0u32);
            }
        }
        let ties = scan(tied.count_ones());

        if word < words {
            bitmap[(first_word + word) as usize] =
                chosen | first_ties(tied, ties_left - min(ties_left, ties.before));
        }
        ties_left -= min(ties_left, ties.total);
    }
}

/// The lowest `count` of the bits in `tied`.
#[cube]
pub fn first_ties(tied: u32, count: u32) -> u32 {
    let mut rest = tied;
    for _ in 0..min(count, tied.count_ones()) {
        rest &= rest - 1;
    }
    tied ^ rest
}

/// The fewest scores that sum to `mass`.
#[cube]
pub fn fewest_holding(scores: &[f32], start: u32, len: u32, mass: f32) -> u32 {
    let cut = threshold(scores, start, len, weight(mass, true), true);
    let mut higher = 0u32;
    for i in range_stepped(UNIT_POS, len, CUBE_DIM) {
        higher += u32::cast_from(u32::reinterpret(scores[(start + i) as usize]) > cut.bits);
    }
    let each_tie = max(weight(f32::reinterpret(cut.bits), true), 1u32);
    min(scan(higher).total + cut.missing.div_ceil(each_tie), len)
}
