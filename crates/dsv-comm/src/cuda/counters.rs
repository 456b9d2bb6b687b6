//! Counters that the GPUs of one host set and wait for. They lie in the host's shared memory, where a
//! rank that gives up can raise them itself.

use std::fs::File;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys;
use memmap2::MmapRaw;

use super::failed;
use crate::{Error, Group};

/// Each has a cache line.
const SPACING: usize = 64;

pub(super) struct Counters {
    map: MmapRaw,
    /// Where this GPU sees the first.
    address: u64,
}

impl Counters {
    /// So many, at 0, for the ranks of one `host`. The GPU's context must be bound to this thread.
    pub fn share(host: &Group, count: usize) -> Result<Self, Error> {
        let doing = "sharing counters in /dev/shm";
        let own = tempfile::NamedTempFile::with_prefix_in("dsv-", "/dev/shm");
        let own = own.map_err(failed(doing))?;
        let sized = own.as_file().set_len((count * SPACING) as u64);
        sized.map_err(failed(doing))?;
        let path = host.broadcast_bytes(own.path().as_os_str().as_encoded_bytes())?;
        let path = String::from_utf8_lossy(&path);
        let file = File::options().read(true).write(true).open(&*path);
        let map = file.and_then(|file| MmapRaw::map_raw(&file));
        let map = map.map_err(failed(doing))?;
        // The file may go once all have mapped it.
        host.all_gather_bytes(&[])?;
        let mut counters = Self { map, address: 0 };
        let (start, len) = (counters.map.as_mut_ptr().cast(), counters.map.len());
        // SAFETY: the range is the mapping, which is unregistered before it ends.
        let registered = unsafe {
            sys::cuMemHostRegister_v2(start, len, sys::CU_MEMHOSTREGISTER_DEVICEMAP)
                .result()
                .and_then(|()| {
                    sys::cuMemHostGetDevicePointer_v2(&raw mut counters.address, start, 0).result()
                })
        };
        registered.map_err(failed("showing the GPU its counters"))?;
        Ok(counters)
    }

    /// Where the GPU sees counter `index`.
    pub fn address(&self, index: usize) -> u64 {
        self.address + (index * SPACING) as u64
    }

    /// Sets the counter with this [`address`](Self::address) from the host.
    pub fn set(&self, address: u64, number: u32) {
        let offset = (address - self.address) as usize;
        assert!(offset < self.map.len(), "the address is a counter's");
        // SAFETY: the counter is aligned, lies in the mapping, and is only ever written whole.
        let counter = unsafe { AtomicU32::from_ptr(self.map.as_mut_ptr().add(offset).cast()) };
        counter.store(number, Ordering::SeqCst);
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: the stream that used them is idle.
        let _ = unsafe { sys::cuMemHostUnregister(self.map.as_mut_ptr().cast()) };
    }
}
