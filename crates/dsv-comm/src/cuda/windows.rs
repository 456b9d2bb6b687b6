//! The protocol of a window of slots from one rank to another. It knows nothing of CUDA.
//!
//! The producer copies a message into the slots in turn and announces each; the consumer pulls an
//! announced slot and releases it. The producer runs ahead while it has free slots. Each end is a
//! thread, so neither holds up the thread that launches kernels.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use crate::Error;
use crate::link::{Channel, Frame, Mailbox};

/// Memory that stays valid while `_owner` lives.
pub(super) struct Buffer {
    pub address: u64,
    pub len: usize,
    pub _owner: Box<dyn Send>,
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    pub address: u64,
    pub slots: usize,
    pub slot_bytes: usize,
}

impl Window {
    /// The address of the slot that carries the piece with this number.
    fn slot(self, piece: usize) -> u64 {
        self.address + (piece % self.slots * self.slot_bytes) as u64
    }

    /// The address and length of each piece of `buffer`.
    fn pieces(self, buffer: &Buffer) -> impl Iterator<Item = (u64, usize)> {
        let starts = (0..buffer.len).step_by(self.slot_bytes);
        starts.map(move |at| {
            (
                buffer.address + at as u64,
                self.slot_bytes.min(buffer.len - at),
            )
        })
    }
}

/// Keeps a window alive, and copies into or out of it.
pub(super) trait Copier: Send + 'static {
    /// Returns once the bytes have arrived.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else writes either or reads `to` meanwhile.
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Error>;
}

type Job = (u8, Buffer, Sender<Result<(), Error>>);

/// One end of a window. Dropping it waits for its messages.
pub(super) struct Pipe(Option<(Sender<Job>, JoinHandle<()>)>);

pub(super) struct Receipt(Receiver<Result<(), Error>>);

impl Receipt {
    /// Returns once the message has left its buffer, or has arrived in it.
    pub fn wait(self) -> Result<(), Error> {
        let lost = |_| Err(Error::Device("the thread that copies has ended".into()));
        self.0.recv().unwrap_or_else(lost)
    }
}

impl Pipe {
    pub fn producer(
        mailbox: Arc<Mailbox>,
        peer: usize,
        window: Window,
        copier: impl Copier,
    ) -> Self {
        Self::new(move |jobs| {
            let released = || mailbox.take(mailbox.claim(peer, Channel::Released), 0, None);
            let mut filled = 0;
            serve(&mailbox, jobs, |tag, buffer| {
                for (address, len) in window.pieces(buffer) {
                    if filled >= window.slots {
                        released()?;
                    }
                    // SAFETY: the piece lies in a live buffer, and the slot is new or was released.
                    unsafe { copier.copy(window.slot(filled), address, len) }?;
                    let whole = buffer.len.to_le_bytes().into();
                    mailbox.send(peer, Frame::Message(Channel::Filled, tag, whole));
                    filled += 1;
                }
                Ok(())
            });
            // The window must outlive the consumer's last pull.
            let _ = (0..filled.min(window.slots)).try_for_each(|_| released().map(drop));
        })
    }

    pub fn consumer(
        mailbox: Arc<Mailbox>,
        peer: usize,
        window: Window,
        copier: impl Copier,
    ) -> Self {
        Self::new(move |jobs| {
            let mut pulled = 0;
            serve(&mailbox, jobs, |tag, buffer| {
                for (address, len) in window.pieces(buffer) {
                    let whole = mailbox.take(mailbox.claim(peer, Channel::Filled), tag, None)?;
                    if whole != buffer.len.to_le_bytes() {
                        let reason =
                            format!("sent rank {} a message of another size", mailbox.rank);
                        return Err(mailbox.fail(peer, reason));
                    }
                    // SAFETY: the piece lies in a live buffer, and the producer leaves an announced
                    // slot alone until it is released.
                    unsafe { copier.copy(address, window.slot(pulled), len) }?;
                    mailbox.send(peer, Frame::Message(Channel::Released, 0, Vec::new()));
                    pulled += 1;
                }
                Ok(())
            });
        })
    }

    /// Queues a message. Both ends submit the same tags and lengths in the same order.
    pub fn submit(&self, tag: u8, buffer: Buffer) -> Receipt {
        let (done, receipt) = channel();
        if let Some((jobs, _)) = &self.0 {
            let _ = jobs.send((tag, buffer, done));
        }
        Receipt(receipt)
    }

    fn new(work: impl FnOnce(Receiver<Job>) + Send + 'static) -> Self {
        let (jobs, queue) = channel();
        Self(Some((jobs, std::thread::spawn(move || work(queue)))))
    }
}

/// After one failure the two ends disagree on the slots, so it ends the run.
fn serve(
    mailbox: &Mailbox,
    jobs: Receiver<Job>,
    mut carry: impl FnMut(u8, &Buffer) -> Result<(), Error>,
) {
    for (tag, buffer, done) in jobs {
        let result = mailbox.check().and_then(|()| carry(tag, &buffer));
        let _ = done
            .send(result.map_err(|error| mailbox.fail(mailbox.rank, format!("failed: {error}"))));
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests;
