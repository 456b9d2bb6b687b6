//! dQ as sums of integers. Many cubes add to a query in no fixed order, and integers, unlike floats,
//! give the same bits in any order.
//!
//! A query's weights sum to at most 1, so no value of its dS·K exceeds
//! `(|dO| max |V| + |delta|) max K`. Each query has the power of two that brings this bound under
//! 2^30. On normal inputs of 10,000 keys that leaves 15 bits or more, of which bf16 keeps 8.
//!
//! The sums lie as a plane holds them: 64 queries are eight *patches* of 16 rows and 64 columns,
//! and a patch is eight blocks of 8 columns, each with four values for each lane.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, size_bits, zeros};
use half::bf16;

use super::ptx::{Words, pack, shuffle};
use super::softmax::statistics_index;
use crate::gpu::dims::{Dims, LOWEST, dims};
use crate::gpu::inputs::{Inputs, Upstream};

pub const PATCH_BYTES: u32 = 16 * 64 * 4;

/// Queries in a step, and the words of their statistics: exponents and deltas, then scales.
const STEP: u32 = 64;
const STEP_WORDS: u32 = STEP * 10 / 4;
/// Units that share a row of 128 values, eight each.
const ROW_UNITS: u32 = 16;
/// Rows that a unit looks through for the largest.
const ROWS_SEARCHED: u32 = 8;
/// Added to a norm, whose squares may have underflowed.
const LEAST_NORM: f32 = 1.0e-18;

type Eight = Vector<bf16, Const<8>>;

/// The zeroed sums of a backward pass, and what its kernel must know of each query.
pub struct QuerySums {
    pub sums: CubeTensor,
    pub statistics: CubeTensor,
    /// For each query, what turns its sums into dQ. It is not finite if an input is not.
    factors: CubeTensor,
}

impl QuerySums {
    pub fn new(inputs: &Inputs, upstream: &Upstream) -> Self {
        let Inputs { k, v, problem, .. } = inputs;
        let client = &k.client;
        let rows = problem.heads * problem.queries.next_multiple_of(problem.pattern.group());
        let largest = zeros(k, [problem.heads, 4], DType::U32);
        let searched = (CUBE / ROW_UNITS * ROWS_SEARCHED) as usize;
        launch!(
            find_largest,
            client,
            cubes_for(client, problem.heads * problem.keys.div_ceil(searched), 1),
            CUBE,
            buffer(k),
            buffer(v),
            buffer(&largest),
            dims(problem)
        );
        let words = rows / STEP as usize * STEP_WORDS as usize;
        let own = Self {
            sums: empty(k, [rows, problem.head_dim], DType::I32),
            statistics: empty(k, [words], DType::F32),
            factors: empty(k, [rows], DType::F32),
        };
        launch!(
            prepare_queries,
            client,
            cubes_for(client, rows * ROW_UNITS as usize, CUBE),
            CUBE,
            buffer(&upstream.d_output),
            buffer(&upstream.output),
            buffer(&upstream.log_sum_exp),
            buffer(&largest),
            buffer(&own.sums),
            buffer(&own.statistics),
            buffer(&own.factors),
            dims(problem)
        );
        own
    }

    pub fn finish(self, inputs: &Inputs, dq: &CubeTensor) {
        let units = self.factors.shape().num_elements() / 2 * ROW_UNITS as usize;
        launch!(
            round_sums,
            &dq.client,
            cubes_for(&dq.client, units, CUBE),
            CUBE,
            buffer(&self.sums),
            buffer(&self.factors),
            buffer(dq),
            dims(&inputs.problem)
        );
    }
}

/// The product of two rows, in each of the units that share them.
#[cube]
fn dot(a: Eight, b: Eight) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        sum += f32::cast_from(a.extract(i)) * f32::cast_from(b.extract(i));
    }
    #[unroll]
    for bit in 0..4u32 {
        sum += shuffle::<f32>(sum, comptime!(1u32 << bit).runtime(), "bfly");
    }
    sum
}

