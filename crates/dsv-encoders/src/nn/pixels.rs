//! A GPU's kernels for pictures. Tensors are `[frames, channels, height, width]` like the CPU's, but
//! lie in memory with their channels last. They are f32 or bf16, and every sum is f32.

use burn::tensor::{DType, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, with_float};
use dsv_compute::{INDEX_LIMIT, from_primitive, primitive};

use super::{join, on_gpu};

pub(super) fn contiguous<const D: usize>(x: Tensor<D>) -> CubeTensor {
    into_contiguous(primitive(x.flatten(0, D - 1)))
}

pub(super) fn flat(x: Tensor<4>) -> Tensor<1> {
    x.permute([0, 2, 3, 1]).flatten(0, 3)
}

pub(super) fn unflat(x: Tensor<1>, [frames, channels, height, width]: [usize; 4]) -> Tensor<4> {
    x.reshape([frames, height, width, channels])
        .permute([0, 3, 1, 2])
}

/// Values in a vector: as many as fill 16 bytes, if `channels` allow it.
pub(super) fn lanes(dtype: DType, channels: usize) -> usize {
    let most = 16 / dtype.size();
    if channels.is_multiple_of(most) {
        most
    } else {
        1
    }
}

/// The kernels count with 32 bits.
pub(super) fn index(count: usize) -> u32 {
    assert!(count as u64 <= INDEX_LIMIT, "the picture is too large");
    count as u32
}

/// Concatenates frames. On a GPU their channels stay last.
pub(crate) fn join_frames(parts: Vec<Tensor<4>>) -> Tensor<4> {
    if parts.len() == 1 || !on_gpu(&parts[0].device()) {
        return join(parts, 0);
    }
    let mut shape = parts[0].dims();
    shape[0] = parts.iter().map(|part| part.dims()[0]).sum();
    unflat(join(parts.into_iter().map(flat).collect(), 0), shape)
}

/// A multiple of `x` in memory of its own, where on a GPU the channels are last and not padded.
pub(crate) fn scaled_copy(x: Tensor<4>, factor: f32) -> Tensor<4> {
    let shape = x.dims();
    match on_gpu(&x.device()) {
        true => unflat(flat(x) * factor, shape),
        false => x * factor,
    }
}

/// Gives each pixel's channels a root mean square of one, times `weight`, and applies any SiLU.
pub(crate) fn pixel_norm(x: Tensor<4>, weight: Tensor<4>, silu: bool) -> Tensor<4> {
    let shape = x.dims();
    let (x, weight) = (contiguous(flat(x)), contiguous(weight));
    let out = empty(&x, [len(&x)], x.dtype);
    let lanes = lanes(x.dtype, shape[1]);
    with_float!(F of x, launch!(
        normalise::<F>,
        &x.client,
        cubes_for(&x.client, len(&x) / lanes, CUBE),
        CUBE,
        lanes,
        buffer(&x),
        buffer(&weight),
        buffer(&out),
        index(len(&x) / lanes),
        index(shape[1] / lanes),
        (shape[1] as f32).sqrt(),
        u32::from(silu)
    ));
    unflat(from_primitive(out), shape)
}

/// Each unit sums its whole pixel, which its neighbours have brought into the cache.
#[cube(launch_unchecked)]
fn normalise<F: Float, N: Size>(
    x: &[Vector<F, N>],
    weight: &[Vector<f32, N>],
    out: &mut [Vector<F, N>],
    units: u32,
    vectors: u32,
    gain: f32,
    silu: u32,
) {
    let at = ABSOLUTE_POS;
    if at < units as usize {
        let own = at % vectors as usize;
        let mut squares = Vector::<f32, N>::new(0.0f32);
        for other in 0..vectors as usize {
            let value = Vector::<f32, N>::cast_from(x[at - own + other]);
            squares += value * value;
        }
        let scale = gain / max(squares.vector_sum().sqrt(), 1e-12f32);
        let mut value = Vector::<f32, N>::cast_from(x[at]) * Vector::new(scale) * weight[own];
        if silu == 1 {
            // The cap keeps the exponential finite, which WGSL requires.
            value /= Vector::new(1.0f32) + min(-value, Vector::new(80.0f32)).exp();
        }
        out[at] = Vector::cast_from(value);
    }
}
