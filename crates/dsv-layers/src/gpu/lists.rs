//! Kernels that take a list of tensors, since a launch costs the host more than a small tensor costs
//! the device. Row `i` of the grid works on tensor `i`.

use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::{into_contiguous, slice};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{
    CUBE, Quad, buffer, empty, launch, len, list, multiprocessors, view, with_float,
};

/// The kernel has a copy of its body for each tensor, so longer lists compile more slowly.
const LONGEST: usize = 16;
/// Bindings that a launch needs beside its lists.
const OTHER_BINDINGS: usize = 3;

/// The most tensors in each of so many `lists` of one launch.
pub fn longest(client: &Client, lists: usize) -> usize {
    let bindings = client.properties().hardware.max_bindings as usize;
    ((bindings - OTHER_BINDINGS) / lists).clamp(1, LONGEST)
}

/// How many cubes share `rows`, so that with `beside` such teams the device is full.
pub fn team(client: &Client, rows: usize, beside: usize) -> usize {
    (8 * multiprocessors(client) / beside).min(rows).max(1)
}

/// The columns of a grid in which each unit takes `each` values at a time.
pub fn columns(tensors: &[CubeTensor], each: usize) -> usize {
    let largest = tensors.iter().map(len).max().unwrap_or(0);
    let cubes = largest.div_ceil(each * CUBE as usize);
    team(&tensors[0].client, cubes, 1)
}

pub fn grid(tensors: &[CubeTensor], each: usize) -> CubeCount {
    CubeCount::new_2d(columns(tensors, each) as u32, tensors.len() as u32)
}

/// This unit's first place in its tensor.
#[cube]
pub fn start() -> usize {
    (CUBE_POS_X * CUBE + UNIT_POS) as usize
}

/// From one of its places to the next.
#[cube]
pub fn stride() -> usize {
    (CUBE_COUNT_X * CUBE) as usize
}

/// A contiguous `x` that may be changed in place: a copy, if it is shared.
pub fn owned(x: CubeTensor) -> CubeTensor {
    into_contiguous(if x.can_mut() { x } else { x.copy() })
}

/// Up to six f32 `tensors` of one length, end to end, as `dtype`.
pub fn join(tensors: &[CubeTensor], dtype: DType) -> CubeTensor {
    let out = empty(&tensors[0], [tensors.len() * len(&tensors[0])], dtype);
    with_float!(F of out, launch!(
        join_list::<F>,
        &out.client,
        grid(tensors, 4),
        CUBE,
        list(tensors),
        buffer(&out)
    ));
    out
}

#[cube(launch_unchecked)]
fn join_list<F: Float>(parts: &Sequence<Box<[Quad]>>, out: &mut [Vector<F, Const<4>>]) {
    #[unroll]
    for i in 0..parts.len() {
        if CUBE_POS_Y as usize == i {
            let part = parts.index(i);
            for at in range_stepped(start(), part.len(), stride()) {
                out[i * part.len() + at] = Vector::cast_from(part[at]);
            }
        }
    }
}

/// `x` cut into tensors of this `shape`. They share its buffer where the device's alignment allows.
pub fn split(x: &CubeTensor, shape: impl Into<Shape>) -> Vec<CubeTensor> {
    let shape = shape.into();
    let flat = view(x, [len(x)]);
    let each = shape.num_elements();
    let ranges = (0..len(x) / each).map(|index| index * each..(index + 1) * each);
    let piece = |values| view(&slice(flat.clone(), &[values]), shape.clone());
    ranges.map(piece).collect()
}
