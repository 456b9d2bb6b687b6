//! Tensors that wait in the host's memory. With CUDA that memory is pinned, and they travel on a
//! stream of their own while kernels run.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex};

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};

use crate::buffers::{cube_device, from_primitive, integers_from_primitive, primitive};
use crate::launch::empty_on;
use crate::pinned::Pinned;
use crate::stream::{Failure, KernelStreams, locked};

/// A copy under way. The kernels that this thread launches after dropping it wait for it.
pub struct Transfer {
    streams: Arc<KernelStreams>,
    done: Arc<CudaEvent>,
    tensor: CubeTensor,
    host: Arc<Pinned>,
}

/// The stream for a device's copies, which run in the order in which they begin.
fn copy_stream(context: &Arc<CudaContext>) -> Result<Arc<CudaStream>, Failure> {
    static ALL: LazyLock<Mutex<HashMap<usize, Arc<CudaStream>>>> = LazyLock::new(Mutex::default);
    Ok(match locked(&ALL).entry(context.ordinal()) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => new.insert(context.new_stream()?).clone(),
    })
}

impl Transfer {
    /// It starts once the kernels so far have ended, since they may use the tensor's memory.
    fn begin(
        streams: &Arc<KernelStreams>,
        tensor: CubeTensor,
        host: &Arc<Pinned>,
        to_host: bool,
    ) -> Result<Self, Failure> {
        let side = copy_stream(streams.context())?;
        let done = Arc::new(streams.context().new_event(None)?);
        let bytes = crate::launch::len(&tensor) * tensor.dtype.size();
        let (event, pinned) = (done.clone(), host.clone());
        streams.submit(vec![tensor.handle.clone().binding()], move |stream, at| {
            let (address, raw) = (pinned.address() as _, side.cu_stream());
            // SAFETY: both ends have that many bytes, and the transfer holds them until later
            // kernels are ordered behind the copy.
            unsafe {
                result::event::record(event.cu_event(), stream)?;
                side.wait(&event)?;
                match to_host {
                    true => sys::cuMemcpyDtoHAsync_v2(address, at[0], bytes, raw),
                    false => sys::cuMemcpyHtoDAsync_v2(at[0], address, bytes, raw),
                }
                .result()?;
            }
            Ok(event.record(&side)?)
        })?;
        Ok(Self {
            streams: streams.clone(),
            done,
            tensor,
            host: host.clone(),
        })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let (done, host) = (self.done.clone(), self.host.clone());
        let held = vec![self.tensor.handle.clone().binding()];
        // A device that has failed says so again when a result is read.
        let _ = self.streams.submit(held, move |stream, _| {
            let _held = host;
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // SAFETY: the stream is CubeCL's, and the event is alive.
            Ok(unsafe { result::stream::wait_event(stream, done.cu_event(), flags) }?)
        });
    }
}

#[derive(Clone)]
enum Values {
    Plain(TensorData),
    /// With the number of values and their type.
    Pinned(Arc<KernelStreams>, Arc<Pinned>, usize, DType),
}

/// A flat tensor on the host, and the device that it is for.
pub struct HostTensor {
    values: Values,
    device: Device,
    arriving: Option<Transfer>,
}

/// A clone shares the values, and makes its own way to the device.
impl Clone for HostTensor {
    fn clone(&self) -> Self {
        Self::of(self.values.clone(), &self.device)
    }
}

fn cuda_streams(device: &Device) -> Result<Option<Arc<KernelStreams>>, Failure> {
    let Some(ref cube @ cubecl::Device::Cuda(ref cuda)) = cube_device(device) else {
        return Ok(None);
    };
    KernelStreams::of(cuda.index, &cube.client()).map(Some)
}

impl HostTensor {
    /// For many uploads of the flat `data`.
    pub fn new(data: TensorData, device: &Device) -> Result<Self, Failure> {
        let Some(streams) = cuda_streams(device)? else {
            let (bytes, shape, dtype) = data.into_parts();
            let shared = TensorData::from_bytes(bytes.shared(), shape, dtype);
            return Ok(Self::of(Values::Plain(shared), device));
        };
        let bytes = data.as_bytes();
        let pinned = Pinned::new(bytes.len(), streams.context())?;
        // SAFETY: the memory is new, and has that many bytes.
        unsafe { bytes.as_ptr().copy_to(pinned.address() as _, bytes.len()) };
        let values = Values::Pinned(streams, pinned, data.num_elements(), data.dtype());
        Ok(Self::of(values, device))
    }

    /// The values of `x`. Only the transfer, if there is one, holds on to its buffer.
    pub fn offload(x: Tensor<1>) -> Result<(Self, Option<Transfer>), Failure> {
        let ([len], dtype, device) = (x.dims(), x.dtype(), x.device());
        let Some(streams) = cuda_streams(&device)? else {
            // Burn's own read is lazy, and keeps the buffer.
            let bytes = x.try_into_data()?.as_bytes().to_vec();
            let data = TensorData::from_bytes_vec(bytes, [len], dtype);
            return Ok((Self::of(Values::Plain(data), &device), None));
        };
        let pinned = Pinned::reused(len * dtype.size(), streams.context())?;
        let transfer = Transfer::begin(&streams, into_contiguous(primitive(x)), &pinned, true)?;
        let values = Values::Pinned(streams, pinned, len, dtype);
        Ok((Self::of(values, &device), Some(transfer)))
    }

    fn of(values: Values, device: &Device) -> Self {
        Self {
            values,
            device: device.clone(),
            arriving: None,
        }
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        match &self.values {
            Values::Plain(data) => data.dtype(),
            Values::Pinned(.., dtype) => *dtype,
        }
    }

    /// With CUDA the values set out now, and travel under the kernels that are launched next.
    pub fn prefetch(&mut self) -> Result<(), Failure> {
        if let (Values::Pinned(streams, pinned, len, dtype), None) = (&self.values, &self.arriving)
        {
            let cube = cube_device(&self.device).expect("it is a CUDA device");
            let tensor = empty_on(&cube, [*len], *dtype);
            self.arriving = Some(Transfer::begin(streams, tensor, pinned, false)?);
        }
        Ok(())
    }

    /// On the device, where the values are floats.
    pub fn into_floats(self) -> Result<Tensor<1>, Failure> {
        let place = (&self.device, self.dtype());
        match self.values {
            Values::Plain(data) => Ok(Tensor::from_data(data, place)),
            _ => self.arrived().map(from_primitive),
        }
    }

    /// On the device, where the values are integers.
    pub fn into_integers(self) -> Result<Tensor<1, Int>, Failure> {
        let place = (&self.device, self.dtype());
        match self.values {
            Values::Plain(data) => Ok(Tensor::from_data(data, place)),
            _ => self.arrived().map(integers_from_primitive),
        }
    }

    fn arrived(mut self) -> Result<CubeTensor, Failure> {
        self.prefetch()?;
        Ok(self.arriving.expect("pinned values travel").tensor.clone())
    }
}
