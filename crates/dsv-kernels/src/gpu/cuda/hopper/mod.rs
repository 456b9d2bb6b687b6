//! The Hopper kernels. One cube stays on each multiprocessor and takes job after job. Its first
//! warpgroup is the *producer*, which loads tiles ahead, across jobs too; the others are
//! *consumers*, which multiply 64 held rows each.

mod fused;
mod kernels;
mod maps;
mod occupancy;
mod pipeline;
mod producer;
mod product;
mod ptx;
mod queue;
mod scatter;

use cubecl::prelude::*;

use super::pass::Launch;
pub use fused::hopper_backward;
pub use kernels::{hopper_forward, hopper_key_gradient, hopper_query_gradient};
pub use maps::maps;
use pipeline::WARPGROUP;
pub use queue::queue;
pub use scatter::hopper_scatter;

/// The cubes of a launch, and the units of each.
pub fn shape(launch: &Launch) -> (CubeCount, u32) {
    let cubes = launch.jobs.min(launch.wave);
    (
        CubeCount::new_1d(cubes as u32),
        WARPGROUP + launch.plan.consumers(),
    )
}
