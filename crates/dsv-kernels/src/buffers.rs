//! The CubeCL device and buffer behind Burn's, with or without Burn's fusion.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchDevice};
use burn::tensor::{Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend};

/// A backend whose tensors are CubeCL's, or stand for them.
#[diagnostic::on_unimplemented(
    message = "Burn's fusion is on: add `features = [\"fusion\"]` to each `dsv-*` dependency"
)]
pub(crate) trait Buffers: Backend {
    fn into_buffer(tensor: FloatTensor<Self>) -> CubeTensor;

    fn from_buffer(buffer: CubeTensor) -> FloatTensor<Self>;
}

impl Buffers for CubeBackend {
    fn into_buffer(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn from_buffer(buffer: CubeTensor) -> CubeTensor {
        buffer
    }
}

/// `None` on the CPU.
#[doc(hidden)]
pub fn cube_device(device: &Device) -> Option<cubecl::Device> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cube) => Some(cube.clone()),
        _ => None,
    }
}

/// Panics unless the tensor is on a CubeCL device. Under fusion, what computes it is launched first.
pub fn primitive(tensor: Tensor<1>) -> CubeTensor {
    let inner = tensor.inner().try_into_primitive::<Cube>();
    <Cube as Buffers>::into_buffer(inner.expect("the tensor is on a CubeCL device"))
}

pub(crate) fn from_primitive(buffer: CubeTensor) -> Tensor<1> {
    Tensor::from_primitive::<Cube>(<Cube as Buffers>::from_buffer(buffer))
}
