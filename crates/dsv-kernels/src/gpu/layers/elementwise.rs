//! The layers in which each unit moves one vector of 16 bytes.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{len, with_float};
use crate::gpu::launch::{CUBE, buffer, cubes_for, empty, launch};
use crate::layers::{GELU_CUBIC, GELU_LINEAR};

/// Values in a vector: as many as fill 16 bytes, if the last axis allows it.
fn lanes(x: &CubeTensor) -> usize {
    let last = x.shape()[x.rank() - 1];
    if x.dtype == DType::BF16 && last.is_multiple_of(8) {
        8
    } else {
        4
    }
}

/// GELU of `x`, or with `d_output` the gradient of `x`.
pub fn gelu(x: &CubeTensor, d_output: Option<&CubeTensor>) -> CubeTensor {
    let (out, client) = (empty(x, x.shape().dims::<3>(), x.dtype), &x.client);
    let vectors = len(x) / lanes(x);
    with_float!(F of x, launch!(
        gelu_or_gradient::<F>,
        client,
        cubes_for(client, vectors, CUBE),
        CUBE,
        lanes(x),
        buffer(x),
        buffer(d_output.unwrap_or(x)),
        buffer(&out),
        vectors as u32,
        d_output.is_some()
    ));
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn gelu_or_gradient<F: Float, N: Size>(
    x: &[Vector<F, N>],
    d_output: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    vectors: u32,
    #[comptime] gradient: bool,
) {
    if ABSOLUTE_POS < vectors as usize {
        let x = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        let (one, linear) = (Vector::new(1.0f32), Vector::new(GELU_LINEAR));
        let cubic = x * x * Vector::new(GELU_CUBIC);
        // The cap keeps the exponential finite, which WGSL requires.
        let sigmoid = one / (one + min(-x * (linear + cubic), Vector::new(80.0f32)).exp());
        if gradient {
            let slope = sigmoid * (one - sigmoid) * (linear + cubic * Vector::new(3.0f32));
            let upstream = Vector::<f32, N>::cast_from(d_output[ABSOLUTE_POS]);
            out[ABSOLUTE_POS] = Vector::cast_from(upstream * (sigmoid + x * slope));
        } else {
            out[ABSOLUTE_POS] = Vector::cast_from(x * sigmoid);
        }
    }
}

pub fn gated_add(x: &CubeTensor, y: &CubeTensor, gate: &CubeTensor) -> CubeTensor {
    let (shape, client) = (x.shape().dims::<3>(), &x.client);
    let (out, vectors) = (empty(x, shape, x.dtype), len(x) / lanes(x));
    with_float!(F of x, launch!(
        add_gated::<F>,
        client,
        cubes_for(client, vectors, CUBE),
        CUBE,
        lanes(x),
        buffer(x),
        buffer(y),
        buffer(gate),
        buffer(&out),
        vectors as u32,
        (vectors / gate.shape()[0]) as u32,
        shape[2] / lanes(x)
    ));
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn add_gated<F: Float, N: Size>(
    x: &[Vector<F, N>],
    y: &[Vector<F, N>],
    gate: &[Vector<f32, N>],
    out: &mut [Vector<F, N>],
    vectors: u32,
    per_gate: u32,
    #[comptime] width: usize,
) {
    let at = ABSOLUTE_POS;
    if at < vectors as usize {
        let gate = gate[at / per_gate as usize * width + at % width];
        let sum = Vector::<f32, N>::cast_from(x[at]) + Vector::<f32, N>::cast_from(y[at]) * gate;
        out[at] = Vector::cast_from(sum);
    }
}

/// Swaps the two middle axes of four.
pub fn transpose(x: &CubeTensor) -> CubeTensor {
    let ([batch, outer, inner, width], client) = (x.shape().dims(), &x.client);
    let out = empty(x, [batch, inner, outer, width], x.dtype);
    let vectors = len(x) / lanes(x);
    with_float!(F of x, launch!(
        swap_middle::<F>,
        client,
        cubes_for(client, vectors, CUBE),
        CUBE,
        lanes(x),
        buffer(x),
        buffer(&out),
        vectors as u32,
        outer as u32,
        inner as u32,
        width / lanes(x)
    ));
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn swap_middle<F: Float, N: Size>(
    x: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    vectors: u32,
    outer: u32,
    inner: u32,
    #[comptime] width: usize,
) {
    if ABSOLUTE_POS < vectors as usize {
        let row = (ABSOLUTE_POS / width) as u32;
        let (line, j) = (row / inner, row % inner);
        let (item, i) = (line / outer, line % outer);
        let moved = ((item * inner + j) * outer + i) as usize;
        out[moved * width + ABSOLUTE_POS % width] = x[ABSOLUTE_POS];
    }
}
