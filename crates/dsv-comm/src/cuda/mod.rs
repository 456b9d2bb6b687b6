//! Tensors between GPUs without a stop in host memory.
//!
//! An exchange runs on a stream of its own, beside later kernels, and is ordered with them on the device.

mod communicator;
mod counters;
mod exchanges;
mod ipc;
mod library;
mod progress;
mod sharing;
mod timeline;
mod windows;

use std::fmt::Debug;
use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{Device, Tensor};
use burn_cubecl::kernel::into_contiguous;
use dsv_compute::stream::{KernelStreams, Server};

use exchanges::Exchanges;
pub(crate) use timeline::Timeline;
pub use timeline::{Activity, Span};
use windows::Buffer;

use crate::transport::{Collective, Exchange, Transfer, Transport};
use crate::{Error, World};

/// What carries tensors between GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CudaTransport {
    /// NCCL's collectives, sends and receives.
    #[default]
    Nccl,
    /// Within a host, tensors are pulled by the copy engines, which leaves the multiprocessors to
    /// the kernels. NCCL carries what goes between hosts.
    CopyEngine,
}

impl World {
    /// Sends tensors from GPU to GPU from now on. All ranks call it, each a process with its CUDA
    /// `device`. End with a [`barrier`](crate::Group::barrier), since leaving cuts off
    /// what NCCL still has to deliver.
    ///
    /// Ranks that share a GPU each need an `NCCL_HOSTID` of their own, which [`spawn`](Self::spawn)
    /// gives them. Without one, tensors go on travelling through host memory.
    pub fn use_cuda(&self, device: &Device, transport: CudaTransport) -> Result<(), Error> {
        self.agree(&format!("transport = {transport:?}"))?;
        let open = || {
            let device = device.clone().without_autodiff();
            let DispatchDevice::Cube(cubecl::Device::Cuda(gpu)) = device.as_dispatch() else {
                return Err(Error::Invalid("NCCL needs a CUDA device".into()));
            };
            let client = cubecl::Device::Cuda(gpu.clone()).client();
            let kernels =
                KernelStreams::of(gpu.index, &client).map_err(failed("opening the GPU"))?;
            if !self.suits_nccl(&device)? {
                return Ok(None);
            }
            let exchanges = Exchanges::new(self, kernels, transport)?;
            Ok(Some(Cuda(Arc::new(exchanges))))
        };
        if let Some(cuda) = open().inspect_err(|error| self.abort(error))? {
            *self.transport() = Box::new(cuda);
        }
        Ok(())
    }
}

fn failed<E: Debug>(doing: &'static str) -> impl Fn(E) -> Error {
    move |error| Error::Device(format!("{doing}: {error:?}"))
}

struct Cuda(Arc<Exchanges>);

impl Transport for Cuda {
    fn start(&self, exchange: Exchange) -> Result<Transfer, Error> {
        let (mut lists, mut received) = ([Vec::new(), Vec::new()], Vec::new());
        for (peer, tensor) in exchange.sends {
            lists[0].push((peer, pin(tensor)?));
        }
        for (peer, len) in exchange.receives {
            let tensor = Tensor::empty([len], exchange.form.options());
            lists[1].push((peer, pin(tensor.clone())?));
            received.push(tensor);
        }
        let flight = self.0.send_and_receive(lists)?;
        Ok(Box::new(move || flight.wait().map(|()| received)))
    }

    fn waits(&self) -> bool {
        self.0.host_waits
    }

    fn collective(
        &self,
        collective: Collective,
        x: &Tensor<1>,
        len: usize,
    ) -> Option<Result<Transfer, Error>> {
        let start = || -> Result<Transfer, Error> {
            let result = Tensor::empty([len], (&x.device(), x.dtype()));
            let flight = self
                .0
                .collective(collective, [pin(x.clone())?, pin(result.clone())?])?;
            Ok(Box::new(move || flight.wait().map(|()| vec![result])))
        };
        self.0.uses_nccl.then(start)
    }

    fn drain(&self) -> Result<(), Error> {
        self.0.drain()
    }
}

/// The tensor's memory, which is neither freed, moved nor changed in place while the result lives.
fn pin(tensor: Tensor<1>) -> Result<Buffer, Error> {
    let len = tensor.dims()[0] * tensor.dtype().size();
    let device = tensor.device().without_autodiff();
    if !matches!(
        device.as_dispatch(),
        DispatchDevice::Cube(cubecl::Device::Cuda(_))
    ) {
        return Err(Error::Invalid(
            "a tensor to exchange is not on the GPU".into(),
        ));
    }
    let tensor = into_contiguous(dsv_compute::primitive(tensor));
    let held = tensor.client.get_resource::<Server>(tensor.handle.clone());
    let held = held.map_err(failed("finding a tensor's memory"))?;
    Ok(Buffer {
        address: held.resource().ptr,
        len,
        _owner: Box::new((tensor, held)),
    })
}
