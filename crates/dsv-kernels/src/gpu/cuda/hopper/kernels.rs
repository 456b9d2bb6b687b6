//! The consumers of the three Hopper kernels. Products run in the order they were started, and
//! `await_products(n)` lets the last `n` run on under the arithmetic that follows. The assembler
//! would move that wait ahead of the arithmetic before it, unless a ring's `wait` stands between.

use cubecl::prelude::*;

use super::maps::Maps;
use super::pipeline::Pipeline;
use super::producer::produce;
use super::product::{add_product, product_transposed, tile_product_transposed};
use super::ptx::await_products;
use super::queue::Queue;
use crate::gpu::cuda::job::{Job, Work};
use crate::gpu::cuda::plan::Plan;
use crate::gpu::cuda::ptx::{Registers, declare, global_address};
use crate::gpu::cuda::results::{
    KeyTargets, Sources, load_exponents, store_output, store_queries, store_statistics,
};
use crate::gpu::cuda::softmax::{
    Softmax, deltas, gradient_by_column, gradient_by_row, tail_bias, weights_by_column,
    weights_by_row,
};
use crate::gpu::cuda::sums::{Halves, add_to_columns, add_to_rows, clear, round_into, scale_rows};
use crate::gpu::dims::NONE;

/// Turns the finished scores of `step` into weights, and frees its K.
#[cube]
fn weigh(
    #[comptime] s: Registers,
    softmax: &mut Softmax,
    pipeline: &Pipeline,
    turn: u32,
    step: u32,
    job: &Job,
    work: &Work,
) -> Halves {
    if step >= job.plain {
        add_to_columns(s, pipeline.memory.side(turn));
    }
    pipeline.first.release(turn);
    softmax.absorb(s, work.rate)
}

/// O = softmax(Q·Kᵀ)·V. A step's softmax runs while the step before is multiplied by V.
#[cube(launch_unchecked)]
pub fn hopper_forward(
    maps: &Maps,
    queue: &mut Queue,
    sources: &Sources,
    work: &Work,
    output: &mut [u32],
    log_sum_exp: &mut [f32],
    #[comptime] plan: Plan,
) {
    let (q, o) = comptime!((
        Plan::operand("q", plan.head_dim),
        Plan::sums("o", plan.head_dim)
    ));
    let (s, p) = comptime!((
        Plan::sums("s", plan.columns),
        Plan::operand("p", plan.columns)
    ));
    declare(q);
    declare(o);
    declare(s);
    declare(p);
    let pipeline = Pipeline::new(plan);
    if pipeline.is_producer() {
        produce(&pipeline, maps, sources, 0u64, queue, work, plan);
    } else {
        pipeline.share_registers(false);
        pipeline.start_turns();
        let memory = &pipeline.memory;
        let k = &pipeline.first;
        let v = &pipeline.second;
        let row = pipeline.plane_row();
        let mut jobs = 0u32;
        let mut turn = 0u32;
        loop {
            let job = pipeline.next_job(jobs);
            if job.head == NONE {
                break;
            }
            memory.held(jobs, 0u32).load_rows(q, row);
            pipeline.held.release(jobs);
            let mut softmax = Softmax::start();
            clear(o);
            if job.steps > 0 {
                k.wait(turn);
                product_transposed(s, q, &memory.streamed(turn, 0u32));
                await_products(0u32);
                weigh(s, &mut softmax, &pipeline, turn, 0u32, &job, work);
                v.wait(turn);
                round_into(p, s);
                for step in 1..job.steps {
                    k.wait(turn + 1);
                    pipeline.take_turn();
                    product_transposed(s, q, &memory.streamed(turn + 1, 0u32));
                    add_product(o, p, &memory.streamed(turn, 1u32));
                    pipeline.pass_turn();
                    await_products(1u32);
                    let shrink = weigh(s, &mut softmax, &pipeline, turn + 1, step, &job, work);
                    v.wait(turn + 1);
                    await_products(0u32);
                    v.release(turn);
                    round_into(p, s);
                    scale_rows(o, shrink);
                    turn += 1;
                }
                add_product(o, p, &memory.streamed(turn, 1u32));
                await_products(0u32);
                v.release(turn);
                turn += 1;
            }
            store_output(o, &softmax, &*output, log_sum_exp, row, &job, work, plan);
            jobs += 1;
        }
    }
}

/// Starts Q·Kᵀ when `which` is 0, or else dO·Vᵀ.
#[cube]
fn start_scores(
    #[comptime] sums: Registers,
    #[comptime] held: Registers,
    #[comptime] which: u32,
    pipeline: &Pipeline,
    job: u32,
    turn: u32,
    #[comptime] plan: Plan,
) {
    let streamed = pipeline.memory.streamed(turn, which);
    if comptime!(plan.holds_in_registers()) {
        product_transposed(sums, held, &streamed);
    } else {
        tile_product_transposed(
            sums,
            &pipeline.memory.held(job, which),
            pipeline.warpgroup_row(),
            &streamed,
            plan.head_dim,
        );
    }
}

