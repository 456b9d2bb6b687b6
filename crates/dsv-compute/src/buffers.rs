//! The CubeCL device and buffer behind Burn's, with or without Burn's fusion.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchDevice};
use burn::tensor::{Device, Int, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use cubecl::device_handle::DeviceHandle;
use cubecl::future::block_on;

use crate::launch::unpadded;
use crate::stream::Server;

/// A backend whose tensors are CubeCL's, or stand for them.
#[diagnostic::on_unimplemented(
    message = "Burn's fusion is on: add `features = [\"fusion\"]` to each `dsv-*` dependency"
)]
pub trait Buffers: Backend {
    /// Under fusion, what computes the tensor is launched first.
    fn into_buffer(tensor: FloatTensor<Self>) -> CubeTensor;

    /// The tensor that owns `buffer`.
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

#[cfg(feature = "fusion")]
impl Buffers for Cube {
    fn into_buffer(tensor: FloatTensor<Self>) -> CubeTensor {
        let client = tensor.client.clone();
        client.resolve_tensor_float::<CubeBackend>(tensor)
    }

    fn from_buffer(buffer: CubeTensor) -> FloatTensor<Self> {
        use burn::backend::TensorMetadata;
        use burn::backend::fusion::custom::{OperationIr, OperationOutput, StreamId};
        use burn::backend::fusion::{NoOp, get_client};
        use burn::backend::ir::{BackendIr, InitOperationIr};

        let client = get_client::<CubeBackend>(&buffer.device);
        let shape = buffer.shape();
        let dtype = buffer.dtype;
        let handle = CubeBackend::float_tensor_handle(buffer);
        let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
        let nothing = NoOp::<CubeBackend>::new();
        let results = client.register(StreamId::current(), OperationIr::Init(init), nothing);
        results.output()
    }
}

/// `None` on the CPU.
pub fn cube_device(device: &Device) -> Option<cubecl::Device> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cube) => Some(cube.clone()),
        _ => None,
    }
}

/// Panics unless the tensor is on a CubeCL device.
pub fn primitive(tensor: Tensor<1>) -> CubeTensor {
    buffer_of(tensor)
}

fn buffer_of<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    let inner = tensor.inner().try_into_primitive::<Cube>();
    <Cube as Buffers>::into_buffer(inner.expect("the tensor is on a CubeCL device"))
}

/// Whether `[batch, heads, tokens, width]` lies on a CubeCL device with each token's heads together.
pub fn lies_by_token(x: &Tensor<4>) -> bool {
    cube_device(&x.device()).is_some() && {
        let buffer = buffer_of(x.clone());
        buffer.meta.strides()[1] < buffer.meta.strides()[2]
    }
}

/// Undoes [`primitive`].
pub fn from_primitive(buffer: CubeTensor) -> Tensor<1> {
    Tensor::from_primitive::<Cube>(<Cube as Buffers>::from_buffer(buffer))
}

/// As [`from_primitive`], for a buffer of integers.
pub fn integers_from_primitive(buffer: CubeTensor) -> Tensor<1, Int> {
    Tensor::from_primitive::<Cube>(<Cube as Buffers>::from_buffer(buffer))
}

/// The f32 `values`, and the result of `meanwhile`. The host does not wait for what that launches.
pub fn read_beside<T>(
    values: Tensor<1>,
    meanwhile: impl FnOnce() -> T,
) -> (Result<Vec<f32>, String>, T) {
    if cube_device(&values.device()).is_none() {
        let values = values.try_into_vec_as();
        return (values.map_err(|error| error.to_string()), meanwhile());
    }
    let buffer = into_contiguous(primitive(values));
    let reading = buffer.client.read_async(vec![unpadded(&buffer)]);
    let result = meanwhile();
    // CubeCL's thread would hold the last launches until it has 32.
    if let CubeDevice::Cuda(_) = buffer.device {
        DeviceHandle::<Server>::new(buffer.client.service_id().device).flush_queue();
    }
    let floats =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| f32::from_ne_bytes(it)));
    let values = block_on(reading).map(|bytes| floats(&bytes[0]));
    (values.map_err(|error| error.to_string()), result)
}