/// For each head, the largest value of K and the largest squared norm of a row of V.
#[cube(launch_unchecked)]
fn find_largest(k: &[Eight], v: &[Eight], largest: &mut [Atomic<u32>], dims: &Dims) {
    let at_once = CUBE / ROW_UNITS;
    let cubes = dims.keys.div_ceil(at_once * ROWS_SEARCHED);
    let head = CUBE_POS as u32 / cubes;
    if head < dims.heads {
        let first = CUBE_POS as u32 % cubes * at_once * ROWS_SEARCHED + UNIT_POS / ROW_UNITS;
        let mut key = 0u32;
        let mut value = 0u32;
        #[unroll]
        for round in 0..ROWS_SEARCHED {
            let row = head * dims.keys + min(first + round * at_once, dims.keys - 1);
            let at = (row * ROW_UNITS + UNIT_POS % ROW_UNITS) as usize;
            let keys = k[at];
            let values = v[at];
            #[unroll]
            for i in 0..8usize {
                key = max(key, size_bits(f32::cast_from(keys.extract(i))));
            }
            value = max(value, size_bits(dot(values, values)));
        }
        key = plane_max(key);
        value = plane_max(value);
        if UNIT_POS % 32 == 0 {
            largest[4 * head as usize].fetch_max(key);
            largest[4 * head as usize + 1].fetch_max(value);
        }
    }
}

/// A plane takes two queries. One that does not exist or has no key gets a huge exponent, which
/// makes all its weights 0.
#[cube(launch_unchecked)]
fn prepare_queries(
    d_output: &[Eight],
    output: &[Eight],
    log_sum_exp: &[f32],
    largest: &[f32],
    sums: &mut [Words],
    statistics: &mut [f32],
    factors: &mut [f32],
    dims: &Dims,
) {
    let padded = dims.groups * dims.group;
    let place = ABSOLUTE_POS as u32 / ROW_UNITS;
    let head = place / padded;
    if head < dims.heads {
        let present = place % padded < dims.queries;
        let row = head * dims.queries + min(place % padded, dims.queries - 1);
        let at = (row * ROW_UNITS + UNIT_POS % ROW_UNITS) as usize;
        let gradient = d_output[at];
        let delta = dot(gradient, output[at]);
        let norm = dot(gradient, gradient).sqrt() + LEAST_NORM;
        let values = largest[4 * head as usize + 1].sqrt() + LEAST_NORM;
        let bound = (norm * values + delta.abs()) * largest[4 * head as usize];
        // 2^29 over the power of two in the bound, as a biased exponent: 283 is 29 + 2 * 127.
        let power = min(283u32 - (size_bits(bound) >> 23), 253u32);
        let scale = f32::reinterpret(power << 23);
        let pair = pack(scale, shuffle::<f32>(scale, ROW_UNITS, "bfly"));

        let own = (place * 2 * ROW_UNITS + UNIT_POS % ROW_UNITS) as usize;
        sums[own] = Words::new(0u32);
        sums[own + ROW_UNITS as usize] = Words::new(0u32);
        if UNIT_POS % ROW_UNITS == 0 {
            let start = (place / STEP * STEP_WORDS) as usize;
            let query = place % STEP;
            let log = log_sum_exp[row as usize];
            let exponent = log * f32::new(std::f32::consts::LOG2_E);
            statistics[start + statistics_index(query)] =
                select(!present || log < LOWEST, -LOWEST, exponent);
            statistics[start + statistics_index(query) + 2] = select(present, delta, 0.0f32);
            factors[place as usize] =
                dims.scale * f32::reinterpret((254u32 - power) << 23) + bound * 0.0;
            if query % 2 == 0 {
                // The scales that one lane reads lie together.
                let word = 2 * STEP + query / 2 % 4 * 8 + query / 8;
                statistics[start + word as usize] = f32::reinterpret(pair);
            }
        }
    }
}

/// A unit takes eight columns of the two rows that four lanes held.
#[cube(launch_unchecked)]
fn round_sums(sums: &[Vector<i32, Const<4>>], factors: &[f32], dq: &mut [Words], dims: &Dims) {
    let padded = dims.groups * dims.group;
    let chunk = ABSOLUTE_POS as u32 % ROW_UNITS;
    let line = ABSOLUTE_POS as u32 / ROW_UNITS % 8;
    let band = ABSOLUTE_POS as u32 / ROW_UNITS / 8;
    let head = band * 16 / padded;
    if head < dims.heads {
        let patch = band / 4 * 8 + chunk / 8 * 4 + band % 4;
        let first = (patch * (PATCH_BYTES / 16) + chunk % 8 * 32 + line * 4) as usize;
        #[unroll]
        for half in 0..2usize {
            let place = band * 16 + half as u32 * 8 + line;
            let factor = factors[place as usize];
            let mut words = Words::empty();
            #[unroll]
            for lane in 0..4usize {
                let held = sums[first + lane];
                let low = f32::cast_from(held.extract(comptime!(2 * half)));
                let high = f32::cast_from(held.extract(comptime!(2 * half + 1)));
                words.insert(lane, pack(low * factor, high * factor));
            }
            if place % padded < dims.queries {
                let row = head * dims.queries + place % padded;
                dq[(row * ROW_UNITS + chunk) as usize] = words;
            }
        }
    }
}
