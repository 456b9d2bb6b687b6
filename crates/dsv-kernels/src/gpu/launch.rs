//! Allocating buffers and launching kernels.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// Units in a cube, for the kernels that do not choose their own.
pub const CUBE: u32 = 256;

/// Launches `kernel` with `count` cubes of `units`, without bounds checks. The offline compilation
/// test collects the kernel instead.
macro_rules! launch {
    ($kernel:ident $(::<$($ty:ty),*>)?, $client:expr, $count:expr, $units:expr, $($arg:expr),* $(,)?) => {
        'launch: {
            let (count, dim) = ($count, CubeDim::new_1d($units));
            #[cfg(test)]
            if let Some((device, target)) = crate::gpu::offline::target() {
                let kernel = $kernel::create_dummy_kernel$(::<$($ty),*>)?(device, target, count, dim, $($arg),*);
                crate::gpu::offline::collect(&kernel);
                break 'launch;
            }
            // SAFETY: every buffer is allocated from the same validated sizes that bound the
            // kernel's indices and loops.
            unsafe { $kernel::launch_unchecked$(::<$($ty),*>)?($client, count, dim, $($arg),*) };
            break 'launch;
        }
    };
}
pub(crate) use launch;

/// Enough cubes of `units` for one unit an item. A few more may run.
pub fn cubes_for(client: &Client, items: usize, units: u32) -> CubeCount {
    cubecl::calculate_cube_count_elemwise(client, items, CubeDim::new_1d(units))
}

/// The device's multiprocessors, or a typical number where the runtime does not say.
pub fn multiprocessors(client: &Client) -> usize {
    client
        .properties()
        .hardware
        .num_streaming_multiprocessors
        .unwrap_or(32) as usize
}

/// Bytes of shared memory for one cube. The offline compilation test has its target's.
pub fn shared_limit(client: &Client) -> usize {
    #[cfg(test)]
    if let Some((device, _)) = super::offline::target() {
        return device.hardware.max_shared_memory_size;
    }
    client.properties().hardware.max_shared_memory_size
}

/// An unwritten contiguous tensor on the device of `like`.
pub fn empty<const D: usize>(like: &CubeTensor, shape: [usize; D], dtype: DType) -> CubeTensor {
    let handle = like
        .client
        .empty(shape.iter().product::<usize>() * dtype.size());
    CubeTensor::new_contiguous(
        like.client.clone(),
        like.device.clone(),
        Shape::new(shape),
        handle,
        dtype,
    )
}

/// A tensor of zeros of a 32-bit type, whose element count is a multiple of 4.
pub fn zeros<const D: usize>(like: &CubeTensor, shape: [usize; D], dtype: DType) -> CubeTensor {
    let out = empty(like, shape, dtype);
    let quads = shape.iter().product::<usize>() / 4;
    launch!(
        clear,
        &like.client,
        cubes_for(&like.client, quads, CUBE),
        CUBE,
        buffer(&out),
        quads as u32
    );
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn clear(out: &mut [Vector<u32, Const<4>>], len: u32) {
    if ABSOLUTE_POS < len as usize {
        out[ABSOLUTE_POS] = Vector::new(0u32);
    }
}

pub fn upload(client: &Client, values: &[u32]) -> BufferArg {
    let handle = client.create_from_slice(u32::as_bytes(values));
    // SAFETY: the buffer was just made from exactly that many elements.
    unsafe { BufferArg::from_raw_parts(handle, values.len()) }
}

pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    tensor.clone().into_buffer_arg()
}
