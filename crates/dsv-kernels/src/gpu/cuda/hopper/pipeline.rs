//! The barriers through which the producer hands jobs and tiles to the consumers.

use cubecl::prelude::*;

use super::occupancy::one_cube_per_multiprocessor;
use super::ptx::{
    barrier_arrive, barrier_arrive_after_copies, barrier_init, barrier_wait, fence_shared, meet,
    set_registers,
};
use crate::gpu::cuda::job::Job;
use crate::gpu::cuda::plan::{Pass, Plan, SCORE_STAGES};
use crate::gpu::cuda::ptx::{load_shared_word, shuffle, store_shared};
use crate::gpu::cuda::tile::{Memory, lane, plane};

/// Units in a warpgroup.
pub const WARPGROUP: u32 = 128;

/// Bytes of control memory for each ring, and for each job's description.
const RING_BYTES: u32 = 64;
const RINGS: u32 = 4;
const JOB_BYTES: u32 = 32;

/// Units of the producer that take part: gathering needs them all, TMA one plane.
pub const fn loaders(plan: Plan) -> u32 {
    if plan.gathered { WARPGROUP } else { 32 }
}

/// A ring of buffers, each with a barrier that says it is full and one that says it is free. Both
/// sides count their turns from the start of the kernel.
#[derive(CubeType)]
pub struct Ring {
    address: u32,
    #[cube(comptime)]
    stages: u32,
    /// Whether 16-byte copies may fill the buffers. Then each loader arrives a second time, once
    /// its copies have landed.
    #[cube(comptime)]
    gathered: bool,
}

#[cube]
impl Ring {
    fn new(
        memory: &Memory,
        #[comptime] number: u32,
        #[comptime] stages: u32,
        #[comptime] arrivals: u32,
        #[comptime] plan: Plan,
    ) -> Ring {
        let address = memory.base + comptime!(plan.control_offset() + number * RING_BYTES);
        if UNIT_POS < stages {
            barrier_init(address + 16 * UNIT_POS, arrivals);
            barrier_init(
                address + 16 * UNIT_POS + 8,
                comptime!(plan.consumers() / 32),
            );
        }
        Ring {
            address,
            stages,
            gathered: plan.gathered,
        }
    }

    /// The barrier that the loads of `turn` complete.
    pub fn full(&self, turn: u32) -> u32 {
        self.address + turn % self.stages * 16
    }

    /// The producer waits for the buffer to be free.
    pub fn acquire(&self, turn: u32) {
        barrier_wait(self.full(turn) + 8, (turn / self.stages + 1) % 2);
    }

    /// The producer has started every load of this turn.
    pub fn publish(&self, turn: u32) {
        if comptime!(self.gathered) {
            barrier_arrive_after_copies(self.full(turn));
        }
        barrier_arrive(self.full(turn));
    }

    /// A consumer waits for the loads to land.
    pub fn wait(&self, turn: u32) {
        barrier_wait(self.full(turn), turn / self.stages % 2);
        if comptime!(self.gathered) {
            fence_shared();
        }
    }

    /// A consumer has finished with the buffer.
    pub fn release(&self, turn: u32) {
        sync_plane();
        if lane() == 0 {
            barrier_arrive(self.full(turn) + 8);
        }
    }
}

