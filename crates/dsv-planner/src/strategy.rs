//! How one block's attention is shared among ranks.
//!
//! Ranks form a grid. The ranks of a *head-parallel (HP) group* pool their tokens and deal the heads
//! among themselves. The ranks of a *sequence-parallel (SP) group*, one from each HP group, have the
//! same heads and exchange keys.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, MAX_RANKS, check_count};

/// Which ranks are neighbours, and so share a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Order {
    /// The ranks that swap heads; keys cross between hosts.
    #[default]
    HeadsInside,
    /// The ranks that exchange keys; heads cross between hosts.
    KeysInside,
}

/// How keys and values reach the queries of other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Routing {
    /// An owner sends each rank only what it asked for, while local keys are attended to.
    #[default]
    Direct,
    /// All keys pass from neighbour to neighbour, in the backward pass too.
    Ring,
    /// Every rank gathers all keys before it starts.
    AllGather,
}

/// The grid of ranks, and the routing within its SP groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strategy {
    /// Ranks in an HP group: the head-wise degree.
    pub head_ranks: usize,
    /// Ranks in an SP group: the sequence-wise degree.
    pub sequence_ranks: usize,
    /// Which of the two are neighbours.
    pub order: Order,
    /// How keys travel.
    pub routing: Routing,
}

impl Strategy {
    /// A grid of `head_ranks` x `sequence_ranks`.
    pub fn new(head_ranks: usize, sequence_ranks: usize, order: Order, routing: Routing) -> Self {
        Self {
            head_ranks,
            sequence_ranks,
            order,
            routing,
        }
    }

    /// Every rank takes whole heads. Ranks beyond the number of heads wait.
    pub fn head_wise(ranks: usize) -> Self {
        Self::new(ranks, 1, Order::default(), Routing::default())
    }

    /// Queries stay where they are.
    pub fn sequence_wise(ranks: usize, routing: Routing) -> Self {
        Self::new(1, ranks, Order::default(), routing)
    }

    /// Every distinct strategy for `ranks`. Only the head-wise one may have more SP groups than
    /// heads.
    pub fn all(ranks: usize, heads: usize) -> Vec<Self> {
        let mut all = vec![Self::head_wise(ranks)];
        for sp_groups in
            (1..ranks).filter(|&sp_groups| sp_groups <= heads && ranks.is_multiple_of(sp_groups))
        {
            let orders = [Order::HeadsInside, Order::KeysInside];
            for &order in &orders[..sp_groups.min(2)] {
                let routings = [Routing::Direct, Routing::Ring, Routing::AllGather];
                all.extend(
                    routings.map(|routing| Self::new(sp_groups, ranks / sp_groups, order, routing)),
                );
            }
        }
        all
    }

    /// Ranks in the grid.
    pub fn ranks(self) -> usize {
        self.head_ranks.saturating_mul(self.sequence_ranks)
    }

    /// The most keys of other ranks that a rank holds until the backward pass, for each of its own.
    pub fn remote_keys(self) -> usize {
        match self.routing {
            Routing::Ring => 0,
            Routing::Direct | Routing::AllGather => self.sequence_ranks.saturating_sub(1),
        }
    }

    /// The HP group and the SP group of `rank`.
    pub fn place(self, rank: usize) -> (usize, usize) {
        match self.order {
            Order::HeadsInside => (rank / self.head_ranks, rank % self.head_ranks),
            Order::KeysInside => (rank % self.sequence_ranks, rank / self.sequence_ranks),
        }
    }

    /// The ranks of an HP group, SP group by SP group.
    pub fn hp_group(self, hp_group: usize) -> Vec<usize> {
        let sp_groups = 0..self.head_ranks;
        sp_groups
            .map(|sp_group| self.rank(hp_group, sp_group))
            .collect()
    }

    /// The ranks of an SP group, HP group by HP group.
    pub fn sp_group(self, sp_group: usize) -> Vec<usize> {
        let hp_groups = 0..self.sequence_ranks;
        hp_groups
            .map(|hp_group| self.rank(hp_group, sp_group))
            .collect()
    }

    /// The most chunks of heads in which an SP group's keys travel by direct routing.
    pub fn chunks(self, heads: usize) -> usize {
        (heads / self.head_ranks).clamp(1, 4)
    }

    fn rank(self, hp_group: usize, sp_group: usize) -> usize {
        match self.order {
            Order::HeadsInside => hp_group * self.head_ranks + sp_group,
            Order::KeysInside => sp_group * self.sequence_ranks + hp_group,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routing = match self.routing {
            Routing::Direct => "direct",
            Routing::Ring => "ring",
            Routing::AllGather => "all-gather",
        };
        let inside = match self.order {
            Order::HeadsInside => "heads",
            Order::KeysInside => "keys",
        };
        f.pad(&match (self.head_ranks, self.sequence_ranks) {
            (1, 1) => "one rank".into(),
            (heads, 1) => format!("heads {heads}"),
            (1, sequence) => format!("sequence {sequence} {routing}"),
            (heads, sequence) => {
                format!("heads {heads} x sequence {sequence} {routing}, {inside} inside")
            }
        })
    }
}

/// A strategy, and the heads of each of its SP groups.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockPlan {
    /// The grid and the routing.
    #[serde(flatten)]
    pub strategy: Strategy,
    /// Each SP group's heads, in the order in which their keys travel.
    pub heads: Vec<Vec<usize>>,
}

impl BlockPlan {
    /// `heads` lists each SP group's heads.
    pub fn new(strategy: Strategy, heads: Vec<Vec<usize>>) -> Self {
        Self { strategy, heads }
    }

    /// Gives each SP group a run of the heads, as evenly as their number allows.
    pub fn even(strategy: Strategy, heads: usize) -> Self {
        let sp_groups = strategy.head_ranks.min(MAX_RANKS);
        let start = |sp_group: usize| (heads * sp_group).div_ceil(sp_groups);
        let runs = (0..sp_groups).map(|sp_group| (start(sp_group)..start(sp_group + 1)).collect());
        Self::new(strategy, runs.collect())
    }

    /// Refuses a plan that is not for `ranks`, or that does not deal each of `heads` once.
    pub fn check(&self, ranks: usize, heads: usize) -> Result<(), Error> {
        check_count("ranks", ranks, MAX_RANKS)?;
        let strategy = self.strategy;
        if strategy.ranks() != ranks {
            return Err(Error::Invalid(format!(
                "{} head-wise times {} sequence-wise ranks are not the {ranks} that there are",
                strategy.head_ranks, strategy.sequence_ranks
            )));
        }
        let mut dealt = self.heads.concat();
        dealt.sort_unstable();
        if self.heads.len() != strategy.head_ranks || !dealt.into_iter().eq(0..heads) {
            return Err(Error::Invalid(format!(
                "{:?} does not deal {heads} heads to {} ranks",
                self.heads, strategy.head_ranks
            )));
        }
        Ok(())
    }
}
