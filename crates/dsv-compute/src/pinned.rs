//! Page-locked memory on the host of a CUDA device.

use std::cell::RefCell;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use crate::stream::Failure;

/// Host memory that the device reads and writes directly. Dropping it waits for the device.
pub struct Pinned {
    address: usize,
    bytes: usize,
    context: Arc<CudaContext>,
}

impl Pinned {
    /// So many `bytes`, which are not initialised.
    pub fn new(bytes: usize, context: &Arc<CudaContext>) -> Result<Arc<Self>, Failure> {
        context.bind_to_thread()?;
        let mut address = std::ptr::null_mut();
        // SAFETY: the address is writable.
        let allocated = unsafe { sys::cuMemAllocHost_v2(&raw mut address, bytes) }.result();
        allocated.map_err(|error| format!("cannot pin {bytes} bytes of host memory: {error}"))?;
        Ok(Arc::new(Self {
            address: address as usize,
            bytes,
            context: context.clone(),
        }))
    }

    /// Where it is, for the host and for the device alike.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// Pinning is slow, so a thread keeps these. Its stream orders each one's uses.
    pub(crate) fn reused(bytes: usize, context: &Arc<CudaContext>) -> Result<Arc<Self>, Failure> {
        thread_local!(static KEPT: RefCell<Vec<Arc<Pinned>>> = RefCell::default());
        KEPT.with_borrow_mut(|kept| {
            let is_free = |it: &Arc<Self>| Arc::strong_count(it) == 1;
            kept.retain(|it| !is_free(it) || it.bytes >= bytes && it.context == *context);
            if let Some(free) = kept.iter().find(|it| is_free(it)) {
                return Ok(free.clone());
            }
            Self::new(bytes, context).inspect(|new| kept.push(new.clone()))
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.context.synchronize().is_ok() {
            // SAFETY: the memory is this value's, and no stream uses it any more.
            let _ = unsafe { result::free_host(self.address as _) };
        }
    }
}
