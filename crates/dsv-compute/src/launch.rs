//! Allocating buffers and launching CubeCL kernels. Every tensor here is contiguous.

// `#[cube]` adds items that have no comments.
#![allow(missing_docs)]

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// Units in a cube, for the kernels that do not choose their own.
pub const CUBE: u32 = 256;

/// Four f32 values, which move in one instruction.
pub type Quad = Vector<f32, Const<4>>;

/// Launches `kernel` with `count` cubes of `units`, without bounds checks. The caller must have
/// allocated every buffer from the sizes that bound the kernel's indices and loops.
#[macro_export]
macro_rules! launch_unchecked {
    ($kernel:ident $(::<$($ty:ty),*>)?, $client:expr, $count:expr, $units:expr, $($arg:expr),* $(,)?) => {{
        let count = $count;
        let dim = CubeDim::new_1d($units);
        // SAFETY: see above.
        #[allow(clippy::macro_metavars_in_unsafe)]
        unsafe { $kernel::launch_unchecked$(::<$($ty),*>)?($client, count, dim, $($arg),*) };
    }};
}

/// Runs `$body` with `$F` as the element type of the f32 or bf16 tensor `$x`.
#[macro_export]
macro_rules! with_float {
    ($F:ident of $x:expr, $body:expr) => {
        if $x.dtype == burn::tensor::DType::BF16 {
            type $F = half::bf16;
            $body
        } else {
            type $F = f32;
            $body
        }
    };
}
pub use {launch_unchecked as launch, with_float};

/// Enough cubes of `units` for one unit an item. A few more may run.
pub fn cubes_for(client: &Client, items: usize, units: u32) -> CubeCount {
    cubecl::calculate_cube_count_elemwise(client, items, CubeDim::new_1d(units))
}

/// The device's multiprocessors, or a typical number where the runtime does not say.
pub fn multiprocessors(client: &Client) -> usize {
    let hardware = &client.properties().hardware;
    hardware.num_streaming_multiprocessors.unwrap_or(32) as usize
}

/// The number of elements.
pub fn len(x: &CubeTensor) -> usize {
    x.meta.shape().num_elements()
}

/// An unwritten tensor on the device of `like`.
pub fn empty(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    allocate(
        like.client.clone(),
        like.device.clone(),
        shape.into(),
        dtype,
    )
}

/// An unwritten tensor on `device`.
pub fn empty_on(device: &cubecl::Device, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    allocate(device.client(), device.clone(), shape.into(), dtype)
}

fn allocate(client: Client, device: cubecl::Device, shape: Shape, dtype: DType) -> CubeTensor {
    let handle = client.empty(shape.num_elements() * dtype.size());
    CubeTensor::new_contiguous(client, device, shape, handle, dtype)
}

/// `x` under another shape with as many elements.
pub fn view(x: &CubeTensor, shape: impl Into<Shape>) -> CubeTensor {
    let shape = shape.into();
    assert_eq!(shape.num_elements(), len(x), "a view's elements");
    let (client, device) = (x.client.clone(), x.device.clone());
    CubeTensor::new_contiguous(client, device, shape, x.handle.clone(), x.dtype)
}

/// A tensor of zeros of a 32-bit type, whose element count is a multiple of 4.
pub fn zeros(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    let out = empty(like, shape, dtype);
    let client = &like.client;
    let cubes = cubes_for(client, len(&out) / 4, CUBE);
    launch!(clear, client, cubes, CUBE, buffer(&out));
    out
}

#[cube(launch_unchecked)]
fn clear(out: &mut [Vector<u32, Const<4>>]) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = Vector::new(0u32);
    }
}

/// As integers, sizes keep their order, and NaN is the largest.
#[cube]
pub fn size_bits(x: f32) -> u32 {
    u32::reinterpret(x) & 0x7FFF_FFFFu32
}

/// `values` as a kernel's argument.
pub fn upload(client: &Client, values: &[u32]) -> BufferArg {
    let handle = client.create_from_slice(u32::as_bytes(values));
    // SAFETY: the buffer was just made from exactly that many elements.
    unsafe { BufferArg::from_raw_parts(handle, values.len()) }
}

/// A tensor's handle without the padding that Burn gives it on CUDA.
pub(crate) fn unpadded(tensor: &CubeTensor) -> cubecl::server::Handle {
    let bytes = (len(tensor) * tensor.dtype.size()) as u64;
    let padding = tensor.handle.size_in_used().saturating_sub(bytes);
    tensor.handle.clone().offset_end(padding)
}

/// A tensor as a kernel's argument. CubeCL takes a slice's `len()` from the size of its handle.
pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    // SAFETY: a contiguous tensor's buffer holds that many elements.
    unsafe { BufferArg::from_raw_parts(unpadded(tensor), len(tensor)) }
}

/// Several tensors as one argument.
pub fn list<'a, T: LaunchArg<RuntimeArg = BufferArg>>(
    tensors: impl IntoIterator<Item = &'a CubeTensor>,
) -> SequenceArg<T> {
    tensors.into_iter().map(buffer).collect()
}
