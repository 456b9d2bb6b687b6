//! The protocol of a window of slots from one rank to another. It knows nothing of CUDA.
//!
//! The producer copies a message into the slots in turn, and counts the pieces; the consumer pulls
//! them, and counts too. Each waits on the other's counter. A rank does its steps of an exchange one
//! after another, so a stream can run them with no help from the host. With the fills on a stream of
//! their own, two ranks that share a GPU were slower.

/// Memory that stays valid while `_owner` lives.
pub(super) struct Buffer {
    pub address: u64,
    pub len: usize,
    pub _owner: Box<dyn Send>,
}

/// What a rank does. A counter is the address of a 32-bit number, which may wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Until the counter has reached the number.
    Await(u64, u32),
    Fill(Move),
    Pull(Move),
    /// Sets the counter.
    Signal(u64, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub to: u64,
    pub from: u64,
    pub len: usize,
}

/// One end's view of a window.
pub(super) struct Window {
    pub address: u64,
    pub slot_bytes: usize,
    /// The counters of the pieces that were filled, and of those that were pulled.
    pub filled: u64,
    pub pulled: u64,
    /// The pieces that this end has steps for.
    pub pieces: u32,
}

/// A power of two, so that slots keep their turns when a counter wraps.
pub(super) const SLOTS: usize = 8;
/// The most pieces of a round. A window holds two rounds, so a fill seldom has to wait.
const ROUND: usize = SLOTS / 2;

impl Window {
    /// The address and length of each piece of the `buffers`.
    fn cut(&self, buffers: &[&Buffer]) -> Vec<(u64, usize)> {
        let pieces = buffers.iter().flat_map(|buffer| {
            let starts = (0..buffer.len).step_by(self.slot_bytes);
            starts.map(|at| {
                (
                    buffer.address + at as u64,
                    self.slot_bytes.min(buffer.len - at),
                )
            })
        });
        pieces.collect()
    }

    /// The next piece's slot.
    fn next(&mut self) -> u64 {
        let slot = self.address + (self.pieces as usize % SLOTS * self.slot_bytes) as u64;
        self.pieces = self.pieces.wrapping_add(1);
        slot
    }

    fn fill(&mut self, pieces: &[(u64, usize)]) -> Vec<Step> {
        let last = self.pieces.wrapping_add(pieces.len() as u32);
        let mut steps = vec![Step::Await(self.pulled, last.wrapping_sub(SLOTS as u32))];
        for &(from, len) in pieces {
            let to = self.next();
            steps.push(Step::Fill(Move { to, from, len }));
        }
        steps.push(Step::Signal(self.filled, last));
        steps
    }

    fn pull(&mut self, pieces: &[(u64, usize)]) -> Vec<Step> {
        let last = self.pieces.wrapping_add(pieces.len() as u32);
        let mut steps = vec![Step::Await(self.filled, last)];
        for &(to, len) in pieces {
            let from = self.next();
            steps.push(Step::Pull(Move { to, from, len }));
        }
        steps.push(Step::Signal(self.pulled, last));
        steps
    }
}

/// A rank's steps in an exchange. Each peer has the window to it and the window from it, with what is
/// sent and what is received.
///
/// A round fills every window, and then pulls from every one. Its fills wait only for the pulls of
/// earlier rounds, and its pulls only for its fills, so no ranks wait for each other in a circle.
pub(super) fn steps(peers: Vec<(&mut [Window; 2], [Vec<&Buffer>; 2])>) -> Vec<Step> {
    let mut sides = [Vec::new(), Vec::new()];
    for (windows, lists) in peers {
        for ((side, window), buffers) in sides.iter_mut().zip(windows).zip(lists) {
            side.push((window.cut(&buffers).into_iter(), window));
        }
    }
    let mut steps = Vec::new();
    while sides.iter().flatten().any(|(pieces, _)| pieces.len() > 0) {
        for (side, step) in sides.iter_mut().zip([Window::fill, Window::pull]) {
            for (pieces, window) in side {
                let round = Vec::from_iter(pieces.take(ROUND));
                if !round.is_empty() {
                    steps.extend(step(window, &round));
                }
            }
        }
    }
    steps
}

#[cfg(test)]
mod tests;
