//! A plane's 16 rows of f32 sums, in the register layout that `mma` and `wgmma` share.
//!
//! A lane holds two rows, `lane / 4` and 8 below it (the *halves*), and of each block of 8 columns
//! the two from `2 * (lane % 4)` on. Register `4 * block + 2 * half + i` is column `i` of those.

use cubecl::prelude::*;

use super::plan::Plan;
use super::ptx::{self, Registers, Words, get, set};
use super::tile::lane;
use crate::gpu::dims::NONE;

/// One value for each of a lane's two rows.
pub type Halves = Vector<f32, Const<2>>;

pub const fn half_of(register: usize) -> usize {
    register / 2 % 2
}

/// Which of the plane's 16 rows this lane holds as `half`.
#[cube]
pub fn row_of(#[comptime] half: usize) -> u32 {
    ptx::fresh_lane() / 4 + comptime!(8 * half as u32)
}

/// Joins the four lanes that share each row, by their maximum or their sum.
#[cube]
pub fn across_row(values: Halves, #[comptime] maximum: bool) -> Halves {
    let mut joined = values;
    #[unroll]
    for i in 0..4usize {
        let half = comptime!(i % 2);
        let own = joined.extract(half);
        let other = ptx::shuffle::<f32>(own, comptime!(1 + i as u32 / 2).runtime(), "bfly");
        joined.insert(
            half,
            if maximum {
                max(own, other)
            } else {
                own + other
            },
        );
    }
    joined
}

#[cube]
pub fn clear(#[comptime] sums: Registers) {
    #[unroll]
    for i in 0..sums.len {
        set(sums, i, 0.0f32);
    }
}

#[cube]
pub fn scale_rows(#[comptime] sums: Registers, factors: Halves) {
    #[unroll]
    for i in 0..sums.len {
        set(
            sums,
            i,
            get(sums, i) * factors.extract(comptime!(half_of(i))),
        );
    }
}

#[cube]
pub fn add_to_rows(#[comptime] sums: Registers, terms: Halves) {
    #[unroll]
    for i in 0..sums.len {
        set(sums, i, get(sums, i) + terms.extract(comptime!(half_of(i))));
    }
}

/// Adds a value to each column, from an f32 array in shared memory.
#[cube]
pub fn add_to_columns(#[comptime] sums: Registers, terms: u32) {
    #[unroll]
    for block in 0..comptime!(sums.len / 4) {
        let pair = ptx::load_shared_pair(terms + lane() % 4 * 8 + block as u32 * 32);
        #[unroll]
        for i in 0..4usize {
            let register = comptime!(4 * block + i);
            set(
                sums,
                register,
                get(sums, register) + pair.extract(comptime!(i % 2)),
            );
        }
    }
}

/// Rounds sums to bf16, as the left operand of the next product.
#[cube]
pub fn round_into(#[comptime] operand: Registers, #[comptime] sums: Registers) {
    #[unroll]
    for i in 0..operand.len {
        let word = ptx::pack(get(sums, comptime!(2 * i)), get(sums, comptime!(2 * i + 1)));
        set(operand, i, f32::reinterpret(word));
    }
}

/// Swaps values with the lane that differs in the bit `distance`, so that the lower lane has both
/// lanes' `low` and the upper lane both lanes' `high`.
#[cube]
fn trade<T: CubePrimitive>(
    values: &mut Array<T>,
    #[comptime] low: usize,
    #[comptime] high: usize,
    distance: u32,
    lane: u32,
) {
    let upper = lane & distance != 0;
    let received = ptx::shuffle::<T>(select(upper, values[low], values[high]), distance, "bfly");
    values[low] = select(upper, received, values[low]);
    values[high] = select(upper, values[high], received);
}

/// Writes this lane's row `half`, scaled, as bf16 at `row` if it is `present`. The lanes of a row
/// first trade values, so that each writes 16 bytes.
#[cube]
pub fn store_row(
    #[comptime] sums: Registers,
    #[comptime] half: usize,
    scale: f32,
    row: u64,
    present: bool,
) {
    let lane = ptx::fresh_lane();
    #[unroll]
    for span in 0..comptime!(sums.len / 16) {
        let mut words = Array::<u32>::new(4usize);
        #[unroll]
        for block in 0..4usize {
            let first = comptime!(16 * span + 4 * block + 2 * half);
            words[block] = ptx::pack(
                get(sums, first) * scale,
                get(sums, comptime!(first + 1)) * scale,
            );
        }
        trade::<u32>(&mut words, 0usize, 1usize, 1u32, lane);
        trade::<u32>(&mut words, 2usize, 3usize, 1u32, lane);
        trade::<u32>(&mut words, 0usize, 2usize, 2u32, lane);
        trade::<u32>(&mut words, 1usize, 3usize, 2u32, lane);
        let chunk: Words = quad::<u32>(&words, 0usize);
        if present {
            ptx::store_global(
                row + u64::cast_from(span as u32 * 64 + lane % 4 * 16),
                chunk,
            );
        }
    }
}

/// The two neighbouring rows, of the plane's 16, that this lane adds to for `half`.
#[cube]
pub fn row_pair(#[comptime] half: usize) -> u32 {
    row_of(half) & !1u32
}

/// Adds the rows `half`, scaled, to rows of f32 atomically. `places` are those of this lane's
/// [`row_pair`] in `matrix`, or `NONE`. Lanes first trade values, so that eight of them fill a
/// 128-byte line, which the cache sums faster than two halves.
#[cube]
pub fn add_rows(
    #[comptime] sums: Registers,
    #[comptime] half: usize,
    scale: f32,
    matrix: u64,
    places: &Array<u32>,
    #[comptime] plan: Plan,
) {
    let lane = ptx::fresh_lane();
    let start = matrix + u64::cast_from(lane / 4 % 2 * 64 + lane % 2 * 32 + lane % 4 / 2 * 16);
    #[unroll]
    for line in 0..comptime!(sums.len / 16) {
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for i in 0..8usize {
            values[i] = get(sums, comptime!(16 * line + 4 * (i / 2) + 2 * half + i % 2)) * scale;
        }
        #[unroll]
        for i in 0..4usize {
            let low = comptime!(i / 2 * 4 + i % 2);
            trade::<f32>(&mut values, low, comptime!(low + 2), 1u32, lane);
        }
        #[unroll]
        for i in 0..4usize {
            trade::<f32>(&mut values, i, comptime!(i + 4), 4u32, lane);
        }
        #[unroll]
        for row in 0..2usize {
            let offset = u64::cast_from(places[row]) * comptime!(4 * plan.head_dim as u64)
                + comptime!(128 * line as u64);
            let four = quad::<f32>(&values, comptime!(4 * row));
            if places[row] != NONE {
                ptx::add_global(start + offset, four, plan.hopper);
            }
        }
    }
}

#[cube]
fn quad<T: Numeric>(values: &Array<T>, #[comptime] first: usize) -> Vector<T, Const<4>> {
    let mut quad = Vector::<T, Const<4>>::empty();
    #[unroll]
    for i in 0..4usize {
        quad.insert(i, values[first + i]);
    }
    quad
}
