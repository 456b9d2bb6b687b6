//! One rank's mail. Sending never blocks, so no order of sends and receives can deadlock.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Error, Timeouts};

#[derive(Debug)]
pub(crate) enum Frame {
    /// Messages between two ranks keep their order. The tag says what the sender took the message for.
    Message(u8, Vec<u8>),
    /// The rank at fault, and what it did.
    Failure(usize, String),
    /// Nothing follows.
    Goodbye,
}

/// A claim on the next message from a peer, so that messages can be awaited in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(usize, u64);

#[derive(Default)]
struct State {
    messages: HashMap<Ticket, (u8, Vec<u8>)>,
    arrived: HashMap<usize, u64>,
    claimed: HashMap<usize, u64>,
    gone: Vec<usize>,
    failure: Option<Error>,
}

pub(crate) struct Mailbox {
    pub rank: usize,
    pub timeouts: Timeouts,
    /// For each rank; a frame goes with its sender.
    outboxes: Vec<Sender<(usize, Frame)>>,
    state: Mutex<State>,
    changed: Condvar,
}

fn next(counts: &mut HashMap<usize, u64>, peer: usize) -> Ticket {
    let count = counts.entry(peer).or_default();
    *count += 1;
    Ticket(peer, *count)
}

impl Mailbox {
    pub fn new(rank: usize, outboxes: Vec<Sender<(usize, Frame)>>, timeouts: Timeouts) -> Self {
        Self {
            rank,
            timeouts,
            outboxes,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn ranks(&self) -> usize {
        self.outboxes.len()
    }

    /// A frame to a rank that has gone is dropped; that shows when something is awaited from it.
    pub fn send(&self, peer: usize, frame: Frame) {
        let _ = self.outboxes[peer].send((self.rank, frame));
    }

    /// Takes in a frame that has arrived.
    pub fn accept(&self, peer: usize, frame: Frame) {
        match frame {
            Frame::Message(tag, bytes) => {
                let mut state = self.lock();
                let ticket = next(&mut state.arrived, peer);
                state.messages.insert(ticket, (tag, bytes));
            }
            Frame::Failure(rank, reason) => drop(self.fail(rank, reason)),
            Frame::Goodbye => self.lock().gone.push(peer),
        }
        self.changed.notify_all();
    }

    pub fn claim(&self, peer: usize) -> Ticket {
        next(&mut self.lock().claimed, peer)
    }

    /// Waits for a message, which must have `tag` and, if that is given, `len` bytes.
    pub fn take(&self, ticket: Ticket, tag: u8, len: Option<usize>) -> Result<Vec<u8>, Error> {
        let (Ticket(peer, _), limit) = (ticket, self.timeouts.stall);
        let mut state = self.wait(limit, |state| {
            state.messages.contains_key(&ticket) || self.has_ended(state, peer)
        });
        let reason = match state.messages.remove(&ticket) {
            Some((found, bytes)) if found == tag && len.is_none_or(|len| len == bytes.len()) => {
                return Ok(bytes);
            }
            Some(_) => format!(
                "is out of step with rank {}: their calls or sizes differ",
                self.rank
            ),
            None if state.gone.contains(&peer) => "left while the others still needed it".into(),
            None => format!("is alive, but sent nothing for {limit:?}"),
        };
        drop(state);
        Err(self.fail(peer, reason))
    }

    /// Ends the run, and returns its first failure. Every rank passes that on before it leaves, so
    /// that none is blamed for leaving.
    pub fn fail(&self, rank: usize, reason: String) -> Error {
        let mut state = self.lock();
        let failure = state.failure.get_or_insert_with(|| {
            for peer in (0..self.ranks()).filter(|&peer| peer != self.rank) {
                self.send(peer, Frame::Failure(rank, reason.clone()));
            }
            Error::Lost { rank, reason }
        });
        self.changed.notify_all();
        failure.clone()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.lock().gone.contains(&peer)
    }

    pub fn leave(&self) {
        self.accept(self.rank, Frame::Goodbye);
        (0..self.ranks()).for_each(|peer| self.send(peer, Frame::Goodbye));
    }

    /// Waits until this rank leaves, or until the run has been over for `grace` while it stays.
    pub fn unheeded_failure(&self, grace: Duration) -> Option<Error> {
        let ended = |state: &State| self.has_ended(state, self.rank);
        while !ended(&self.wait(self.timeouts.stall, ended)) {}
        let left = |state: &State| state.gone.contains(&self.rank);
        let state = self.wait(grace, left);
        state.failure.clone().filter(|_| !left(&state))
    }

    fn has_ended(&self, state: &State, peer: usize) -> bool {
        state.failure.is_some() || state.gone.iter().any(|&it| it == peer || it == self.rank)
    }

    fn wait(&self, limit: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = (self.changed).wait_timeout_while(self.lock(), limit, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
