//! Which implementation of the kernels a device runs.

use std::fmt;

use burn::tensor::{DType, Device};
use dsv_compute::cube_device;

/// One implementation of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KernelPath {
    /// Threaded and blocked, for Burn's `flex` device; f32.
    Cpu,
    /// CubeCL without special instructions, for wgpu and CUDA; f32.
    Portable,
    /// CubeCL on tensor cores through `mma`, for Ampere and later; bf16.
    Mma,
    /// CubeCL on tensor cores through `wgmma`, for Hopper; bf16. It hands groups of 32 and head
    /// dimensions over 128 to [`Mma`](Self::Mma).
    Hopper,
}

impl KernelPath {
    /// Every path that `device` can run, the fastest first.
    pub fn available(device: &Device) -> &'static [Self] {
        let Some(cube) = cube_device(device) else {
            return &[Self::Cpu];
        };
        let client = cube.client();
        let target = client
            .properties()
            .identity
            .fingerprint
            .strip_prefix("ptx_sm");
        match target.and_then(|version| version.parse::<u32>().ok()) {
            Some(90) => &[Self::Hopper, Self::Mma, Self::Portable],
            Some(80..) => &[Self::Mma, Self::Portable],
            _ => &[Self::Portable],
        }
    }

    /// The fastest path of `device`. Tensors of its [`dtype`](Self::dtype) take it.
    pub fn fastest(device: &Device) -> Self {
        Self::available(device)[0]
    }

    /// The type that this path computes in.
    pub fn dtype(self) -> DType {
        match self {
            Self::Cpu | Self::Portable => DType::F32,
            Self::Mma | Self::Hopper => DType::BF16,
        }
    }

    /// The fastest path that loses none of `dtype`'s precision, or else the f32 one.
    pub(crate) fn for_tensors(device: &Device, dtype: DType) -> Self {
        let paths = Self::available(device);
        if paths[0].dtype() == dtype {
            paths[0]
        } else {
            paths[paths.len() - 1]
        }
    }

    /// The path that does the work for this size of group and head dimension.
    pub(crate) fn serving(self, group: usize, head_dim: usize) -> Self {
        match self {
            Self::Hopper if group < 64 || head_dim > 128 => Self::Mma,
            path => path,
        }
    }

    /// The head dimension that this path's kernels take; smaller ones are padded with zeros.
    pub(crate) fn padded(self, head_dim: usize) -> usize {
        match self {
            Self::Cpu => head_dim,
            Self::Portable => head_dim.next_multiple_of(4),
            Self::Mma if head_dim > 128 => head_dim.next_multiple_of(64),
            Self::Mma => head_dim.next_multiple_of(32),
            Self::Hopper => head_dim.next_multiple_of(32).max(64),
        }
    }
}

impl fmt::Display for KernelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu (f32)",
            Self::Portable => "portable CubeCL (f32)",
            Self::Mma => "tensor cores, mma (bf16)",
            Self::Hopper => "tensor cores, wgmma (bf16)",
        })
    }
}
