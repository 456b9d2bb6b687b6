//! Counts the exchanges that a stream has finished, for another stream to wait on.
//!
//! An event would do, but a stream that waits for another's event keeps the GPU for the rest of its
//! process's turn, about 2 ms. One that waits for a value lets a rank that shares the GPU go on.
//! CUDA does not see this order, which is safe because a value is always enqueued before its wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

pub(super) struct Progress {
    /// Of pinned memory, which the host and the GPU see at the same address.
    address: u64,
    marked: AtomicU32,
    context: Arc<CudaContext>,
}

/// A point on the stream.
#[derive(Clone, Copy)]
pub(super) struct Mark(u64, u32);

impl Progress {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: the memory has room for the number, and is written before anything reads it.
        let address = unsafe {
            let address = result::malloc_host(size_of::<u32>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            address.cast::<u32>().write(0);
            address as u64
        };
        Ok(Self {
            address,
            marked: AtomicU32::new(0),
            context: context.clone(),
        })
    }

    /// The end of what `stream` holds so far. Calls name one stream, and take turns.
    pub fn mark(&self, stream: &CudaStream) -> Result<Mark, DriverError> {
        let number = self.marked.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        // SAFETY: the memory is freed only once the GPU is idle.
        unsafe { sys::cuStreamWriteValue32_v2(stream.cu_stream(), self.address, number, 0) }
            .result()?;
        Ok(Mark(self.address, number))
    }
}

impl Mark {
    /// Holds `stream` until this point is passed.
    ///
    /// # Safety
    /// The stream and the [`Progress`] are alive.
    pub unsafe fn hold(self, stream: sys::CUstream) -> Result<(), DriverError> {
        // SAFETY: see above.
        unsafe { sys::cuStreamWaitValue32_v2(stream, self.0, self.1, 0) }.result()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.context.synchronize().is_ok() {
            // SAFETY: no stream uses the memory any more.
            let _ = unsafe { result::free_host(self.address as _) };
        }
    }
}
