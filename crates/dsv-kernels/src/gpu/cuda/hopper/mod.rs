//! The Hopper kernels. One cube stays on each multiprocessor and takes job after job. Its first
//! warpgroup is the *producer*, which loads tiles ahead, across jobs too; the others are
//! *consumers*, which multiply 64 held rows each.

mod kernels;
mod occupancy;
mod pipeline;
mod producer;
mod product;
mod ptx;
mod queue;

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

pub use kernels::{hopper_forward, hopper_key_gradient, hopper_query_gradient};

pub use queue::queue;

use super::Launch;
use super::plan::Plan;

/// Units in a warpgroup.
const WARPGROUP: u32 = 128;

/// Rows, and columns, that one TMA instruction copies.
const BOX: u32 = 64;

/// The cubes of a launch, and the units of each.
pub fn shape(launch: &Launch) -> (CubeCount, u32) {
    let cubes = launch.jobs.min(launch.wave);
    (
        CubeCount::new_1d(cubes as u32),
        WARPGROUP + launch.plan.consumers(),
    )
}

/// Describes `[heads, rows, head_dim]` to TMA, which fills what lies outside it with zeros.
pub fn tensor_map(x: &CubeTensor, plan: Plan) -> TensorMapArg<Tiled> {
    let ([batch, heads, rows, _], width) = (x.shape().dims(), plan.head_dim as usize);
    // SAFETY: `x` is contiguous, and this is its own shape with the first two axes joined.
    let tensor = unsafe {
        TensorArg::from_raw_parts(
            x.handle.clone(),
            [rows * width, width, 1].into(),
            [batch * heads, rows, width].into(),
        )
    };
    let tile = TiledArgs {
        tile_size: [1, BOX as usize, BOX as usize].into(),
    };
    TensorMapArg::new(tile, tensor, ElemType::Float(FloatKind::BF16))
        .with_swizzle(TensorMapSwizzle::B128)
        .with_prefetch(TensorMapPrefetch::B128)
}
