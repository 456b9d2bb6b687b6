//! The softmax and its gradient on a plane's sums. Exponents are in base 2: `rate` is the scale of
//! Q·K times log2(e).

use cubecl::prelude::*;

use super::ptx::{self, Registers, exp2, get, log2, set};
use super::sums::{Halves, across_row, half_of, row_of};
use super::tile::{Tile, lane};
use crate::gpu::dims::LOWEST;

/// The online softmax of a lane's two rows.
#[derive(CubeType, CubeTypeMut)]
pub struct Softmax {
    /// The highest exponent so far.
    max: Halves,
    /// This lane's part of the sum of 2^(exponent - max).
    sum: Halves,
}

#[cube]
impl Softmax {
    pub fn start() -> Softmax {
        Softmax {
            max: Halves::new(f32::new(LOWEST)),
            sum: Halves::new(0.0f32),
        }
    }

    /// Turns a step's scores into weights, and returns the factor by which earlier sums shrink.
    pub fn absorb(&mut self, #[comptime] scores: Registers, rate: f32) -> Halves {
        let mut top = Halves::new(f32::new(LOWEST));
        #[unroll]
        for i in 0..scores.len {
            let half = comptime!(half_of(i));
            top.insert(half, max(top.extract(half), get(scores, i)));
        }
        let top = across_row(top, true);
        let mut shrink = Halves::empty();
        #[unroll]
        for half in 0..2usize {
            let old = self.max.extract(half);
            let new = max(self.max.extract(half), top.extract(half) * rate);
            shrink.insert(half, exp2(old - new));
            self.max.insert(half, new);
        }
        self.sum *= shrink;
        #[unroll]
        for i in 0..scores.len {
            let half = comptime!(half_of(i));
            let weight = exp2(fma(get(scores, i), rate, -self.max.extract(half)));
            self.sum.insert(half, self.sum.extract(half) + weight);
            set(scores, i, weight);
        }
        shrink
    }

    /// Returns the factors that normalise the output, and the natural log-sum-exp.
    pub fn finish(&self) -> (Halves, Halves) {
        let sums = across_row(self.sum, false);
        let mut factors = Halves::empty();
        let mut log_sum_exp = Halves::empty();
        #[unroll]
        for half in 0..2usize {
            let sum = sums.extract(half);
            factors.insert(half, select(sum == 0.0, 0.0f32, ptx::reciprocal(sum)));
            log_sum_exp.insert(
                half,
                (self.max.extract(half) + log2(sum)) * f32::new(std::f32::consts::LN_2),
            );
        }
        (factors, log_sum_exp)
    }
}

/// The term that multiplies a key's weight by `count`, when added to its unscaled score.
#[cube]
pub fn bias_for(count: u32, rate: f32) -> f32 {
    log2(f32::cast_from(count)) * ptx::reciprocal(rate)
}

/// The same for a lane's two rows, from the plane's 16 one-byte counts in shared memory.
#[cube]
pub fn tail_bias(counts: u32, rate: f32) -> Halves {
    let mut bias = Halves::empty();
    #[unroll]
    for half in 0..2usize {
        bias.insert(
            half,
            bias_for(ptx::load_shared_byte(counts + row_of(half)), rate),
        );
    }
    bias
}

/// delta = dO·O for a lane's two rows of the 16 from `row` on. `scratch` is 8 registers.
#[cube]
pub fn deltas(
    d_output: &Tile,
    output: &Tile,
    row: u32,
    #[comptime] scratch: Registers,
    #[comptime] head_dim: u32,
) -> Halves {
    let mut sums = Halves::new(0.0f32);
    let lane = ptx::fresh_lane();
    #[unroll]
    for step in 0..comptime!(head_dim / 16) {
        d_output.load_operand(scratch, 0usize, row, step, lane);
        output.load_operand(scratch, 4usize, row, step, lane);
        #[unroll]
        for i in 0..4usize {
            let a = u32::reinterpret(get(scratch, i));
            let b = u32::reinterpret(get(scratch, comptime!(4 + i)));
            let low = f32::reinterpret(a << 16) * f32::reinterpret(b << 16);
            let high = f32::reinterpret(a & 0xFFFF_0000u32) * f32::reinterpret(b & 0xFFFF_0000u32);
            let half = comptime!(i % 2);
            sums.insert(half, sums.extract(half) + low + high);
        }
    }
    across_row(sums, false)
}

/// P = 2^(rate S - exponent), where rows are queries.
#[cube]
pub fn weights_by_row(#[comptime] scores: Registers, exponents: Halves, rate: f32) {
    #[unroll]
    for i in 0..scores.len {
        set(
            scores,
            i,
            exp2(fma(
                get(scores, i),
                rate,
                -exponents.extract(comptime!(half_of(i))),
            )),
        );
    }
}

/// dS = P (dP - delta), in place of dP, where rows are queries.
#[cube]
pub fn gradient_by_row(
    #[comptime] weights: Registers,
    #[comptime] d_weights: Registers,
    deltas: Halves,
) {
    #[unroll]
    for i in 0..weights.len {
        set(
            d_weights,
            i,
            get(weights, i) * (get(d_weights, i) - deltas.extract(comptime!(half_of(i)))),
        );
    }
}

/// Where the dQ pass saves a query's exponent for the dK pass. Each two queries share 16 bytes:
/// both exponents, then both deltas.
#[cube]
pub fn statistics_index(query: u32) -> usize {
    (query / 2 * 4 + query % 2) as usize
}

/// [`weights_by_row`] where columns are queries, whose statistics are in shared memory.
#[cube]
pub fn weights_by_column(#[comptime] scores: Registers, statistics: u32, rate: f32) {
    #[unroll]
    for block in 0..comptime!(scores.len / 4) {
        let exponents = ptx::load_shared_pair(statistics + lane() % 4 * 16 + block as u32 * 64);
        #[unroll]
        for i in 0..4usize {
            let register = comptime!(4 * block + i);
            set(
                scores,
                register,
                exp2(fma(
                    get(scores, register),
                    rate,
                    -exponents.extract(comptime!(i % 2)),
                )),
            );
        }
    }
}

/// [`gradient_by_row`] where columns are queries.
#[cube]
pub fn gradient_by_column(
    #[comptime] weights: Registers,
    #[comptime] d_weights: Registers,
    statistics: u32,
) {
    #[unroll]
    for block in 0..comptime!(weights.len / 4) {
        let deltas = ptx::load_shared_pair(statistics + lane() % 4 * 16 + block as u32 * 64 + 8);
        #[unroll]
        for i in 0..4usize {
            let register = comptime!(4 * block + i);
            set(
                d_weights,
                register,
                get(weights, register)
                    * (get(d_weights, register) - deltas.extract(comptime!(i % 2))),
            );
        }
    }
}
