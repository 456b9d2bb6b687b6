//! What sparse attention needs of a device's memory, and what the device has left.

use std::marker::PhantomData;

use burn::tensor::Device;
use cubecl::MemoryAllocationMode;
use cubecl::client::Client;

use crate::{Density, Pattern, Unit, cube_device};

/// Bytes that this process has not taken of the device's memory, where the device says how much it has.
#[doc(hidden)]
pub fn spare_memory(device: &Device) -> Option<u64> {
    let total = cube_device(device)?
        .client()
        .properties()
        .memory
        .max_memory()?;
    let usage = device.clone().without_autodiff().memory_pool_usage();
    Some(total.saturating_sub(usage.map_or(0, |usage| usage.bytes_in_use)))
}

/// While it lives, each tensor that this thread makes on a GPU gets a buffer of its own size, which
/// is later used again for that size alone. CubeCL's usual pool searches all of its tensors on every
/// allocation, which takes longer than the small kernels of a step do.
#[doc(hidden)]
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

impl Pattern {
    /// An upper estimate of the bytes that sparse attention needs on a GPU beyond what dense
    /// attention does, for `[batch, heads, queries, keys]`.
    #[doc(hidden)]
    pub fn working_bytes(self, sizes: [usize; 4], head_dim: usize, density: Density) -> u64 {
        let [batch, heads, queries, keys] = sizes;
        let bitmap = self.groups(queries) * self.words(keys);
        let lists = 2 * self.groups(queries) * self.units_within(density, keys);
        // Single keys sum dK and dV in f32; the tail adds its share to a copy of them.
        let copies = usize::from(self.tail()) + if self.unit() == Unit::Key { 2 } else { 0 };
        let means = 4 * self.runs(keys) * head_dim;
        4 * (batch * heads) as u64 * (bitmap + lists + copies * keys * head_dim + means) as u64
    }
}
