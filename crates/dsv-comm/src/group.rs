//! Some ranks of a run, and the two exchanges that everything else is made of.

use std::fmt;
use std::ops::Sub;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Tensor};
use dsv_planner::{Kind, Traffic};

use crate::Error;
use crate::cuda::Timeline;
use crate::link::{Frame, Mailbox};
use crate::rows::Tables;
use crate::tensors::Form;
use crate::transport::{Collective, Exchange, HostTransport, Transfer, Transport};

/// How often a rank has exchanged tensors or masks. Agreements and barriers are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Exchanges of all kinds. An all-reduce is two.
    pub exchanges: u64,
    /// Those of [`Kind::Collectives`].
    pub collectives: u64,
    /// The times that the host waited for its device, for an exchange or to route one.
    pub host_waits: u64,
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            exchanges: self.exchanges - earlier.exchanges,
            collectives: self.collectives - earlier.collectives,
            host_waits: self.host_waits - earlier.host_waits,
        }
    }
}

/// For each member, what is sent to it and the shape of what it sends, which may be empty.
pub(crate) struct Parts<const D: usize> {
    pub kind: Kind,
    pub sends: Vec<Option<Tensor<D>>>,
    pub shapes: Vec<[usize; D]>,
}

/// What all of one rank's groups share.
struct Endpoint {
    mailbox: Arc<Mailbox>,
    transport: Mutex<Box<dyn Transport>>,
    sent: Mutex<Traffic>,
    counts: Mutex<Counts>,
    timeline: Arc<Timeline>,
    tables: Tables,
}

/// Some ranks of a run, as one of them sees it. A clone is cheap.
#[derive(Clone)]
pub struct Group {
    endpoint: Arc<Endpoint>,
    /// Their ranks in the run.
    members: Arc<[usize]>,
    rank: usize,
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({} of {:?})", self.rank, self.members)
    }
}

/// An exchange under way.
#[must_use]
pub(crate) struct Incoming<const D: usize> {
    transfer: Transfer,
    /// The places in `parts` that something comes for, with its shape.
    expected: Vec<(usize, [usize; D])>,
    parts: Vec<Option<Tensor<D>>>,
}

impl<const D: usize> Incoming<D> {
    /// What each member sent, for one list of [`Parts`] after another.
    pub fn wait(mut self) -> Result<Vec<Option<Tensor<D>>>, Error> {
        for ((member, shape), flat) in self.expected.into_iter().zip((self.transfer)()?) {
            self.parts[member] = Some(flat.reshape(shape));
        }
        Ok(self.parts)
    }
}

impl Group {
    pub(crate) fn of_all(mailbox: Arc<Mailbox>) -> Self {
        Self {
            members: (0..mailbox.ranks()).collect(),
            rank: mailbox.rank,
            endpoint: Arc::new(Endpoint {
                transport: Mutex::new(Box::new(HostTransport(mailbox.clone()))),
                mailbox,
                sent: Mutex::default(),
                counts: Mutex::default(),
                timeline: Arc::default(),
                tables: Tables::default(),
            }),
        }
    }

    /// This rank's index in the group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Ranks in the group.
    pub fn ranks(&self) -> usize {
        self.members.len()
    }

