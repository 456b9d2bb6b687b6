//! The producer: it claims jobs and loads their tiles, by TMA or, for single keys, row by row.

use cubecl::prelude::*;

use super::maps::{BOX, Maps};
use super::pipeline::{Pipeline, Ring, loaders};
use super::ptx::{barrier_expect, copy_box, copy_bytes};
use super::queue::Queue;
use crate::gpu::cuda::job::{Job, Work};
use crate::gpu::cuda::plan::{PANEL_ROW, Pass, Plan};
use crate::gpu::cuda::ptx::{await_copies, store_shared, store_shared_byte};
use crate::gpu::cuda::results::Sources;
use crate::gpu::cuda::tile::Tile;
use crate::gpu::dims::NONE;

/// Starts to copy a head's rows from `first` on into `tile`.
#[cube]
fn copy_tile(tile: &Tile, map: u64, head: u32, first: u32, barrier: u32, #[comptime] plan: Plan) {
    if UNIT_POS == 0 {
        barrier_expect(barrier, comptime!(plan.tile_bytes(tile.rows)));
        #[unroll]
        for panel in 0..comptime!(plan.head_dim.div_ceil(BOX)) {
            #[unroll]
            for slab in 0..comptime!(tile.rows / BOX) {
                let target = tile.address + comptime!((panel * tile.rows + slab * BOX) * PANEL_ROW);
                copy_box(target, map, panel * BOX, first + slab * BOX, head, barrier);
            }
        }
    }
}

/// Loads K (`which` is 0) or V. `place` is the first row for tiles, and for single keys the source
/// of this unit's row.
#[cube]
fn load_keys(
    tile: &Tile,
    #[comptime] which: u32,
    tail: bool,
    head: u32,
    place: u32,
    barrier: u32,
    maps: &Maps,
    sources: &Sources,
    #[comptime] plan: Plan,
) {
    if plan.gathered {
        tile.gather(sources.keys(which, tail), place, 4u32, plan.head_dim);
    } else {
        copy_tile(tile, maps.keys(which, tail), head, place, barrier, plan);
    }
}

#[cube]
fn load_held(
    pipeline: &Pipeline,
    turn: u32,
    job: &Job,
    maps: &Maps,
    sources: &Sources,
    work: &Work,
    #[comptime] plan: Plan,
) {
    let holds_keys = comptime!(plan.pass == Pass::KeyGradient);
    let mut place = job.first;
    if comptime!(holds_keys && plan.gathered) {
        place = job.held_row(pipeline.memory.held(turn, 0u32).own_row(4u32), work, plan);
    }
    pipeline.held.acquire(turn);
    pipeline.announce(turn, job);
    #[unroll]
    for which in 0..comptime!(plan.held_tiles()) {
        let tile = pipeline.memory.held(turn, which);
        let barrier = pipeline.held.full(turn);
        if holds_keys {
            load_keys(
                &tile,
                which,
                job.tail != 0,
                job.head,
                place,
                barrier,
                maps,
                sources,
                plan,
            );
        } else {
            copy_tile(&tile, maps.queries(which), job.head, place, barrier, plan);
        }
    }
    pipeline.held.publish(turn);
}

#[cube]
fn stream(pipeline: &Pipeline, #[comptime] which: u32) -> &Ring {
    if comptime!(which == 0) {
        &pipeline.first
    } else {
        &pipeline.second
    }
}

