//! A GPU's kernels for [pictures](super::pixels). They are f32 or bf16, and every sum is f32.

mod norm;
mod taps;

use burn::tensor::{DType, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::{INDEX_LIMIT, primitive};

pub(crate) use norm::pixel_norm;
pub(super) use taps::Taps;

fn contiguous<const D: usize>(x: Tensor<D>) -> CubeTensor {
    into_contiguous(primitive(x.flatten(0, D - 1)))
}

/// Values in a vector: as many as fill 16 bytes, if `channels` allow it.
fn lanes(dtype: DType, channels: usize) -> usize {
    let most = 16 / dtype.size();
    if channels.is_multiple_of(most) {
        most
    } else {
        1
    }
}

/// The kernels count with 32 bits.
fn index(count: usize) -> u32 {
    assert!(count as u64 <= INDEX_LIMIT, "the picture is too large");
    count as u32
}
