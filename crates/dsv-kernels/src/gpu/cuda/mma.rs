//! The three kernels on `mma`. A cube runs one job, and copies the next step in while it works on
//! the current one.

use cubecl::prelude::*;

use super::job::{Job, Work};
use super::plan::{Pass, Plan};
use super::ptx::{self, Registers, declare, global_address};
use super::results::{
    KeyTargets, Sources, load_exponents, store_output, store_queries, store_statistics,
};
use super::softmax::{
    Softmax, deltas, gradient_by_column, gradient_by_row, tail_bias, weights_by_column,
    weights_by_row,
};
use super::sums::{Halves, add_to_columns, add_to_rows, clear, round_into, scale_rows};
use super::tile::{Memory, Tile, lane, plane};

/// Operands on their way from shared memory: a left one, then a right one.
const SCRATCH: Registers = Registers {
    name: "scratch",
    len: 8,
};

/// `sums = a · bᵀ`, for this plane's 16 rows of `a`.
#[cube]
fn product_transposed(#[comptime] sums: Registers, a: &Tile, b: &Tile, #[comptime] head_dim: u32) {
    clear(sums);
    #[unroll]
    for step in 0..comptime!(head_dim / 16) {
        a.load_operand(SCRATCH, 0usize, 16 * plane(), step, lane());
        #[unroll]
        for span in 0..comptime!(sums.len / 8) {
            let address = b.chunk(
                span as u32 * 16 + lane() / 16 * 8 + lane() % 8,
                2 * step + lane() / 8 % 2,
            );
            ptx::load_matrices(SCRATCH, 4usize, address, false);
            multiply_span(sums, span, comptime!(SCRATCH.list(0, 4)));
        }
    }
}

/// `sums += a · b`, for the columns of `b` from `column` on.
#[cube]
fn add_product(#[comptime] sums: Registers, #[comptime] a: Registers, b: &Tile, column: u32) {
    #[unroll]
    for step in 0..comptime!(a.len / 4) {
        #[unroll]
        for span in 0..comptime!(sums.len / 8) {
            let address = b.chunk(
                step as u32 * 16 + lane() % 16,
                column / 8 + span as u32 * 2 + lane() / 16,
            );
            ptx::load_matrices(SCRATCH, 4usize, address, true);
            multiply_span(sums, span, comptime!(a.list(4 * step, 4)));
        }
    }
}

/// Adds `a` times the right operand in [`SCRATCH`] to 16 columns of `sums`.
#[cube]
fn multiply_span(#[comptime] sums: Registers, #[comptime] span: usize, #[comptime] a: String) {
    #[unroll]
    for block in 0..2usize {
        ptx::mma(
            comptime!(sums.list(8 * span + 4 * block, 4)),
            comptime!(a.clone()),
            comptime!(SCRATCH.list(4 + 2 * block, 2)),
        );
    }
}

/// Starts to copy the job's held rows of `matrix` into `tile`.
#[cube]
fn hold(tile: &Tile, matrix: u64, job: &Job, work: &Work, #[comptime] plan: Plan) {
    let planes = comptime!(plan.rows / 16);
    tile.gather(
        matrix,
        job.held_row(tile.own_row(planes), work, plan),
        planes,
        plan.head_dim,
    );
}

/// Starts to copy the tiles and the side of `step`, if the job has that step.
#[cube]
fn fetch(
    step: u32,
    memory: &Memory,
    sources: &Sources,
    statistics: u64,
    job: &Job,
    work: &Work,
    #[comptime] plan: Plan,
) {
    if step < job.steps {
        let planes = comptime!(plan.rows / 16);
        let first = memory.streamed(step, 0u32);
        let second = memory.streamed(step, 1u32);
        let row = job.streamed_row(step, first.own_row(planes), work, plan);
        if comptime!(plan.pass == Pass::KeyGradient) {
            first.gather(global_address(&sources.q), row, planes, plan.head_dim);
            second.gather(
                global_address(&sources.d_output),
                row,
                planes,
                plan.head_dim,
            );
            if job.tail != 0 && UNIT_POS < plan.rows {
                ptx::store_shared_byte(
                    memory.tail_counts(step) + UNIT_POS,
                    job.tail_count(step, UNIT_POS, work, plan),
                );
            }
            if UNIT_POS < plan.columns / 2 {
                let query =
                    job.padded_query(job.streamed_query(step, work, plan) + 2 * UNIT_POS, work);
                ptx::copy_async(
                    memory.side(step) + 16 * UNIT_POS,
                    statistics + u64::cast_from(query) * 8,
                    true,
                );
            }
        } else {
            let tail = step >= job.tail_step(work, plan);
            first.gather(sources.keys(0u32, tail), row, planes, plan.head_dim);
            second.gather(sources.keys(1u32, tail), row, planes, plan.head_dim);
            if step >= job.plain && UNIT_POS < plan.columns {
                ptx::store_shared::<f32>(
                    memory.side(step) + 4 * UNIT_POS,
                    job.key_bias(step, UNIT_POS, work, plan),
                );
            }
        }
    }
}

/// Waits until all that was fetched has landed, and every plane has left the step before.
#[cube]
fn land() {
    ptx::await_copies();
    sync_cube();
}

