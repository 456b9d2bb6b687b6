//! Bytes by kind, and their exact prediction for one call of attention.

use std::ops::{Add, Index, IndexMut, Sub};

use dsv_common::TAIL_RUN;

use crate::{BlockPlan, Demand, Error, Placement, Routing};

/// What some bytes carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The all-to-alls of head-wise attention, in either pass.
    Heads,
    /// Low-rank keys, to select from.
    Summaries,
    /// Masks of the keys that a rank asks for.
    Demands,
    /// Keys and values.
    Keys,
    /// Means that stand in for the keys and values that were not sent.
    Tail,
    /// The gradients of keys and values.
    KeyGradients,
    /// The gradients of the tail's means.
    TailGradients,
    /// What the predictors and the profiler need.
    Learning,
    /// Weights, their gradients, and whatever else the caller reduces or gathers.
    Collectives,
    /// Agreements, plans and barriers.
    Control,
}

impl Kind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Heads,
        Self::Summaries,
        Self::Demands,
        Self::Keys,
        Self::Tail,
        Self::KeyGradients,
        Self::TailGradients,
        Self::Learning,
        Self::Collectives,
        Self::Control,
    ];
}

/// Bytes sent to other ranks, indexed by [`Kind`]. Framing and heartbeats are not counted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic([u64; Kind::ALL.len()]);

impl Traffic {
    /// Bytes of all kinds.
    pub fn total(self) -> u64 {
        self.0.iter().sum()
    }
}

impl std::fmt::Debug for Traffic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kinds = Kind::ALL.iter().zip(self.0).filter(|(_, bytes)| *bytes > 0);
        f.debug_map().entries(kinds).finish()
    }
}

impl Index<Kind> for Traffic {
    type Output = u64;

    fn index(&self, kind: Kind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Traffic {
    fn index_mut(&mut self, kind: Kind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] + other.0[at]))
    }
}

impl Sub for Traffic {
    type Output = Self;

    /// What was sent since an `earlier` reading.
    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] - earlier.0[at]))
    }
}

/// The tensors of one call of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensors {
    /// Items in the batch.
    pub batch: usize,
    /// Attention heads.
    pub heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// 2 for bf16, 4 for f32.
    pub value_bytes: usize,
    /// The columns of the low-rank keys; 0 when selection needs none, as with a fixed window.
    pub predictor_rank: usize,
}

impl Tensors {
    /// Tensors whose selection needs no low-rank keys.
    pub fn new(batch: usize, heads: usize, head_dim: usize, value_bytes: usize) -> Self {
        Self {
            batch,
            heads,
            head_dim,
            value_bytes,
            predictor_rank: 0,
        }
    }
}

/// What one rank sends in each pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Passes {
    /// In the forward pass, and again if the block is recomputed without its saved attention.
    pub forward: Traffic,
    /// In the backward pass.
    pub backward: Traffic,
    /// The exchanges that carry them: forward, and backward.
    pub exchanges: [u64; 2],
    /// The times that the host waits for its device in the forward pass, on a transport that the device
    /// orders. It never waits in the backward pass.
    pub host_waits: u64,
}

/// Keys that share one low-rank row.
pub(crate) fn summary_run(unit: usize) -> usize {
    unit.min(16)
}

