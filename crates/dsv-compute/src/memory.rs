//! What a device's memory has left, and how it is handed out.

use std::marker::PhantomData;

use burn::tensor::{Device, Tensor, TensorData};
use burn_cubecl::kernel::into_contiguous;
use cubecl::MemoryAllocationMode;
use cubecl::client::Client;
use cudarc::driver::CudaContext;

use crate::buffers::{cube_device, primitive};

/// Bytes that this process can still take of a CUDA device, beside what other programs hold there.
/// Other devices do not tell.
pub fn spare_memory(device: &Device) -> Option<u64> {
    let cubecl::Device::Cuda(cuda) = cube_device(device)? else {
        return None;
    };
    let (free, _) = CudaContext::new(cuda.index).ok()?.mem_get_info().ok()?;
    let usage = device.clone().without_autodiff().memory_pool_usage();
    Some(free as u64 + usage.map_or(0, |it| it.bytes_reserved.saturating_sub(it.bytes_in_use)))
}

/// The values of `x` on the host, with no hold on its buffer, which Burn's own lazy read keeps. From
/// CUDA they arrive in pinned memory, and go back from there without another copy.
pub fn offload<const D: usize>(x: Tensor<D>) -> Result<TensorData, String> {
    let (shape, dtype) = (x.shape(), x.dtype());
    let Some(cubecl::Device::Cuda(_)) = cube_device(&x.device()) else {
        let data = x.try_into_data().map_err(|error| error.to_string())?;
        return Ok(TensorData::from_bytes_vec(
            data.as_bytes().to_vec(),
            shape,
            dtype,
        ));
    };
    let flat = into_contiguous(primitive(x.reshape([-1])));
    let bytes = flat.client.read_one(crate::launch::unpadded(&flat));
    Ok(TensorData::from_bytes(
        bytes.map_err(|error| error.to_string())?,
        shape,
        dtype,
    ))
}

/// While it lives, each tensor that this thread makes on a GPU gets a buffer of its own size, which
/// is later used again for that size alone. CubeCL's usual pool searches all of its tensors on every
/// allocation, which takes longer than the small kernels of a step do.
pub struct ExactSizes(Client, PhantomData<*const ()>);

impl ExactSizes {
    /// `None` on the CPU.
    pub fn begin(device: &Device) -> Option<Self> {
        let client = cube_device(device)?.client();
        // SAFETY: modes nest, and the same thread ends this one when the value is dropped.
        unsafe { client.allocation_mode(MemoryAllocationMode::Persistent) };
        Some(Self(client, PhantomData))
    }
}

impl Drop for ExactSizes {
    fn drop(&mut self) {
        // SAFETY: this ends the mode that `begin` started.
        unsafe { self.0.allocation_mode(MemoryAllocationMode::Auto) };
    }
}
