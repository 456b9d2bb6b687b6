//! What sparse attention needs of a device's memory.

use crate::{Density, Pattern, Unit};

impl Pattern {
    /// An upper estimate of the bytes that sparse attention needs on a GPU beyond what dense
    /// attention does, for `[batch, heads, queries, keys]`.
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
