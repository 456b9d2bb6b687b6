//! Windows in GPU memory that the processes of one host share, and the copies into and out of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use dsv_planner::Kind;

use super::windows::{Copier, Pipe, Window};
use super::{Activity, Timeline, failed};
use crate::{Error, Group};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 8 << 20;

/// A pipe to and a pipe from each peer on this host.
pub(super) fn connect(
    all: &Group,
    context: &Arc<CudaContext>,
) -> Result<BTreeMap<usize, [Pipe; 2]>, Error> {
    let host = super::sharing::host();
    let hosts = all.all_gather_bytes(&host)?;
    let near = (0..all.ranks()).filter(|&peer| peer != all.rank() && hosts[peer] == host);

    let (mut handles, mut own) = (vec![Vec::new(); all.ranks()], Vec::new());
    for peer in near {
        let (engine, handle) = Engine::allocate(all, context)?;
        handles[peer] = handle.reserved.map(|byte| byte as u8).to_vec();
        own.push((peer, engine));
    }
    let handles = all.swap_bytes(Kind::Control, handles)?;
    let pipes = own.into_iter().map(|(peer, own)| {
        let theirs = Engine::open(all, context, &handles[peer])?;
        let mailbox = all.mailbox();
        let to = Pipe::producer(mailbox.clone(), peer, own.window, own);
        Ok((
            peer,
            [
                to,
                Pipe::consumer(mailbox.clone(), peer, theirs.window, theirs),
            ],
        ))
    });
    pipes.collect()
}

/// A window, and a stream for the copies that touch it.
struct Engine {
    stream: Arc<CudaStream>,
    window: Window,
    /// Whether this process allocated the window.
    owned: bool,
    timeline: Arc<Timeline>,
}

impl Engine {
    fn new(all: &Group, stream: Arc<CudaStream>, address: u64, owned: bool) -> Self {
        let window = Window {
            address,
            slots: SLOTS,
            slot_bytes: SLOT_BYTES,
        };
        Self {
            stream,
            window,
            owned,
            timeline: all.timeline().clone(),
        }
    }

    /// The window is no part of CubeCL's pools, whose memory cannot be shared this way.
    fn allocate(
        all: &Group,
        context: &Arc<CudaContext>,
    ) -> Result<(Self, sys::CUipcMemHandle), Error> {
        let stream = context.new_stream().map_err(failed("making a stream"))?;
        // SAFETY: the memory is read only after a copy has filled it.
        let address = unsafe { result::malloc_sync(SLOTS * SLOT_BYTES) };
        let engine = Self::new(
            all,
            stream,
            address.map_err(failed("allocating a window"))?,
            true,
        );
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address is the start of a live allocation, and the handle is writable.
        let shared = unsafe { sys::cuIpcGetMemHandle(&mut handle, engine.window.address) };
        shared.result().map_err(failed("sharing a window"))?;
        Ok((engine, handle))
    }

    fn open(all: &Group, context: &Arc<CudaContext>, bytes: &[u8]) -> Result<Self, Error> {
        let stream = context.new_stream().map_err(failed("making a stream"))?;
        let (mut handle, mut address) = (sys::CUipcMemHandle { reserved: [0; 64] }, 0);
        (handle.reserved.iter_mut().zip(bytes)).for_each(|(to, &byte)| *to = byte as _);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the address is writable, and the driver checks the handle.
        let opened = unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) };
        let doing = "opening a peer's window (without peer access between the GPUs, use NCCL)";
        opened.result().map_err(failed(doing))?;
        Ok(Self::new(all, stream, address, false))
    }
}

impl Copier for Engine {
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Error> {
        let context = self.stream.context();
        context
            .bind_to_thread()
            .map_err(failed("binding the GPU"))?;
        let activity = if self.owned {
            Activity::Fill
        } else {
            Activity::Pull
        };
        // SAFETY: the caller vouches for both ranges, and the copy ends before this returns.
        let enqueue =
            || unsafe { result::memcpy_dtod_async(to, from, len, self.stream.cu_stream()) };
        let copied = self.timeline.copy((activity, len), &self.stream, enqueue);
        copied.map_err(failed("copying through a window"))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: the window was allocated or opened by this engine, whose copies have ended. A
        // producer drops its engine only once every slot is released or the run has failed.
        let _ = unsafe {
            match self.owned {
                true => result::free_sync(self.window.address),
                false => sys::cuIpcCloseMemHandle(self.window.address).result(),
            }
        };
    }
}
