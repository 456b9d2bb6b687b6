//! What sparse attention needs of a device's memory, and what the device has left.

use burn::backend::DispatchDevice;
use burn::tensor::Device;

use crate::{Density, Pattern, Unit};

/// Bytes that this process has not taken of the device's memory, where the device says how much it has.
#[doc(hidden)]
pub fn spare_memory(device: &Device) -> Option<u64> {
    let device = device.clone().without_autodiff();
    let DispatchDevice::Cube(cube) = device.as_dispatch() else {
        return None;
    };
    let total = cube.client().properties().memory.max_memory()?;
    Some(
        total.saturating_sub(
            device
                .memory_pool_usage()
                .map_or(0, |usage| usage.bytes_in_use),
        ),
    )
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
