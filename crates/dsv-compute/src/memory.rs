//! What a device's memory has left, and how it is handed out.

use std::marker::PhantomData;

use burn::tensor::Device;
use cubecl::MemoryAllocationMode;
use cubecl::client::Client;
use cudarc::driver::CudaContext;

use crate::buffers::cube_device;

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