#[cube]
fn stream_keys(
    pipeline: &Pipeline,
    turn: u32,
    step: u32,
    job: &Job,
    maps: &Maps,
    sources: &Sources,
    work: &Work,
    #[comptime] plan: Plan,
) {
    let place = if plan.gathered {
        job.streamed_row(
            step,
            pipeline.memory.streamed(turn, 0u32).own_row(4u32),
            work,
            plan,
        )
    } else {
        job.streamed_key(step, 0u32, work, plan)
    };
    #[unroll]
    for which in 0..2u32 {
        let ring = stream(pipeline, which);
        let tile = pipeline.memory.streamed(turn, which);
        ring.acquire(turn);
        load_keys(
            &tile,
            which,
            step >= job.tail_step(work, plan),
            job.head,
            place,
            ring.full(turn),
            maps,
            sources,
            plan,
        );
        if comptime!(which == 0) {
            if comptime!(plan.scatters()) {
                // Two lanes name each row.
                if UNIT_POS % 8 < 4 {
                    let listed = pipeline.memory.key_places(turn) + 4 * tile.own_row(4u32);
                    store_shared::<u32>(listed, place);
                }
            }
            if step >= job.plain {
                for column in range_stepped(UNIT_POS, plan.columns, comptime!(loaders(plan))) {
                    store_shared::<f32>(
                        pipeline.memory.side(turn) + 4 * column,
                        job.key_bias(step, column, work, plan),
                    );
                }
            }
        }
        ring.publish(turn);
    }
}

/// Loads Q and dO from `first` on, if that is `needed`, and hands them over.
#[cube]
fn stream_queries(
    pipeline: &Pipeline,
    turn: u32,
    step: u32,
    first: u32,
    needed: bool,
    job: &Job,
    maps: &Maps,
    statistics: u64,
    work: &Work,
    #[comptime] plan: Plan,
) {
    #[unroll]
    for which in 0..2u32 {
        let ring = stream(pipeline, which);
        ring.acquire(turn);
        if needed {
            copy_tile(
                &pipeline.memory.streamed(turn, which),
                maps.queries(which),
                job.head,
                first,
                ring.full(turn),
                plan,
            );
        }
        if comptime!(which == 0) {
            if needed && UNIT_POS == 0 {
                let place = job.padded_query(first, work);
                let bytes = comptime!(plan.statistics_bytes());
                let source =
                    statistics + u64::cast_from(place) * comptime!((bytes / plan.columns) as u64);
                if plan.fused {
                    store_shared::<u32>(pipeline.memory.place(turn), place);
                }
                barrier_expect(ring.full(turn), bytes);
                copy_bytes(pipeline.memory.side(turn), source, bytes, ring.full(turn));
            }
            if job.tail != 0 {
                for row in range_stepped(UNIT_POS, plan.rows, comptime!(loaders(plan))) {
                    store_shared_byte(
                        pipeline.memory.tail_counts(turn) + row,
                        job.tail_count(step, row, work, plan),
                    );
                }
            }
        }
        ring.publish(turn);
    }
}

/// The producer's whole life. `statistics` is read only when the cube holds keys.
#[cube]
pub fn produce(
    pipeline: &Pipeline,
    maps: &Maps,
    sources: &Sources,
    statistics: u64,
    queue: &mut Queue,
    work: &Work,
    #[comptime] plan: Plan,
) {
    pipeline.share_registers(true);
    if UNIT_POS < comptime!(loaders(plan)) {
        let holds_keys = comptime!(plan.pass == Pass::KeyGradient);
        let mut index = CUBE_POS_X;
        let mut jobs = 0u32;
        let mut turn = 0u32;
        // With two stages, these are the queries that the buffers hold. Gathered jobs of one group
        // follow each other, and find theirs still there.
        let mut last = NONE.runtime();
        let mut before_last = NONE.runtime();
        while index < work.jobs {
            let job = if holds_keys {
                Job::of_keys(index, work, plan)
            } else {
                Job::of_queries(index, work, plan)
            };
            load_held(pipeline, jobs, &job, maps, sources, work, plan);
            queue.keep_pace(index, &job, plan);
            for step in 0..job.steps {
                if holds_keys {
                    let first = job.streamed_query(step, work, plan);
                    let place = job.padded_query(first, work);
                    let needed = comptime!(plan.stages != 2).runtime() || place != before_last;
                    stream_queries(
                        pipeline, turn, step, first, needed, &job, maps, statistics, work, plan,
                    );
                    before_last = last;
                    last = place;
                } else {
                    stream_keys(pipeline, turn, step, &job, maps, sources, work, plan);
                }
                turn += 1;
            }
            jobs += 1;
            index = queue.next(index, plan);
        }
        pipeline.held.acquire(jobs);
        pipeline.announce(jobs, &Job::none());
        pipeline.held.publish(jobs);
        await_copies();
    }
}
