//! What a job reads and writes in global memory besides its tiles. `row` is always the first of the
//! plane's 16 among the held rows.

use cubecl::prelude::*;

use super::job::{Job, Work};
use super::plan::Plan;
use super::ptx::{Registers, global_address};
use super::softmax::{Softmax, statistics_index};
use super::sums::{Halves, add_rows, row_of, row_pair, store_row};
use super::tile::lane;
use crate::gpu::dims::{LOWEST, NONE};

/// Writes the job's rows of O or dQ.
#[cube]
pub fn store_queries(
    #[comptime] sums: Registers,
    scales: Halves,
    target: &[u32],
    row: u32,
    job: &Job,
    work: &Work,
    #[comptime] plan: Plan,
) {
    #[unroll]
    for half in 0..2usize {
        let place = job.held_row(row + row_of(half), work, plan);
        let address =
            global_address(target) + u64::cast_from(place) * comptime!(2 * plan.head_dim as u64);
        store_row(sums, half, scales.extract(half), address, place != NONE);
    }
}

#[cube]
pub fn store_output(
    #[comptime] sums: Registers,
    softmax: &Softmax,
    output: &[u32],
    log_sum_exp: &mut [f32],
    row: u32,
    job: &Job,
    work: &Work,
    #[comptime] plan: Plan,
) {
    let (factors, logs) = softmax.finish();
    store_queries(sums, factors, output, row, job, work, plan);
    #[unroll]
    for half in 0..2usize {
        let place = job.held_row(row + row_of(half), work, plan);
        if place != NONE && lane() % 4 == 0 {
            log_sum_exp[place as usize] = logs.extract(half);
        }
    }
}

/// The log-sum-exp of a lane's two queries, in base 2. A query that does not exist or has no key
/// gets a huge one, which makes all its weights 0.
#[cube]
pub fn load_exponents(
    log_sum_exp: &[f32],
    row: u32,
    job: &Job,
    work: &Work,
    #[comptime] plan: Plan,
) -> Halves {
    let mut exponents = Halves::empty();
    #[unroll]
    for half in 0..2usize {
        let place = job.held_row(row + row_of(half), work, plan);
        let log = log_sum_exp[select(place == NONE, 0u32, place) as usize];
        let absent = place == NONE || log < LOWEST;
        exponents.insert(
            half,
            select(absent, -LOWEST, log * f32::new(std::f32::consts::LOG2_E)),
        );
    }
    exponents
}

#[cube]
pub fn store_statistics(
    statistics: &mut [f32],
    exponents: Halves,
    deltas: Halves,
    row: u32,
    job: &Job,
    work: &Work,
) {
    if lane() % 4 == 0 {
        #[unroll]
        for half in 0..2usize {
            let index = statistics_index(job.padded_query(job.first + row + row_of(half), work));
            statistics[index] = exponents.extract(half);
            statistics[index + 2] = deltas.extract(half);
        }
    }
}

/// dK and dV, of the keys and of the tail's means: bf16 for tiles, zeroed f32 for gathered keys.
#[derive(CubeType, CubeLaunch)]
pub struct KeyTargets {
    dk: Box<[u32]>,
    dv: Box<[u32]>,
    tail_dk: Box<[u32]>,
    tail_dv: Box<[u32]>,
}

#[cube]
impl KeyTargets {
    /// The address of dK, or else of dV; of the means' if `tail`.
    pub fn address(&self, of_keys: bool, tail: bool) -> u64 {
        let keys = select(
            tail,
            global_address(&self.tail_dk),
            global_address(&self.dk),
        );
        let values = select(
            tail,
            global_address(&self.tail_dv),
            global_address(&self.dv),
        );
        select(of_keys, keys, values)
    }

    /// Writes the job's rows from `column` on. Gathered keys belong to many jobs, so those add.
    pub fn store(
        &mut self,
        #[comptime] dk: Registers,
        #[comptime] dv: Registers,
        row: u32,
        column: u32,
        job: &Job,
        work: &Work,
        #[comptime] plan: Plan,
    ) {
        let keys = self.address(true, job.tail != 0);
        let values = self.address(false, job.tail != 0);
        #[unroll]
        for half in 0..2usize {
            if plan.gathered {
                let mut places = Array::<u32>::new(2usize);
                places[0] = job.held_row(row + row_pair(half), work, plan);
                places[1] = job.held_row(row + row_pair(half) + 1, work, plan);
                let offset = u64::cast_from(4 * column);
                add_rows(dv, half, 1.0f32, values + offset, &places, plan);
                add_rows(dk, half, work.dims.scale, keys + offset, &places, plan);
            } else {
                let place = job.held_row(row + row_of(half), work, plan);
                let offset = u64::cast_from(place * plan.head_dim + column) * 2;
                store_row(dv, half, 1.0f32, values + offset, place != NONE);
                store_row(dk, half, work.dims.scale, keys + offset, place != NONE);
            }
        }
    }
}

/// The bf16 inputs of a pass. The forward pass, which has no dO or O to read, gets Q in their place.
#[derive(CubeType, CubeLaunch)]
pub struct Sources {
    pub q: Box<[u32]>,
    pub d_output: Box<[u32]>,
    pub output: Box<[u32]>,
    k: Box<[u32]>,
    v: Box<[u32]>,
    tail_k: Box<[u32]>,
    tail_v: Box<[u32]>,
}

#[cube]
impl Sources {
    /// The address of K when `which` is 0, or else of V; of their means if `tail`.
    pub fn keys(&self, #[comptime] which: u32, tail: bool) -> u64 {
        if comptime!(which == 0) {
            select(tail, global_address(&self.tail_k), global_address(&self.k))
        } else {
            select(tail, global_address(&self.tail_v), global_address(&self.v))
        }
    }
}
