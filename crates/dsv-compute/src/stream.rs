//! CubeCL's CUDA streams, on which libraries and copies take their turn among the kernels.
//!
//! CubeCL gives each thread a stream, and shows its handle only in the server's `Debug` text. With a
//! release whose text differs, work goes to the null stream, and the host waits on both sides of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use burn::tensor::StreamId;
use cubecl::client::Client;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::{BufferBinding, Server as _, ServerStorage};
use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstream;

/// What runs CubeCL's work on a CUDA device.
pub type Server = <CudaRuntime as Runtime>::Server;
/// What a library or the driver reported.
pub type Failure = Box<dyn Error + Send + Sync>;

/// Precedes the hexadecimal handle of each stream, in the order of their slots.
const HANDLE_LEAD: &str = "StreamWrapper { stream: Stream { sys: 0x";

/// Those of one device.
pub struct KernelStreams {
    server: DeviceHandle<Server>,
    context: Arc<CudaContext>,
    /// For each thread that has asked.
    handles: Mutex<HashMap<u64, Option<usize>>>,
    /// The first failure that has not been reported.
    failure: Mutex<Option<Failure>>,
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl KernelStreams {
    /// Those of CUDA's device `index`, which `client` reaches.
    pub fn of(index: usize, client: &Client) -> Result<Arc<Self>, Failure> {
        static ALL: LazyLock<Mutex<HashMap<usize, Arc<KernelStreams>>>> =
            LazyLock::new(Mutex::default);
        Ok(match locked(&ALL).entry(index) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => Arc::clone(new.insert(Arc::new(Self {
                server: DeviceHandle::new(client.service_id().device),
                context: CudaContext::new(index)?,
                handles: Mutex::default(),
                failure: Mutex::default(),
            }))),
        })
    }

    /// The device's primary context, which is the one that CubeCL uses.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Gives `work` this thread's stream and the addresses of the `buffers`, after all that the
    /// thread has launched and before all that it launches later.
    ///
    /// It runs on CubeCL's thread. Waiting for that would cost more than a small product does, so a
    /// failure is the result of the next call.
    pub fn submit(
        self: &Arc<Self>,
        buffers: Vec<BufferBinding>,
        work: impl FnOnce(CUstream, &[u64]) -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        let earlier = locked(&self.failure).take();
        let (streams, id) = (self.clone(), StreamId::current());
        self.server.submit(move |server| {
            if let Err(failure) = streams.serve(server, id, buffers, work) {
                locked(&streams.failure).get_or_insert(failure);
            }
        });
        earlier.map_or(Ok(()), Err)
    }

    /// As [`submit`](Self::submit), and waits for CubeCL's thread, though not for the device.
    pub fn run<T: Send>(
        &self,
        work: impl FnOnce(CUstream) -> Result<T, Failure> + Send,
    ) -> Result<T, Failure> {
        let id = StreamId::current();
        let serve = |server: &mut _| self.serve(server, id, Vec::new(), |stream, _| work(stream));
        let served = self.server.submit_blocking(serve);
        served.map_err(|error| format!("{error:?}"))?
    }

    /// Whether work on this thread's stream makes the host wait for the device.
    pub fn host_waits(&self) -> bool {
        self.run(|stream| Ok(stream.is_null())).unwrap_or(true)
    }

    fn serve<T>(
        &self,
        server: &mut Server,
        id: StreamId,
        buffers: Vec<BufferBinding>,
        work: impl FnOnce(CUstream, &[u64]) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let find = |buffer: &BufferBinding| server.get_resource(buffer.clone(), id);
        let held: Vec<_> = buffers.iter().map(find).collect::<Result<_, _>>()?;
        let addresses = Vec::from_iter(held.iter().map(|it| it.resource().ptr));
        self.context.bind_to_thread()?;
        let Some(handle) = self.handle(server, id) else {
            self.context.synchronize()?;
            let result = work(std::ptr::null_mut(), &addresses)?;
            self.context.synchronize()?;
            return Ok(result);
        };
        let result = work(handle as CUstream, &addresses)?;
        // CubeCL keeps another thread's buffer until this stream has passed the last request for it.
        for buffer in buffers.into_iter().filter(|it| it.stream != id) {
            server.get_resource(buffer, id)?;
        }
        Ok(result)
    }

    fn handle(&self, server: &mut Server, id: StreamId) -> Option<usize> {
        let find = || {
            // This makes the stream, if it is the thread's first use of it.
            server.flush(id).ok()?;
            let slot = id.value % u64::from(CubeClRuntimeConfig::get().streaming.max_streams);
            let place = server.stream_ids().iter().position(|it| it.value == slot)?;
            let text = format!("{server:?}");
            let (digits, _) = text.split(HANDLE_LEAD).nth(1 + place)?.split_once(',')?;
            usize::from_str_radix(digits, 16).ok()
        };
        *locked(&self.handles).entry(id.value).or_insert_with(find)
    }
}