    /// The group of these ranks of this one, in this order. Nothing is sent.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self, Error> {
        let members = ranks.iter().map(|&rank| self.members.get(rank).copied());
        let distinct = (1..ranks.len()).all(|at| !ranks[..at].contains(&ranks[at]));
        match (
            members.collect(),
            ranks.iter().position(|&it| it == self.rank),
        ) {
            (Some(members), Some(rank)) if distinct => Ok(Self {
                endpoint: self.endpoint.clone(),
                members,
                rank,
            }),
            _ => Err(Error::Invalid(format!(
                "{ranks:?} are not distinct ranks below {} that include rank {}",
                self.ranks(),
                self.rank
            ))),
        }
    }

    /// The bytes that this rank has handed to its transport so far, in any group.
    pub fn traffic(&self) -> Traffic {
        *self.sent()
    }

    /// This rank's exchanges so far, in any group.
    pub fn counts(&self) -> Counts {
        *self.counted()
    }

    /// Fails once the run has. A backward pass cannot return an error: it gives zeros, and its
    /// failure shows here and in every later exchange.
    pub fn check(&self) -> Result<(), Error> {
        self.mailbox().check()
    }

    /// Ends the run for all of its ranks, who are told that this one failed and why.
    pub fn abort(&self, cause: impl fmt::Display) {
        let mailbox = self.mailbox();
        mailbox.fail(mailbox.rank, format!("failed: {cause}"));
    }

    pub(crate) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.endpoint.mailbox
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.endpoint.timeline
    }

    pub(crate) fn tables(&self) -> &Tables {
        &self.endpoint.tables
    }

    pub(crate) fn transport(&self) -> MutexGuard<'_, Box<dyn Transport>> {
        let transport = self.endpoint.transport.lock();
        transport.unwrap_or_else(PoisonError::into_inner)
    }

    /// The run's failure in place of `error`, which may only be its echo.
    pub(crate) fn explain(&self, error: impl Into<Error>) -> Error {
        self.check().err().unwrap_or_else(|| error.into())
    }

    /// Begins to send each member its entry of `parts`, and to receive from each a tensor of
    /// `shape(member)`, unless that is empty. This rank's own part stays where it is.
    pub(crate) fn start<const D: usize>(
        &self,
        kind: Kind,
        form: &Form,
        sends: Vec<Option<Tensor<D>>>,
        shape: impl Fn(usize) -> [usize; D],
    ) -> Result<Incoming<D>, Error> {
        let shapes = (0..self.ranks()).map(shape).collect();
        self.start_together(
            form,
            [Parts {
                kind,
                sends,
                shapes,
            }],
        )
    }

    /// As [`start`](Self::start), for several lists in one exchange.
    pub(crate) fn start_together<const D: usize, const N: usize>(
        &self,
        form: &Form,
        lists: [Parts<D>; N],
    ) -> Result<Incoming<D>, Error> {
        self.check()?;
        let kind = lists[0].kind;
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        let (mut parts, mut expected) = (Vec::new(), Vec::new());
        for mut list in lists {
            for (to, from) in self.rounds() {
                if let Some(part) = list.sends[to].take() {
                    let len = part.shape().num_elements();
                    self.sent()[list.kind] += (len * part.dtype().size()) as u64;
                    sends.push((self.members[to], part.reshape([len])));
                }
                let shape = list.shapes[from];
                if !shape.contains(&0) {
                    receives.push((self.members[from], shape.iter().product()));
                    expected.push((parts.len() + from, shape));
                }
            }
            parts.append(&mut list.sends);
        }
        let exchange = Exchange {
            kind,
            form: form.clone(),
            sends,
            receives,
        };
        let transport = self.transport();
        self.count(kind, transport.waits());
        Ok(Incoming {
            transfer: transport.start(exchange)?,
            expected,
            parts,
        })
    }

    /// Begins the transport's own form of a collective, if it has one and all ranks take part. Each
    /// of them has a shard of `each` values.
    pub(crate) fn start_native(
        &self,
        collective: Collective,
        x: &Tensor<1>,
        each: usize,
    ) -> Option<Result<Transfer, Error>> {
        let is_world = self.members.iter().copied().eq(0..self.mailbox().ranks());
        if !is_world || collective != Collective::AllGather && x.dtype() != DType::F32 {
            return None;
        }
        let (len, phases) = match collective {
            Collective::AllGather => (self.ranks() * each, 1),
            Collective::ReduceScatter => (each, 1),
            Collective::AllReduce => (x.dims()[0], 2),
        };
        let transport = self.transport();
        let transfer = transport.collective(collective, x, len)?;
        for _ in 0..phases {
            self.sent()[Kind::Collectives] += ((self.ranks() - 1) * each * x.dtype().size()) as u64;
            self.count(Kind::Collectives, transport.waits());
        }
        Some(transfer)
    }

    fn count(&self, kind: Kind, waits: bool) {
        if self.ranks() > 1 && kind != Kind::Control {
            let mut counts = self.counted();
            counts.exchanges += 1;
            counts.collectives += u64::from(kind == Kind::Collectives);
            counts.host_waits += u64::from(waits);
        }
    }

    pub(crate) fn counted(&self) -> MutexGuard<'_, Counts> {
        let counts = self.endpoint.counts.lock();
        counts.unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends each member its entry of `parts` from host to host, and returns what each sent.
    pub(crate) fn swap_bytes(
        &self,
        kind: Kind,
        mut parts: Vec<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        self.check()?;
        self.count(kind, false);
        let mailbox = self.mailbox();
        for (to, _) in self.rounds() {
            let bytes = std::mem::take(&mut parts[to]);
            self.sent()[kind] += bytes.len() as u64;
            mailbox.send(self.members[to], Frame::Message(kind as u8, bytes));
        }
        for (_, from) in self.rounds() {
            let ticket = mailbox.claim(self.members[from]);
            parts[from] = mailbox.take(ticket, kind as u8, None)?;
        }
        Ok(parts)
    }

    /// Whom to send to and receive from. Round n pairs the ranks at distance n, so that no rank is
    /// everyone's first.
    fn rounds(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let rank = self.rank;
        let ranks = self.ranks();
        (1..ranks).map(move |far| ((rank + far) % ranks, (rank + ranks - far) % ranks))
    }

    fn sent(&self) -> MutexGuard<'_, Traffic> {
        let sent = self.endpoint.sent.lock();
        sent.unwrap_or_else(PoisonError::into_inner)
    }
}