/// dQ = scale dS·K, where dS = P (dO·Vᵀ - delta). Saves each query's statistics for dK and dV.
#[cube(launch_unchecked)]
pub fn hopper_query_gradient(
    maps: &Maps,
    queue: &mut Queue,
    sources: &Sources,
    work: &Work,
    log_sum_exp: &[f32],
    statistics: &mut [f32],
    target: &mut [u32],
    #[comptime] plan: Plan,
) {
    let (q, d_output) = comptime!((
        Plan::operand("q", plan.head_dim),
        Plan::operand("d_o", plan.head_dim)
    ));
    let (dq, s) = comptime!((
        Plan::sums("dq", plan.head_dim),
        Plan::sums("s", plan.columns)
    ));
    let (dp, ds) = comptime!((
        Plan::sums("dp", plan.columns),
        Plan::operand("ds", plan.columns)
    ));
    declare(q);
    declare(d_output);
    declare(dq);
    declare(s);
    declare(dp);
    declare(ds);
    let pipeline = Pipeline::new(plan);
    if pipeline.is_producer() {
        produce(&pipeline, maps, sources, 0u64, queue, work, plan);
    } else {
        pipeline.share_registers(false);
        let memory = &pipeline.memory;
        let k = &pipeline.first;
        let v = &pipeline.second;
        let row = pipeline.plane_row();
        let mut jobs = 0u32;
        let mut turn = 0u32;
        loop {
            let job = pipeline.next_job(jobs);
            if job.head == NONE {
                break;
            }
            let exponents = load_exponents(log_sum_exp, row, &job, work, plan);
            let delta = deltas(
                &memory.held(jobs, 1u32),
                &memory.held(jobs, 2u32),
                row,
                ds,
                plan.head_dim,
            );
            if comptime!(plan.holds_in_registers()) {
                memory.held(jobs, 0u32).load_rows(q, row);
                memory.held(jobs, 1u32).load_rows(d_output, row);
                pipeline.held.release(jobs);
            }
            clear(dq);
            for step in 0..job.steps {
                k.wait(turn);
                start_scores(s, q, 0u32, &pipeline, jobs, turn, plan);
                v.wait(turn);
                start_scores(dp, d_output, 1u32, &pipeline, jobs, turn, plan);
                await_products(1u32);
                if step > 0 {
                    k.release(turn - 1);
                }
                if step >= job.plain {
                    add_to_columns(s, memory.side(turn));
                }
                weights_by_row(s, exponents, work.rate);
                v.wait(turn);
                await_products(0u32);
                v.release(turn);
                gradient_by_row(s, dp, delta);
                round_into(ds, dp);
                add_product(dq, ds, &memory.streamed(turn, 0u32));

                turn += 1;
            }
            if comptime!(!plan.holds_in_registers()) {
                pipeline.held.release(jobs);
            }
            store_statistics(statistics, exponents, delta, row, &job, work);
            await_products(0u32);
            if job.steps > 0 {
                k.release(turn - 1);
            }
            store_queries(
                dq,
                Halves::new(work.dims.scale),
                &*target,
                row,
                &job,
                work,
                plan,
            );
            jobs += 1;
        }
    }
}

/// dV = Pᵀ·dO and dK = scale dSᵀ·Q. Scores are transposed here: rows are keys.
#[cube(launch_unchecked)]
pub fn hopper_key_gradient(
    maps: &Maps,
    queue: &mut Queue,
    sources: &Sources,
    work: &Work,
    statistics: &[u32],
    targets: &mut KeyTargets,
    #[comptime] plan: Plan,
) {
    let (dk, dv) = comptime!((
        Plan::sums("dk", plan.head_dim),
        Plan::sums("dv", plan.head_dim)
    ));
    let (s, dp) = comptime!((
        Plan::sums("s", plan.columns),
        Plan::sums("dp", plan.columns)
    ));
    // P and then dS pass through the same registers: there is no room for both.
    let p = comptime!(Plan::operand("p", plan.columns));
    declare(dk);
    declare(dv);
    declare(s);
    declare(dp);
    declare(p);
    let pipeline = Pipeline::new(plan);
    if pipeline.is_producer() {
        produce(
            &pipeline,
            maps,
            sources,
            global_address(statistics),
            queue,
            work,
            plan,
        );
    } else {
        pipeline.share_registers(false);
        if plan.gathered {
            pipeline.start_turns();
        }
        let memory = &pipeline.memory;
        let q = &pipeline.first;
        let d_output = &pipeline.second;
        let row = pipeline.plane_row();
        let mut jobs = 0u32;
        let mut turn = 0u32;
        loop {
            let job = pipeline.next_job(jobs);
            if job.head == NONE {
                break;
            }
            let k = memory.held(jobs, 0u32);
            let v = memory.held(jobs, 1u32);
            clear(dk);
            clear(dv);
            for step in 0..job.steps {
                q.wait(turn);
                tile_product_transposed(
                    s,
                    &k,
                    pipeline.warpgroup_row(),
                    &memory.streamed(turn, 0u32),
                    plan.head_dim,
                );
                d_output.wait(turn);
                tile_product_transposed(
                    dp,
                    &v,
                    pipeline.warpgroup_row(),
                    &memory.streamed(turn, 1u32),
                    plan.head_dim,
                );

                await_products(1u32);
                if step > 0 {
                    q.release(turn - 1);
                }
                if job.tail != 0 {
                    add_to_rows(s, tail_bias(memory.tail_counts(turn) + row, work.rate));
                }
                weights_by_column(s, memory.side(turn), work.rate);
                round_into(p, s);
                add_product(dv, p, &memory.streamed(turn, 1u32));
                await_products(1u32);
                gradient_by_column(s, dp, memory.side(turn));
                d_output.wait(turn);
                await_products(0u32);
                round_into(p, dp);
                add_product(dk, p, &memory.streamed(turn, 0u32));
                d_output.release(turn);
                turn += 1;
            }
            pipeline.held.release(jobs);
            await_products(0u32);
            if job.steps > 0 {
                q.release(turn - 1);
            }
            // Atomic sums take longer than the products. Taking turns at them lets one consumer
            // multiply meanwhile.
            if plan.gathered {
                pipeline.take_turn();
            }
            targets.store(dk, dv, row, 0u32, &job, work, plan);
            if plan.gathered {
                pipeline.pass_turn();
            }
            jobs += 1;
        }
    }
}
