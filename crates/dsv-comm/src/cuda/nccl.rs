//! Exchanges as groups of NCCL sends and receives, on one communicator and one stream.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::{self, CudaContext, CudaEvent, CudaStream};
use cudarc::nccl::{result, sys};

use super::failed;
use super::windows::Buffer;
use crate::link::Mailbox;
use crate::{Error, Group};

/// A wait spins for this long, and then sleeps for as long between looks.
const PAUSE: Duration = Duration::from_micros(200);

struct Communicator(sys::ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, one at a time, and it lies behind a mutex.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is valid and is not used again. Unlike destroying it, aborting
        // does not wait for peers that may be dead.
        let _ = unsafe { result::comm_abort(self.0) };
    }
}

pub(super) struct Nccl {
    /// `None` once it has been aborted.
    communicator: Mutex<Option<Communicator>>,
    stream: Arc<CudaStream>,
    mailbox: Arc<Mailbox>,
}

/// Sends and receives, each with its peer.
type Buffers = [Vec<(usize, Buffer)>; 2];

impl Nccl {
    pub fn new(all: &Group, context: &Arc<CudaContext>) -> Result<Self, Error> {
        // SAFETY: this only tries to load NCCL's library.
        if !unsafe { sys::is_culib_present() } {
            let problem = "libnccl.so was not found; install NCCL's development package, or put a \
                           link of that name to libnccl.so.2 on LD_LIBRARY_PATH";
            return Err(Error::Device(problem.into()));
        }
        let stream = context.new_stream().map_err(failed("making a stream"))?;
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        if all.rank() == 0 {
            id = result::get_uniqueid().map_err(failed("starting NCCL"))?;
        }
        let bytes = all.broadcast_bytes(&id.internal.map(|byte| byte as u8))?;
        (id.internal.iter_mut().zip(bytes)).for_each(|(to, byte)| *to = byte as _);
        let mut raw = std::ptr::null_mut();
        let ranks = all.ranks() as _;
        let rank = all.rank() as _;
        // SAFETY: `raw` is writable, and making the stream bound the GPU's context to this thread.
        unsafe { result::comm_init_rank(&mut raw, ranks, id, rank) }
            .map_err(failed("joining NCCL (set NCCL_DEBUG=WARN for its reason)"))?;
        Ok(Self {
            communicator: Mutex::new(Some(Communicator(raw))),
            stream,
            mailbox: all.mailbox().clone(),
        })
    }

    pub fn start(self: &Arc<Self>, buffers: Buffers) -> Result<Flight, Error> {
        let mut flight = Flight {
            nccl: self.clone(),
            buffers,
            done: None,
            landed: false,
        };
        if flight.buffers.iter().any(|side| !side.is_empty()) {
            flight.done = Some(self.enqueue(&flight.buffers)?);
        }
        Ok(flight)
    }

    fn enqueue(&self, [sends, receives]: &Buffers) -> Result<CudaEvent, Error> {
        let communicator = self.communicator();
        let Some(Communicator(raw)) = *communicator else {
            return Err(Error::Device(
                "NCCL was aborted by an earlier failure".into(),
            ));
        };
        let stream = self.stream.cu_stream().cast();
        let bytes = sys::ncclDataType_t::ncclUint8;
        let context = self.stream.context();
        context
            .bind_to_thread()
            .map_err(failed("binding the GPU"))?;
        result::group_start().map_err(failed("starting an exchange"))?;
        let sent = sends.iter().map(|(peer, it)| {
            // SAFETY: the flight keeps the buffer until the stream has passed it or NCCL is aborted.
            unsafe { result::send(it.address as _, it.len, bytes, *peer as _, raw, stream) }
        });
        let received = receives.iter().map(|(peer, it)| {
            // SAFETY: as for sends; and no kernel reads the buffer before the flight has landed.
            unsafe { result::recv(it.address as _, it.len, bytes, *peer as _, raw, stream) }
        });
        let queued = sent.chain(received).try_for_each(|status| status.map(drop));
        (queued.and(result::group_end())).map_err(failed("an exchange over NCCL"))?;
        (self.stream.record_event(None)).map_err(failed("recording an event"))
    }

    fn communicator(&self) -> MutexGuard<'_, Option<Communicator>> {
        let communicator = self.communicator.lock();
        communicator.unwrap_or_else(PoisonError::into_inner)
    }
}

/// An exchange on the stream. Dropping it unfinished aborts NCCL, before its buffers are freed.
pub(super) struct Flight {
    nccl: Arc<Nccl>,
    buffers: Buffers,
    done: Option<CudaEvent>,
    landed: bool,
}

impl Flight {
    /// Polls, since NCCL itself would wait for a dead peer for ever.
    pub fn wait(mut self) -> Result<(), Error> {
        let mailbox = &self.nccl.mailbox;
        let started = Instant::now();
        // A peer that has finished may leave while its last bytes are on their way.
        let mut left_at = None;
        while !self.is_done()? {
            mailbox.check()?;
            let mut peers = self.buffers.iter().flatten().map(|(peer, _)| *peer);
            if let Some(peer) = peers.find(|&peer| mailbox.has_left(peer))
                && left_at.get_or_insert_with(Instant::now).elapsed() > mailbox.timeouts.silence
            {
                return Err(mailbox.fail(peer, "left while the others still needed it".into()));
            }
            if started.elapsed() > mailbox.timeouts.stall {
                let reason = format!("waited {:?} for NCCL", mailbox.timeouts.stall);
                return Err(mailbox.fail(mailbox.rank, reason));
            }
            match started.elapsed() < PAUSE {
                true => std::thread::yield_now(),
                false => std::thread::sleep(PAUSE),
            }
        }
        self.landed = true;
        Ok(())
    }

    fn is_done(&self) -> Result<bool, Error> {
        let Some(event) = &self.done else {
            return Ok(true);
        };
        // SAFETY: the event lives as long as `self`.
        match unsafe { driver::result::event::query(event.cu_event()) } {
            Err(error) if error.0 == driver::sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            other => other
                .map(|()| true)
                .map_err(failed("an exchange over NCCL")),
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !self.landed && self.buffers.iter().any(|side| !side.is_empty()) {
            *self.nccl.communicator() = None;
        }
    }
}
