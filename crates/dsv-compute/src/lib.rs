//! What the attention kernels and the fused layers share.
//!
//! ```
//! use burn::tensor::Device;
//! use dsv_compute::{cpu, cube_device};
//!
//! assert!(cube_device(&Device::flex()).is_none());
//! let row = [1.0, 2.0, 3.0];
//! assert_eq!(cpu::vectorised(|| cpu::sum_of(&row, &row, |a, b| a * b)), 14.0);
//! ```

mod buffers;
pub mod check;
pub mod cpu;
mod host;
pub mod launch;
mod memory;
mod pinned;
pub mod ptx;
pub mod stream;
mod toolkit;

pub use buffers::{
    Buffers, cube_device, from_primitive, integers_from_primitive, lies_by_token, primitive,
    read_beside,
};
pub use host::{HostTensor, Transfer};
pub use memory::{ExactSizes, spare_memory};
pub use pinned::Pinned;
pub use toolkit::{cuda_versions, toolkit_version};

/// The kernels index elements, words and list entries with 32 bits.
pub const INDEX_LIMIT: u64 = u32::MAX as u64;
