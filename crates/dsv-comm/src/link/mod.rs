//! The hosts' side of a run: messages between ranks, and knowing who is alive.

mod handshake;
mod launch;
mod mailbox;
pub(crate) mod rendezvous;
pub(crate) mod tcp;

use std::time::Duration;

pub(crate) use handshake::Secret;
pub use launch::Launch;
pub(crate) use mailbox::{Frame, Mailbox};

/// How long ranks wait for one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timeouts {
    /// For all processes to meet: 2 minutes.
    pub start: Duration,
    /// For any sign of life from a process: 30 seconds. A thread of its own sends them, so a rank
    /// that is only busy is not silent.
    pub silence: Duration,
    /// For a message from a rank that is alive: 1 hour.
    pub stall: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            start: Duration::from_secs(120),
            silence: Duration::from_secs(30),
            stall: Duration::from_secs(3600),
        }
    }
}
