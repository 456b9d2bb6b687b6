//! A CUDA stream on which a library works on CubeCL's buffers, in order with CubeCL's kernels.
//!
//! CubeCL does not expose its own stream. Since CUDA 12.5 an event can stand for all work of a
//! context, and a context can wait for an event, so the two meet on the device and the host runs
//! ahead. With an older driver the host waits on both sides.

use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::StreamId;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::{BufferBinding, ServerStorage};
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};

type Server = <CudaRuntime as Runtime>::Server;
pub type Failure = Box<dyn Error + Send + Sync>;

type Enqueue = Box<dyn FnOnce(&CudaStream, &[u64]) -> Result<(), Failure> + Send>;

/// Work for the stream, and the buffers that it needs the addresses of.
pub struct Call(Vec<BufferBinding>, Enqueue);

impl Call {
    pub fn new(
        tensors: &[&CubeTensor],
        enqueue: impl FnOnce(&CudaStream, &[u64]) -> Result<(), Failure> + Send + 'static,
    ) -> Self {
        let bindings = tensors.iter().map(|x| x.handle.clone().binding());
        Self(bindings.collect(), Box::new(enqueue))
    }
}

/// CubeCL's thread takes launches 32 at a time. This gives it those so far, for a device that is idle.
pub fn hand_over(like: &CubeTensor) {
    if matches!(like.device, CubeDevice::Cuda(_)) {
        DeviceHandle::<Server>::new(like.client.service_id().device).flush_queue();
    }
}

pub struct SideStream {
    server: DeviceHandle<Server>,
    lane: Arc<Lane>,
}

struct Lane {
    stream: Arc<CudaStream>,
    /// Marks the work before the library's, and the library's own.
    events: Option<[CudaEvent; 2]>,
    /// The first failure that has not been reported.
    failure: Mutex<Option<Failure>>,
}

impl SideStream {
    /// On the primary context of device `index`, which is the one that CubeCL uses.
    pub fn new(index: usize, client: &Client) -> Result<Self, DriverError> {
        let context = CudaContext::new(index)?;
        let events = [context.new_event(None)?, context.new_event(None)?];
        Ok(Self {
            server: DeviceHandle::new(client.service_id().device),
            lane: Arc::new(Lane {
                stream: context.new_stream()?,
                events: dsv_compute::has_context_events().then_some(events),
                failure: Mutex::default(),
            }),
        })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.lane.stream
    }

    /// The `calls` run after all that this thread has launched, and before all that it launches later.
    ///
    /// They are made on CubeCL's thread, in turn with the launches. Waiting for that would cost more
    /// than a small product does, so a failure is the result of the next `submit`.
    pub fn submit(&self, calls: Vec<Call>) -> Result<(), Failure> {
        if let Some(failure) = self.lane.failure().take() {
            return Err(failure);
        }
        let lane = self.lane.clone();
        self.server.submit(move |server| {
            let run = || {
                let mut ready = Vec::new();
                for Call(bindings, enqueue) in calls {
                    let find = |binding| server.get_resource(binding, StreamId::current());
                    let held: Vec<_> = bindings.into_iter().map(find).collect::<Result<_, _>>()?;
                    ready.push((held, enqueue));
                }
                lane.in_order(|| {
                    ready.into_iter().try_for_each(|(held, enqueue)| {
                        let addresses = held.iter().map(|it| it.resource().ptr);
                        enqueue(&lane.stream, &Vec::from_iter(addresses))
                    })
                })
            };
            if let Err(failure) = run() {
                lane.failure().get_or_insert(failure);
            }
        });
        Ok(())
    }
}

impl Lane {
    fn failure(&self) -> MutexGuard<'_, Option<Failure>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn in_order(&self, enqueue: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        let context = self.stream.context();
        let Some([before, after]) = &self.events else {
            context.synchronize()?;
            enqueue()?;
            return Ok(self.stream.synchronize()?);
        };
        // SAFETY: the context and its event live as long as `self`.
        unsafe { sys::cuCtxRecordEvent(context.cu_ctx(), before.cu_event()) }.result()?;
        self.stream.wait(before)?;
        enqueue()?;
        after.record(&self.stream)?;
        // SAFETY: as above.
        Ok(unsafe { sys::cuCtxWaitEvent(context.cu_ctx(), after.cu_event()) }.result()?)
    }
}
