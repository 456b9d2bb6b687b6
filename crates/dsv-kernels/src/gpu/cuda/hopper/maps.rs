//! The descriptions of a pass's inputs that TMA copies from.

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

use crate::gpu::cuda::pass::Launch;

/// Rows, and columns, that one TMA instruction copies.
pub const BOX: u32 = 64;

type Map = TensorMap<u32, Tiled>;

#[derive(CubeType, CubeLaunch)]
pub struct Maps {
    q: Map,
    d_output: Map,
    output: Map,
    k: Map,
    v: Map,
    tail_k: Map,
    tail_v: Map,
}

pub fn maps(launch: &Launch) -> MapsLaunch {
    let [q, d_output, output, k, v, tail_k, tail_v] = launch.matrices().map(describe);
    MapsLaunch::new(q, d_output, output, k, v, tail_k, tail_v)
}

/// As `[heads, rows, head_dim]`. TMA fills what lies outside that with zeros.
fn describe(x: &CubeTensor) -> TensorMapArg<Tiled> {
    let [batch, heads, rows, width] = x.shape().dims();
    let (strides, shape) = ([rows * width, width, 1], [batch * heads, rows, width]);
    // SAFETY: `x` is contiguous, and this is its own shape with the first two axes joined.
    let tensor =
        unsafe { TensorArg::from_raw_parts(x.handle.clone(), strides.into(), shape.into()) };
    let tile = TiledArgs {
        tile_size: [1, BOX as usize, BOX as usize].into(),
    };
    TensorMapArg::new(tile, tensor, ElemType::Float(FloatKind::BF16))
        .with_swizzle(TensorMapSwizzle::B128)
        .with_prefetch(TensorMapPrefetch::B128)
}

#[cube]
fn address(map: &Map) -> u64 {
    tensor_map_address::<u32, Tiled>(map)
}

#[cube]
impl Maps {
    /// The address of the map of Q, dO or O.
    pub fn queries(&self, #[comptime] which: u32) -> u64 {
        if comptime!(which == 0) {
            address(&self.q)
        } else if comptime!(which == 1) {
            address(&self.d_output)
        } else {
            address(&self.output)
        }
    }

    /// Of K or V, or of their means.
    pub fn keys(&self, #[comptime] which: u32, tail: bool) -> u64 {
        if comptime!(which == 0) {
            select(tail, address(&self.tail_k), address(&self.k))
        } else {
            select(tail, address(&self.tail_v), address(&self.v))
        }
    }
}
