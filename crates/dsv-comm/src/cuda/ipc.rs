//! Windows in GPU memory that the processes of one host share, and the copies into and out of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaStream, DriverError, result, sys};
use dsv_planner::Kind;

use super::counters::Counters;
use super::windows::{Buffer, Move, SLOTS, Step, Window, steps};
use super::{Activity, Timeline, failed};
use crate::{Error, Group};

/// What a rank's windows take together, unless its peers are so many that slots would be shorter than this.
const WINDOW_BYTES: usize = 256 << 20;
const SHORTEST_SLOT: usize = 2 << 20;
const RELEASE_PERIOD: Duration = Duration::from_millis(1);

/// A rank's windows to and from each peer on its host.
pub(super) struct Engine {
    windows: BTreeMap<usize, [Window; 2]>,
    stream: Arc<CudaStream>,
    counters: Counters,
    timeline: Arc<Timeline>,
}

/// A window is no part of CubeCL's pools, whose memory cannot be shared this way.
fn allocate(bytes: usize) -> Result<(u64, Vec<u8>), Error> {
    // SAFETY: the memory is read only after a copy has filled it.
    let address = unsafe { result::malloc_sync(bytes) }.map_err(failed("allocating a window"))?;
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the address is the start of a live allocation, and the handle is writable.
    let shared = unsafe { sys::cuIpcGetMemHandle(&mut handle, address) };
    shared.result().map_err(failed("sharing a window"))?;
    Ok((address, handle.reserved.map(|byte| byte as u8).to_vec()))
}

fn open(bytes: &[u8]) -> Result<u64, Error> {
    let (mut handle, mut address) = (sys::CUipcMemHandle { reserved: [0; 64] }, 0);
    (handle.reserved.iter_mut().zip(bytes)).for_each(|(to, &byte)| *to = byte as _);
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the address is writable, and the driver checks the handle.
    let opened = unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) };
    let doing = "opening a peer's window (without peer access between the GPUs, use NCCL)";
    opened.result().map_err(failed(doing))?;
    Ok(address)
}

impl Engine {
    /// All ranks call it. Copies will run on `stream`.
    pub fn connect(all: &Group, stream: &Arc<CudaStream>) -> Result<Self, Error> {
        let name = super::sharing::host();
        let names = all.all_gather_bytes(&name)?;
        let near = Vec::from_iter((0..all.ranks()).filter(|&rank| names[rank] == name));
        let host = all.subgroup(&near)?;
        let (count, own) = (host.ranks(), host.rank());
        let bound = stream.context().bind_to_thread();
        bound.map_err(failed("binding the GPU"))?;
        let counters = Counters::share(&host, 2 * count * count)?;
        let slot_bytes =
            (WINDOW_BYTES / SLOTS / (count - 1).next_power_of_two()).max(SHORTEST_SLOT);
        let window = |address, from: usize, to: usize| Window {
            address,
            slot_bytes,
            filled: counters.address(2 * (from * count + to)),
            pulled: counters.address(2 * (from * count + to) + 1),
            pieces: 0,
        };
        let peers = || (0..count).filter(|&peer| peer != own);
        let (mut addresses, mut handles) = (vec![0; count], vec![Vec::new(); count]);
        for peer in peers() {
            (addresses[peer], handles[peer]) = allocate(SLOTS * slot_bytes)?;
        }
        let handles = host.swap_bytes(Kind::Control, handles)?;
        let mut windows = BTreeMap::new();
        for peer in peers() {
            let theirs = window(open(&handles[peer])?, peer, own);
            windows.insert(near[peer], [window(addresses[peer], own, peer), theirs]);
        }
        Ok(Self {
            windows,
            stream: stream.clone(),
            counters,
            timeline: all.timeline().clone(),
        })
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.windows.keys().copied()
    }

    /// Puts on the stream the part of what is sent and what is received that stays on this host.
    ///
    /// # Safety
    /// The buffers stay valid, and unused by others, until the stream has passed this.
    pub unsafe fn enqueue(&mut self, lists: [&[(usize, Buffer)]; 2]) -> Result<(), DriverError> {
        let peers = self.windows.iter_mut().map(|(peer, windows)| {
            let own = lists.map(|list| list.iter().filter(|it| it.0 == *peer).map(|it| &it.1));
            (windows, own.map(Iterator::collect))
        });
        let raw = self.stream.cu_stream();
        let copy = |activity, Move { to, from, len }| {
            // SAFETY: a piece lies in a buffer, and the counters keep the two ends of a slot apart.
            let enqueue = || unsafe { result::memcpy_dtod_async(to, from, len, raw) };
            self.timeline.copy((activity, len), &self.stream, enqueue)
        };
        steps(peers.collect())
            .into_iter()
            .try_for_each(|step| match step {
                Step::Await(at, number) => {
                    // SAFETY: the counters outlast the stream's work.
                    unsafe { sys::cuStreamWaitValue32_v2(raw, at, number, 0) }.result()
                }
                Step::Signal(at, number) => {
                    // SAFETY: as above.
                    unsafe { sys::cuStreamWriteValue32_v2(raw, at, number, 0) }.result()
                }
                Step::Fill(piece) => copy(Activity::Fill, piece),
                Step::Pull(piece) => copy(Activity::Pull, piece),
            })
    }
}

/// Lets the stream run out, whether or not the peers do their part. After a barrier it is idle already.
impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: the stream is alive.
        while unsafe { sys::cuStreamQuery(self.stream.cu_stream()) }
            == sys::CUresult::CUDA_ERROR_NOT_READY
        {
            for [to, from] in self.windows.values() {
                self.counters.set(to.pulled, to.pieces);
                self.counters.set(from.filled, from.pieces);
            }
            std::thread::sleep(RELEASE_PERIOD);
        }
        for [to, from] in self.windows.values() {
            // SAFETY: this rank allocated the one and opened the other, and its copies have ended. A
            // peer's have too, unless the run has failed.
            let _ = unsafe {
                (
                    result::free_sync(to.address),
                    sys::cuIpcCloseMemHandle(from.address),
                )
            };
        }
    }
}