/// The bytes that each rank sends in one call of attention; dense attention has no `demand`.
pub fn predict_traffic(
    tensors: Tensors,
    placement: &Placement,
    plan: &BlockPlan,
    demand: Option<&Demand>,
) -> Result<Vec<Passes>, Error> {
    plan.check(placement.ranks(), tensors.heads)?;
    let lines = tensors.batch.saturating_mul(tensors.heads);
    if demand.is_some_and(|demand| demand.placement != *placement || demand.lines != lines) {
        return Err(Error::Invalid(
            "the demand was made for another placement, batch or number of heads".into(),
        ));
    }
    let strategy = plan.strategy;
    let hp_groups = placement.among_hp_groups(plan.strategy);
    let parts = hp_groups.ranks();
    let row = tensors.head_dim * tensors.value_bytes;
    let held: Vec<usize> = (0..parts)
        .map(|hp_group| hp_groups.count(hp_group))
        .collect();
    let summaries = demand.is_some() && tensors.predictor_rank > 0;
    let passes = |rank: usize| {
        let heads = plan.heads[strategy.place(rank).1].len();
        let of_keys = match strategy.routing {
            Routing::Direct => {
                let chunks = strategy.chunks(tensors.heads).min(heads);
                [chunks + usize::from(demand.is_some()), chunks]
            }
            Routing::Ring => [parts - 1, 2 * (parts - 1)],
            Routing::AllGather => [1, 1],
        };
        let of_keys = [of_keys[0] + usize::from(summaries), of_keys[1]];
        let of_heads = 2 * usize::from(strategy.head_ranks > 1);
        let exchanges =
            of_keys.map(|it| (of_heads + it * usize::from(parts > 1 && heads > 0)) as u64);
        let routes = strategy.routing == Routing::Direct && demand.is_some();
        Passes {
            exchanges,
            host_waits: u64::from(routes && parts > 1 && heads > 0),
            ..Passes::default()
        }
    };
    let mut sent = Vec::from_iter((0..placement.ranks()).map(passes));
    let mut count = |rank: usize, kinds: [Option<Kind>; 2], bytes: usize| {
        let Passes {
            forward, backward, ..
        } = &mut sent[rank];
        for (pass, kind) in [forward, backward].into_iter().zip(kinds) {
            kind.into_iter().for_each(|kind| pass[kind] += bytes as u64);
        }
    };
    let forward = |kind| [Some(kind), None];
    let backward = |kind| [None, Some(kind)];
    for rank in 0..placement.ranks() {
        let (hp_group, sp_group) = strategy.place(rank);
        let own = placement.count(rank);
        let heads = &plan.heads[sp_group];
        let peers = strategy.sp_group(sp_group);
        let lines = tensors.batch * heads.len();
        let remote = hp_groups.tokens() - held[hp_group];

        // Q, K and V go out and the output comes back; their gradients go the other way.
        let out = tensors.batch * (tensors.heads - heads.len()) * own * row;
        let back = lines * (held[hp_group] - own) * row;
        count(rank, forward(Kind::Heads), 3 * out + back);
        count(rank, backward(Kind::Heads), out + 3 * back);

        if let Some(demand) = demand {
            let rows = held[hp_group].div_ceil(summary_run(demand.grain.unit));
            let bytes = lines * rows * tensors.predictor_rank * tensors.value_bytes;
            count(rank, forward(Kind::Summaries), bytes * (parts - 1));
        }
        let pair = 2 * row;
        match (strategy.routing, demand) {
            (Routing::Direct, Some(demand)) => {
                let unit = demand.grain.unit;
                let members = strategy.hp_group(hp_group);
                let items = (0..tensors.batch).map(|item| item * tensors.heads);
                let mut rows = vec![[0; 2]; parts];
                for line in items.flat_map(|first| heads.iter().map(move |head| first + head)) {
                    count_rows(demand, &hp_groups, &demand.union(&members, line), &mut rows);
                }
                for owner in (0..parts).filter(|&owner| owner != hp_group) {
                    let mask = (lines * held[owner].div_ceil(unit)).div_ceil(8);
                    let [keys, tail] = rows[owner].map(|rows| rows * pair);
                    count(rank, forward(Kind::Demands), mask);
                    count(peers[owner], forward(Kind::Keys), keys);
                    count(peers[owner], forward(Kind::Tail), tail);
                    count(rank, backward(Kind::KeyGradients), keys);
                    count(rank, backward(Kind::TailGradients), tail);
                }
            }
            (Routing::Ring, _) => {
                let relayed = hp_groups.tokens() - held[(hp_group + 1) % parts];
                count(rank, [Some(Kind::Keys); 2], lines * relayed * pair);
                count(rank, backward(Kind::KeyGradients), lines * remote * pair);
            }
            _ => {
                let copies = held[hp_group] * (parts - 1);
                count(rank, forward(Kind::Keys), lines * copies * pair);
                count(rank, backward(Kind::KeyGradients), lines * remote * pair);
            }
        }
    }
    Ok(sent)
}

/// Adds to each owner's `rows` the keys that are wanted of it, and the runs that need a mean.
fn count_rows(demand: &Demand, hp_groups: &Placement, wanted: &[bool], rows: &mut [[usize; 2]]) {
    let unit = demand.grain.unit;
    let tokens = hp_groups.tokens();
    for first in (0..wanted.len())
        .filter(|&at| wanted[at])
        .map(|at| at * unit)
    {
        rows[hp_groups.owner(first)][0] += unit.min(tokens - first);
    }
    for first in (0..tokens).step_by(TAIL_RUN).filter(|_| demand.grain.tail) {
        let units = first / unit..tokens.min(first + TAIL_RUN).div_ceil(unit);
        rows[hp_groups.owner(first)][1] += usize::from(wanted[units].contains(&false));
    }
}
