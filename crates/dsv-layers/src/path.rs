//! Which form of the layers a tensor gets.

use std::fmt;

use burn::tensor::{DType, Device, Tensor};
use cubecl::ir::{ElemType, FloatKind};
use dsv_compute::{INDEX_LIMIT, cube_device};

use crate::gpu::has_cublaslt;

/// Two sums for each batch item are one axis of a launch grid.
const BATCH_LIMIT: usize = u16::MAX as usize / 2;

/// How a device computes these layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerPath {
    /// Fused loops, with Burn's matrix product and optimiser steps.
    Cpu,
    /// Fused kernels, with Burn's matrix product.
    Fused,
    /// Fused kernels, with cuBLASLt's matrix product.
    CublasLt,
}

impl LayerPath {
    /// The path of `device`.
    pub fn of(device: &Device) -> Self {
        match cube_device(device) {
            None => Self::Cpu,
            Some(cube) if has_cublaslt(&cube) => Self::CublasLt,
            Some(_) => Self::Fused,
        }
    }
}

impl fmt::Display for LayerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "fused loops",
            Self::Fused => "fused kernels, without cuBLASLt",
            Self::CublasLt => "fused kernels and cuBLASLt",
        })
    }
}

/// Whether `device` multiplies in FP8, as NVIDIA's cards do from Ada and Hopper on.
pub fn has_fp8(device: &Device) -> bool {
    let e4m3 = ElemType::Float(FloatKind::E4M3);
    cube_device(device).is_some_and(|cube| {
        let client = cube.client();
        has_cublaslt(&cube)
            && client
                .features()
                .matmul
                .mma
                .iter()
                .any(|it| it.a_type == e4m3)
    })
}

pub fn on_gpu<const D: usize>(x: &Tensor<D>) -> bool {
    cube_device(&x.device()).is_some()
}

/// Whether the fused layers take `x`. They move 4 values at a time, in runs of `run`.
pub fn fused<const D: usize>(x: &Tensor<D>, run: usize) -> bool {
    let dims = x.dims();
    let quads = dims.iter().product::<usize>() as u64 / 4;
    (x.dtype() == DType::F32 || x.dtype() == DType::BF16 && on_gpu(x))
        && run.is_multiple_of(4)
        && (1..=INDEX_LIMIT / 2).contains(&quads)
        && dims[0] <= BATCH_LIMIT
}

/// Whether the optimisers' kernels take these parameters, which are on one device.
pub fn fused_parameters(tensors: &[Tensor<1>]) -> bool {
    let fits = |x: &Tensor<1>| {
        x.dtype() == DType::F32 && (1..=INDEX_LIMIT / 2).contains(&(x.dims()[0] as u64))
    };
    tensors.first().is_some_and(on_gpu) && tensors.iter().all(fits)
}
