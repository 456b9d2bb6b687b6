//! How the cubes of a launch share its jobs, and keep in step where the cache needs it.
//!
//! Lists ascend, so cubes that start their jobs together ask for the same rows at about the same
//! time, and all but the first find them in the L2 cache. Left alone they drift apart, and a head
//! that is larger than the cache then comes from memory again and again.

use burn::tensor::DType;
use cubecl::prelude::*;
use dsv_compute::launch::{buffer, zeros};

use super::ptx::sleep;
use crate::gpu::cuda::job::Job;
use crate::gpu::cuda::pass::Launch;
use crate::gpu::cuda::plan::{Pass, Plan};
use crate::gpu::cuda::ptx::shuffle;

/// One head's K and V, with any sums of dK and dV, stay in the L2 cache up to about this size.
const CACHED_BYTES: usize = 32 << 20;

const CLAIMED: usize = 0;
const LOADED: usize = 1;

#[derive(CubeType, CubeLaunch)]
pub struct Queue {
    /// Jobs claimed beyond each cube's first, and jobs whose loads have all started.
    counters: Box<[Atomic<u32>]>,
    /// The cubes wait for each other before one wave of jobs in this many; never when 0.
    pace: u32,
}

/// The counters and the pace of a new [`Queue`].
pub fn queue(launch: &Launch) -> QueueLaunch {
    let problem = &launch.inputs.problem;
    let bytes = if launch.plan.scatters() { 12 } else { 4 };
    let pace = match (launch.plan.pass, launch.plan.gathered) {
        // These jobs are a few microseconds long.
        (Pass::KeyGradient, true) => 2,
        // These differ in length, and waiting for the longest would cost more than it saves.
        (Pass::KeyGradient, false) => 0,
        _ => u32::from(bytes * problem.keys * problem.head_dim > CACHED_BYTES),
    };
    QueueLaunch::new(buffer(&zeros(&launch.inputs.q, [4], DType::U32)), pace)
}

#[cube]
impl Queue {
    /// Waits, if it is time to, until every job of earlier waves is loaded. It gives up after a
    /// small part of a job's time, so nothing hangs when some cubes are not running.
    pub fn keep_pace(&self, index: u32, job: &Job, #[comptime] plan: Plan) {
        let wave = index / CUBE_COUNT_X;
        if self.pace != 0 && wave % max(self.pace, 1u32) == 0 {
            for _ in 0..job.steps / comptime!(if plan.scatters() { 2u32 } else { 8u32 }) + 32 {
                if self.counters[LOADED].load() >= wave * CUBE_COUNT_X {
                    break;
                }
                sleep(200u32);
            }
            sync_plane();
        }
    }

    /// Counts the job `index` as loaded, and returns the cube's next. Tiles' jobs differ in length,
    /// so cubes claim them as they become free; gathered ones are alike, and are dealt in turn.
    pub fn next(&mut self, index: u32, #[comptime] plan: Plan) -> u32 {
        let mut earlier = index;
        if UNIT_POS == 0 {
            self.counters[LOADED].fetch_add(1u32);
        }
        if comptime!(!plan.gathered) {
            if UNIT_POS == 0 {
                earlier = self.counters[CLAIMED].fetch_add(1u32);
            }
            earlier = shuffle::<u32>(earlier, 0u32, "idx");
        }
        earlier + CUBE_COUNT_X
    }
}
