//! A CUDA stream on which a library works on CubeCL's buffers, in order with CubeCL's kernels.
//!
//! CubeCL does not expose its own stream. Since CUDA 12.5 an event can stand for all work of a
//! context, and a context can wait for an event, so the two meet on the device and the host runs
//! ahead. With an older driver the host waits on both sides.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};

const CONTEXT_EVENTS_SINCE: i32 = 12_050;

pub struct SideStream {
    stream: Arc<CudaStream>,
    /// Marks the work before the library's, and the library's own.
    events: Option<[CudaEvent; 2]>,
}

impl SideStream {
    /// On the primary context of device `index`, which is the one that CubeCL uses.
    pub fn new(index: usize) -> Result<Self, DriverError> {
        let (context, mut version) = (CudaContext::new(index)?, 0);
        // SAFETY: the call writes one integer.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
        let events = [context.new_event(None)?, context.new_event(None)?];
        Ok(Self {
            stream: context.new_stream()?,
            events: (version >= CONTEXT_EVENTS_SINCE).then_some(events),
        })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Gives `enqueue` the addresses of `tensors`. What it puts on the stream runs after all that
    /// this thread has launched, and before all that it launches later.
    pub fn run<T>(
        &self,
        tensors: &[&CubeTensor],
        enqueue: impl FnOnce(&[u64]) -> T,
    ) -> Result<T, Box<dyn std::error::Error>> {
        type Server = <CudaRuntime as Runtime>::Server;
        // Each call returns once CubeCL has handed its earlier launches to the driver.
        let held = tensors
            .iter()
            .map(|x| x.client.get_resource::<Server>(x.handle.clone()));
        let held = held.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = held.iter().map(|it| it.resource().ptr).collect();
        let context = self.stream.context();
        context.bind_to_thread()?;
        let Some([before, after]) = &self.events else {
            context.synchronize()?;
            let result = enqueue(&addresses);
            self.stream.synchronize()?;
            return Ok(result);
        };
        // SAFETY: the context and its event live as long as `self`.
        unsafe { sys::cuCtxRecordEvent(context.cu_ctx(), before.cu_event()) }.result()?;
        self.stream.wait(before)?;
        let result = enqueue(&addresses);
        after.record(&self.stream)?;
        // SAFETY: as above.
        unsafe { sys::cuCtxWaitEvent(context.cu_ctx(), after.cu_event()) }.result()?;
        Ok(result)
    }
}