/// O = softmax(Q·Kᵀ)·V
#[cube(launch_unchecked)]
pub fn mma_forward(
    sources: &Sources,
    work: &Work,
    output: &mut [u32],
    log_sum_exp: &mut [f32],
    #[comptime] plan: Plan,
) {
    let (o, s, p) = comptime!((
        Plan::sums("o", plan.head_dim),
        Plan::sums("s", plan.columns),
        Plan::operand("p", plan.columns)
    ));
    declare(o);
    declare(s);
    declare(p);
    declare(SCRATCH);
    let memory = Memory::reserve(plan);
    let job = Job::of_queries(CUBE_POS_X, work, plan);
    let q = memory.held(0u32, 0u32);
    hold(&q, global_address(&sources.q), &job, work, plan);
    fetch(0u32, &memory, sources, 0u64, &job, work, plan);
    let mut softmax = Softmax::start();
    clear(o);
    for step in 0..job.steps {
        land();
        fetch(step + 1, &memory, sources, 0u64, &job, work, plan);
        product_transposed(s, &q, &memory.streamed(step, 0u32), plan.head_dim);
        if step >= job.plain {
            add_to_columns(s, memory.side(step));
        }
        scale_rows(o, softmax.absorb(s, work.rate));
        round_into(p, s);
        add_product(o, p, &memory.streamed(step, 1u32), 0u32);
    }
    ptx::await_copies();
    store_output(
        o,
        &softmax,
        &*output,
        log_sum_exp,
        16 * plane(),
        &job,
        work,
        plan,
    );
}

/// dQ = scale dS·K, where dS = P (dO·Vᵀ - delta). Saves each query's statistics for dK and dV.
#[cube(launch_unchecked)]
pub fn mma_query_gradient(
    sources: &Sources,
    work: &Work,
    log_sum_exp: &[f32],
    statistics: &mut [f32],
    target: &mut [u32],
    #[comptime] plan: Plan,
) {
    let (dq, s) = comptime!((
        Plan::sums("dq", plan.head_dim),
        Plan::sums("s", plan.columns)
    ));
    let (dp, ds) = comptime!((
        Plan::sums("dp", plan.columns),
        Plan::operand("ds", plan.columns)
    ));
    declare(dq);
    declare(s);
    declare(dp);
    declare(ds);
    declare(SCRATCH);
    let memory = Memory::reserve(plan);
    let job = Job::of_queries(CUBE_POS_X, work, plan);
    let row = 16 * plane();
    let q = memory.held(0u32, 0u32);
    let d_output = memory.held(0u32, 1u32);
    let output = Tile::at(memory.streamed(0u32, 0u32).address, plan.rows);
    hold(&q, global_address(&sources.q), &job, work, plan);
    hold(
        &d_output,
        global_address(&sources.d_output),
        &job,
        work,
        plan,
    );
    hold(&output, global_address(&sources.output), &job, work, plan);
    let exponents = load_exponents(log_sum_exp, row, &job, work, plan);
    land();
    let delta = deltas(&d_output, &output, row, SCRATCH, plan.head_dim);
    store_statistics(statistics, exponents, delta, row, &job, work);
    sync_cube();
    fetch(0u32, &memory, sources, 0u64, &job, work, plan);
    clear(dq);
    for step in 0..job.steps {
        land();
        fetch(step + 1, &memory, sources, 0u64, &job, work, plan);
        let k = memory.streamed(step, 0u32);
        product_transposed(s, &q, &k, plan.head_dim);
        product_transposed(dp, &d_output, &memory.streamed(step, 1u32), plan.head_dim);
        if step >= job.plain {
            add_to_columns(s, memory.side(step));
        }
        weights_by_row(s, exponents, work.rate);
        gradient_by_row(s, dp, delta);
        round_into(ds, dp);
        add_product(dq, ds, &k, 0u32);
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
}

/// dV = Pᵀ·dO and dK = scale dSᵀ·Q. Scores are transposed here: rows are keys.
#[cube(launch_unchecked)]
pub fn mma_key_gradient(
    sources: &Sources,
    work: &Work,
    statistics: &[u32],
    targets: &mut KeyTargets,
    #[comptime] plan: Plan,
) {
    let (dk, dv) = comptime!((
        Plan::sums("dk", plan.result_dim()),
        Plan::sums("dv", plan.result_dim())
    ));
    let (s, dp, p) = comptime!((
        Plan::sums("s", plan.columns),
        Plan::sums("dp", plan.columns),
        Plan::operand("p", plan.columns)
    ));
    declare(dk);
    declare(dv);
    declare(s);
    declare(dp);
    declare(p);
    declare(SCRATCH);
    let memory = Memory::reserve(plan);
    let job = Job::of_keys(CUBE_POS_X, work, plan);
    let row = 16 * plane();
    let column = if comptime!(plan.result_dim() < plan.head_dim) {
        CUBE_POS_Y * comptime!(plan.result_dim())
    } else {
        0u32.runtime()
    };
    let k = memory.held(0u32, 0u32);
    let v = memory.held(0u32, 1u32);
    let statistics = global_address(statistics);
    hold(&k, sources.keys(0u32, job.tail != 0), &job, work, plan);
    hold(&v, sources.keys(1u32, job.tail != 0), &job, work, plan);
    fetch(0u32, &memory, sources, statistics, &job, work, plan);
    clear(dk);
    clear(dv);
    for step in 0..job.steps {
        land();
        fetch(step + 1, &memory, sources, statistics, &job, work, plan);
        let q = memory.streamed(step, 0u32);
        let d_output = memory.streamed(step, 1u32);
        product_transposed(s, &k, &q, plan.head_dim);
        if job.tail != 0 {
            add_to_rows(s, tail_bias(memory.tail_counts(step) + row, work.rate));
        }
        weights_by_column(s, memory.side(step), work.rate);
        round_into(p, s);
        add_product(dv, p, &d_output, column);
        product_transposed(dp, &v, &d_output, plan.head_dim);
        gradient_by_column(s, dp, memory.side(step));
        round_into(p, dp);
        add_product(dk, p, &q, column);
    }
    ptx::await_copies();
    targets.store(dk, dv, row, column, &job, work, plan);
}