#[derive(CubeType)]
pub struct Pipeline {
    pub memory: Memory,
    /// One turn a job, for its description and its held tiles.
    pub held: Ring,
    /// One turn a step: K or Q with the step's side, and V or dO.
    pub first: Ring,
    pub second: Ring,
    /// One turn a step of a fused kernel: dS, or P and dS together.
    pub scores: Ring,
    /// 0 for the producer, then the consumers.
    warpgroup: u32,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Pipeline {
    /// The whole cube calls this together.
    pub fn new(#[comptime] plan: Plan) -> Pipeline {
        one_cube_per_multiprocessor();
        let memory = Memory::reserve(plan);
        let loads = comptime!(loaders(plan) * if plan.gathered { 2 } else { 1 });
        let held = Ring::new(&memory, 0u32, plan.held_stages, loads, plan);
        let first = Ring::new(&memory, 1u32, plan.stages, loads, plan);
        let second = Ring::new(&memory, 2u32, plan.stages, loads, plan);
        let planes = comptime!(plan.consumers() / 32);
        let stages = comptime!(if plan.scatters() { 1 } else { SCORE_STAGES });
        let scores = Ring::new(&memory, 3u32, stages, planes, plan);
        fence_shared();
        sync_cube();
        // A shuffle tells the compiler that the value is the same in the whole plane.
        let warpgroup = shuffle::<u32>(UNIT_POS / WARPGROUP, 0u32, "idx");
        Pipeline {
            memory,
            held,
            first,
            second,
            scores,
            warpgroup,
            plan,
        }
    }

    pub fn is_producer(&self) -> bool {
        self.warpgroup == 0
    }

    /// Three warpgroups start with 168 registers a unit; the producer passes most of its own on.
    /// `wgmma` cannot use a unit's first 24, so the backward passes' 208 of operands need 240.
    pub fn share_registers(&self, #[comptime] producer: bool) {
        let consumer = comptime!(if self.plan.pass == Pass::Forward {
            232u32
        } else {
            240u32
        });
        if comptime!(self.plan.consumers() > WARPGROUP) {
            if producer {
                set_registers("dec", comptime!(504 - 2 * consumer));
            } else {
                set_registers("inc", consumer);
            }
        }
    }

    /// The first held row of this consumer.
    pub fn warpgroup_row(&self) -> u32 {
        (self.warpgroup - 1) * 64
    }

    /// The first held row of this plane.
    pub fn plane_row(&self) -> u32 {
        plane() * 16 - 64
    }

    /// Two consumers can take turns at one part of their work, which keeps them out of step, so
    /// that one multiplies while the other does not. The second passes once before the first turn.
    pub fn take_turn(&self) {
        if comptime!(self.plan.consumers() > WARPGROUP) {
            meet("sync", self.warpgroup);
        }
    }

    pub fn pass_turn(&self) {
        if comptime!(self.plan.consumers() > WARPGROUP) {
            meet("arrive", 3 - self.warpgroup);
        }
    }

    pub fn start_turns(&self) {
        if self.warpgroup == 2 {
            self.pass_turn();
        }
    }

    fn job_address(&self, turn: u32) -> u32 {
        self.memory.base
            + comptime!(self.plan.control_offset() + RINGS * RING_BYTES)
            + turn % comptime!(self.plan.held_stages) * JOB_BYTES
    }

    /// The producer describes a job, between acquiring and publishing its held tiles.
    pub fn announce(&self, turn: u32, job: &Job) {
        if UNIT_POS == 0 {
            let address = self.job_address(turn);
            store_shared::<u32>(address, job.head);
            store_shared::<u32>(address + 4, job.first);
            store_shared::<u32>(address + 8, job.held);
            store_shared::<u32>(address + 12, job.tail);
            store_shared::<u32>(address + 16, job.steps);
            store_shared::<u32>(address + 20, job.plain);
        }
    }

    /// A consumer waits for its next job, whose head is `NONE` when no work is left. Only the
    /// producer walks the lists, so the job comes without them.
    pub fn next_job(&self, turn: u32) -> Job {
        self.held.wait(turn);
        let word = load_shared_word(self.job_address(turn) + lane() % 8 * 4);
        Job {
            head: shuffle::<u32>(word, 0u32, "idx"),
            first: shuffle::<u32>(word, 1u32, "idx"),
            held: shuffle::<u32>(word, 2u32, "idx"),
            tail: shuffle::<u32>(word, 3u32, "idx"),
            steps: shuffle::<u32>(word, 4u32, "idx"),
            plain: shuffle::<u32>(word, 5u32, "idx"),
            offset: 0u32,
            count: 0u32,
        }
    }
}
