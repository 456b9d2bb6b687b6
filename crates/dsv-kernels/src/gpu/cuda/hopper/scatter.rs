//! The backward pass for single keys, in one kernel and five products. A cube holds a group's
//! queries and sums their dQ in registers, and adds each step's dK and dV to the keys it gathered.
//!
//! Those atomic sums take longer than all the products, which therefore run under them. A consumer
//! has P and dS for half of the queries. Both pass through shared memory, so that the first consumer
//! computes dV from all of them, and the second dK.

use cubecl::prelude::*;

use super::maps::Maps;
use super::pipeline::Pipeline;
use super::producer::produce;
use super::product::{add_product, tile_product_transposed, transposed_tile_product};
use super::ptx::{await_products, barrier_arrive, fence_shared, store_matrices};
use super::queue::Queue;
use crate::gpu::cuda::job::{Job, Work};
use crate::gpu::cuda::plan::Plan;
use crate::gpu::cuda::ptx::{Registers, Words, declare, get, load_shared_word};
use crate::gpu::cuda::results::{KeyTargets, Sources, load_exponents, store_queries};
use crate::gpu::cuda::softmax::{deltas, gradient_by_row, weights_by_row};
use crate::gpu::cuda::sums::{Halves, add_rows, add_to_columns, clear, round_into, row_pair};
use crate::gpu::cuda::tile::{Tile, lane};
use crate::gpu::dims::NONE;

/// Rounds `sums` into `operand`, and writes them as the 16 rows of `tile` from `row` on.
#[cube]
fn share(#[comptime] operand: Registers, #[comptime] sums: Registers, tile: &Tile, row: u32) {
    round_into(operand, sums);
    #[unroll]
    for step in 0..comptime!(operand.len / 4) {
        let mut words = Words::empty();
        #[unroll]
        for i in 0..4usize {
            words.insert(i, u32::reinterpret(get(operand, comptime!(4 * step + i))));
        }
        let chunk = 2 * step as u32 + lane() / 16;
        store_matrices(tile.chunk(row + lane() % 16, chunk), words);
    }
}

/// Adds this consumer's finished dV or dK of `step` to its keys, and frees that turn's buffers.
#[cube]
fn scatter(
    #[comptime] sums: Registers,
    targets: &KeyTargets,
    pipeline: &Pipeline,
    turn: u32,
    step: u32,
    job: &Job,
    work: &Work,
    #[comptime] plan: Plan,
) {
    let of_keys = pipeline.warpgroup_row() != 0;
    let matrix = targets.address(of_keys, step >= job.tail_step(work, plan));
    let scale = select(of_keys, work.dims.scale, 1.0f32);
    let listed = pipeline.memory.key_places(turn) + pipeline.plane_row() % plan.columns * 4;
    pipeline.scores.release(turn);
    #[unroll]
    for half in 0..2usize {
        let mut places = Array::<u32>::new(2usize);
        places[0] = load_shared_word(listed + 4 * row_pair(half));
        places[1] = load_shared_word(listed + 4 * row_pair(half) + 4);
        if comptime!(half == 1) {
            pipeline.first.release(turn);
        }
        add_rows(sums, half, scale, matrix, &places, plan);
    }
}

/// dQ = scale dS·K into `target`, and dV = Pᵀ·dO and dK = scale dSᵀ·Q into the zeroed `targets`.
#[cube(launch_unchecked)]
pub fn hopper_scatter(
    maps: &Maps,
    queue: &mut Queue,
    sources: &Sources,
    work: &Work,
    log_sum_exp: &[f32],
    target: &mut [u32],
    targets: &mut KeyTargets,
    #[comptime] plan: Plan,
) {
    let dq = comptime!(Plan::sums("dq", plan.head_dim));
    let dkv = comptime!(Plan::sums("dkv", plan.head_dim));
    let s = comptime!(Plan::sums("s", plan.columns));
    let dp = comptime!(Plan::sums("dp", plan.columns));
    // P and then dS pass through these.
    let p = comptime!(Plan::operand("p", plan.columns));
    declare(dq);
    declare(dkv);
    declare(s);
    declare(dp);
    declare(p);
    let pipeline = Pipeline::new(plan);
    if pipeline.is_producer() {
        produce(&pipeline, maps, sources, 0u64, queue, work, plan);
    } else {
        pipeline.share_registers(false);
        let memory = &pipeline.memory;
        let k = &pipeline.first;
        let v = &pipeline.second;
        let own = pipeline.warpgroup_row();
        let row = pipeline.plane_row();
        let mut jobs = 0u32;
        let mut turn = 0u32;
        loop {
            let job = pipeline.next_job(jobs);
            if job.head == NONE {
                break;
            }
            let q = memory.held(jobs, 0u32);
            let d_output = memory.held(jobs, 1u32);
            let left = memory.scores(own / 64);
            let right = Tile::at(select(own == 0, d_output.address, q.address), plan.rows);
            let exponents = load_exponents(log_sum_exp, row, &job, work, plan);
            let delta = deltas(&d_output, &memory.held(jobs, 2u32), row, p, plan.head_dim);
            clear(dq);
            for step in 0..job.steps {
                k.wait(turn);
                tile_product_transposed(s, &q, own, &memory.streamed(turn, 0u32), plan.head_dim);
                v.wait(turn);
                let values = memory.streamed(turn, 1u32);
                tile_product_transposed(dp, &d_output, own, &values, plan.head_dim);
                if step > 0 {
                    scatter(
                        dkv,
                        &*targets,
                        &pipeline,
                        turn - 1,
                        step - 1,
                        &job,
                        work,
                        plan,
                    );
                }
                pipeline.scores.acquire(turn);
                await_products(0u32);
                v.release(turn);
                if step >= job.plain {
                    add_to_columns(s, memory.side(turn));
                }
                weights_by_row(s, exponents, work.rate);
                gradient_by_row(s, dp, delta);
                share(p, s, &memory.scores(0u32), row);
                share(p, dp, &memory.scores(1u32), row);
                fence_shared();
                sync_plane();
                if lane() == 0 {
                    barrier_arrive(pipeline.scores.full(turn));
                }
                add_product(dq, p, &memory.streamed(turn, 0u32));
                pipeline.scores.wait(turn);
                transposed_tile_product(dkv, &left, &right);
                // Left running into the next step, they would make the assembler serialise all products.
                await_products(0u32);
                turn += 1;
            }
            pipeline.held.release(jobs);
            if job.steps > 0 {
                scatter(
                    dkv,
                    &*targets,
                    &pipeline,
                    turn - 1,
                    job.steps - 1,
                    &job,
                    work,
                    plan,
                );
            }
            let scales = Halves::new(work.dims.scale);
            store_queries(dq, scales, &*target, row, &job, work, plan);
            jobs += 1;
        }
    }
}
