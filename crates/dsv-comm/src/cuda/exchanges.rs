//! Exchanges on a stream of their own, which the device orders with CubeCL's kernels.

use std::collections::BTreeSet;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaEvent, CudaStream, result};
use cudarc::nccl::sys::ncclDataType_t::{ncclFloat32, ncclUint8};
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use dsv_compute::stream::KernelStreams;

use super::communicator::{Carriers, Communicator};
use super::ipc::Engine;
use super::progress::{Mark, Progress};
use super::windows::Buffer;
use super::{CudaTransport, failed};
use crate::transport::Collective;
use crate::{Error, Group};

pub(super) struct Exchanges {
    communicator: Arc<Communicator>,
    stream: Arc<CudaStream>,
    kernels: Arc<KernelStreams>,
    /// Marks the kernels before an exchange.
    before: CudaEvent,
    progress: Progress,
    /// The peers that the copy engine reaches.
    near: BTreeSet<usize>,
    /// Where it reaches all, NCCL is not started, which spares its memory.
    pub uses_nccl: bool,
    pub host_waits: bool,
}

impl Exchanges {
    pub fn new(
        all: &Group,
        kernels: Arc<KernelStreams>,
        transport: CudaTransport,
    ) -> Result<Self, Error> {
        let context = kernels.context();
        let stream = context.new_stream().map_err(failed("making a stream"))?;
        let engine =
            (transport == CudaTransport::CopyEngine).then(|| Engine::connect(all, &stream));
        let engine = engine.transpose()?;
        let near = BTreeSet::from_iter(engine.iter().flat_map(Engine::peers));
        let uses_nccl = engine.is_none() || near.len() + 1 < all.ranks();
        Ok(Self {
            communicator: Communicator::join(all, engine, uses_nccl)?,
            near,
            uses_nccl,
            before: context.new_event(None).map_err(failed("making an event"))?,
            progress: Progress::new(context).map_err(failed("making a counter"))?,
            host_waits: kernels.host_waits(),
            stream,
            kernels,
        })
    }

    /// Each buffer goes with its peer.
    pub fn send_and_receive(
        self: &Arc<Self>,
        [mut buffers, receives]: [Vec<(usize, Buffer)>; 2],
    ) -> Result<Flight, Error> {
        let sends = buffers.len();
        buffers.extend(receives);
        self.start(buffers, |carriers, stream, buffers| {
            let lists: [_; 2] = buffers.split_at(sends).into();
            if let Some(engine) = &mut carriers.engine {
                // SAFETY: the flight keeps the buffers until later kernels are ordered behind it, or
                // the stream has run out.
                unsafe { engine.enqueue(lists) }.map_err(failed("copying through a window"))?;
            }
            let Some((nccl, raw)) = carriers.nccl() else {
                return Ok(());
            };
            let calls = [nccl.send, nccl.receive].into_iter().zip(lists);
            let mut calls = calls.flat_map(|(call, list)| {
                let far = list.iter().filter(|(peer, _)| !self.near.contains(peer));
                far.map(move |(peer, it)| (call, *peer, it))
            });
            // SAFETY: as above.
            unsafe {
                nccl.check((nccl.group_start)())?;
                let queued = calls.try_for_each(|(call, peer, it)| {
                    nccl.check(call(
                        it.address as _,
                        it.len,
                        ncclUint8,
                        peer as _,
                        raw,
                        stream,
                    ))
                });
                queued.and(nccl.check((nccl.group_end)()))
            }
        })
    }

    /// NCCL's own, where it is used. The buffers are the input and the result.
    pub fn collective(
        self: &Arc<Self>,
        collective: Collective,
        buffers: [Buffer; 2],
    ) -> Result<Flight, Error> {
        let [from, to] = buffers.each_ref().map(|it| it.address as _);
        let bytes = buffers[0].len;
        let sums = buffers[1].len / size_of::<f32>();
        let own = self.communicator.mailbox.rank;
        self.start(buffers.map(|it| (own, it)).into(), |carriers, stream, _| {
            let (nccl, raw) = carriers.nccl().expect("NCCL is used");
            // SAFETY: as for sends and receives, and the result was sized for this collective.
            nccl.check(unsafe {
                match collective {
                    Collective::AllGather => {
                        (nccl.all_gather)(from, to, bytes, ncclUint8, raw, stream)
                    }
                    Collective::ReduceScatter => {
                        (nccl.reduce_scatter)(from, to, sums, ncclFloat32, ncclSum, raw, stream)
                    }
                    Collective::AllReduce => {
                        (nccl.all_reduce)(from, to, sums, ncclFloat32, ncclSum, raw, stream)
                    }
                }
            })
        })
    }

    fn start(
        self: &Arc<Self>,
        buffers: Vec<(usize, Buffer)>,
        enqueue: impl FnOnce(&mut Carriers, CUstream, &[(usize, Buffer)]) -> Result<(), Error>,
    ) -> Result<Flight, Error> {
        let mut flight = Flight {
            exchanges: self.clone(),
            buffers,
            done: None,
        };
        if !flight.buffers.is_empty() {
            // Kernels may still be writing what is sent, or using the memory that receives.
            let before = &self.before;
            // SAFETY: the event is alive, and the stream is CubeCL's.
            let mark = |kernels| Ok(unsafe { result::event::record(before.cu_event(), kernels) }?);
            let marked = self.kernels.run(mark);
            let ordered = marked.and_then(|()| Ok(self.stream.wait(before)?));
            ordered.map_err(failed("ordering an exchange"))?;
            self.communicator.run(|carriers| {
                enqueue(carriers, self.stream.cu_stream(), &flight.buffers)?;
                let done = self.progress.mark(&self.stream);
                flight.done = Some(done.map_err(failed("counting an exchange"))?);
                (self.stream.record_event(None)).map_err(failed("recording an event"))
            })?;
        }
        Ok(flight)
    }

    pub fn drain(&self) -> Result<(), Error> {
        let drained = self.stream.synchronize();
        self.communicator.mailbox.check()?;
        drained.map_err(failed("an exchange"))
    }
}

impl Drop for Exchanges {
    fn drop(&mut self) {
        let _ = self.drain();
        self.communicator.abort();
    }
}

/// An exchange on the stream. Dropping it unfinished aborts all exchanges, before its buffers are freed.
pub(super) struct Flight {
    exchanges: Arc<Exchanges>,
    buffers: Vec<(usize, Buffer)>,
    done: Option<Mark>,
}

impl Flight {
    /// Makes the kernels that this thread launches from now on wait for it.
    pub fn wait(mut self) -> Result<(), Error> {
        let Some(done) = self.done.take() else {
            return Ok(());
        };
        // SAFETY: the stream is CubeCL's, and this flight keeps the counter alive.
        let wait = |kernels| Ok(unsafe { done.hold(kernels) }?);
        let waited = self.exchanges.kernels.run(wait);
        self.exchanges.communicator.mailbox.check()?;
        waited.map_err(failed("an exchange"))?;
        self.buffers.clear();
        Ok(())
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !self.buffers.is_empty() {
            self.exchanges.communicator.abort();
        }
    }
}
