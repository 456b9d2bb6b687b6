//! The norm of each pixel's channels.

use burn::tensor::Tensor;
use cubecl::prelude::*;
use dsv_compute::from_primitive;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, with_float};

use super::{contiguous, index, lanes};
use crate::nn::pixels::{flat, unflat};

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
