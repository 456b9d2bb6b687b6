//! Counts the exchanges that a stream has finished, for another stream to wait on.
//!
//! An event would do, but a stream that waits for another's event keeps the GPU for the rest of its
//! process's turn, about 2 ms. One that waits for a value lets a rank that shares the GPU go on.
//! CUDA does not see this order, which is safe because a value is always enqueued before its wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};
use dsv_compute::Pinned;
use dsv_compute::stream::Failure;

pub(super) struct Progress {
    counter: Arc<Pinned>,
    marked: AtomicU32,
}

/// A point on the stream.
#[derive(Clone, Copy)]
pub(super) struct Mark(u64, u32);

impl Progress {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Failure> {
        let counter = Pinned::new(size_of::<u32>(), context)?;
        // SAFETY: the memory has room for the number, and nothing else knows of it yet.
        unsafe { (counter.address() as *mut u32).write(0) };
        let marked = AtomicU32::new(0);
        Ok(Self { counter, marked })
    }

    /// The end of what `stream` holds so far. Calls name one stream, and take turns.
    pub fn mark(&self, stream: &CudaStream) -> Result<Mark, DriverError> {
        let number = self.marked.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let address = self.counter.address();
        // SAFETY: the memory is freed only once the GPU is idle.
        unsafe { sys::cuStreamWriteValue32_v2(stream.cu_stream(), address, number, 0) }.result()?;
        Ok(Mark(address, number))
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
