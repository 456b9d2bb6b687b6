//! How one block's attention is shared among ranks.
//!
//! Ranks form a grid. The ranks of a *team* pool their tokens and deal the heads among themselves.
//! The ranks of a *lane*, one from each team, have the same heads and exchange keys.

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

/// The grid of ranks, and the routing within its lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strategy {
    /// Ranks in a team: the head-wise degree.
    pub head_ranks: usize,
    /// Ranks in a lane: the sequence-wise degree.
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

    /// Every distinct strategy for `ranks`. Only the head-wise one may have more lanes than heads.
    #[doc(hidden)]
    pub fn all(ranks: usize, heads: usize) -> Vec<Self> {
        let mut all = vec![Self::head_wise(ranks)];
        for lanes in (1..ranks).filter(|&lanes| lanes <= heads && ranks.is_multiple_of(lanes)) {
            let orders = [Order::HeadsInside, Order::KeysInside];
            for &order in &orders[..lanes.min(2)] {
                let routings = [Routing::Direct, Routing::Ring, Routing::AllGather];
                all.extend(routings.map(|routing| Self::new(lanes, ranks / lanes, order, routing)));
            }
        }
        all
    }

    /// Ranks in the grid.
    pub fn ranks(self) -> usize {
        self.head_ranks.saturating_mul(self.sequence_ranks)
    }

    /// The team and the lane of `rank`.
    #[doc(hidden)]
    pub fn place(self, rank: usize) -> (usize, usize) {
        match self.order {
            Order::HeadsInside => (rank / self.head_ranks, rank % self.head_ranks),
            Order::KeysInside => (rank % self.sequence_ranks, rank / self.sequence_ranks),
        }
    }

    /// The ranks of a team, lane by lane.
    #[doc(hidden)]
    pub fn team(self, team: usize) -> Vec<usize> {
        let lanes = 0..self.head_ranks;
        lanes.map(|lane| self.rank(team, lane)).collect()
    }

    /// The ranks of a lane, team by team.
    #[doc(hidden)]
    pub fn lane(self, lane: usize) -> Vec<usize> {
        let teams = 0..self.sequence_ranks;
        teams.map(|team| self.rank(team, lane)).collect()
    }

    /// The most chunks of heads in which a lane's keys travel by direct routing.
    #[doc(hidden)]
    pub fn chunks(self, heads: usize) -> usize {
        (heads / self.head_ranks).clamp(1, 4)
    }

    fn rank(self, team: usize, lane: usize) -> usize {
        match self.order {
            Order::HeadsInside => team * self.head_ranks + lane,
            Order::KeysInside => lane * self.sequence_ranks + team,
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

/// A strategy, and the heads of each of its lanes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockPlan {
    /// The grid and the routing.
    #[serde(flatten)]
    pub strategy: Strategy,
    /// Each lane's heads, in the order in which their keys travel.
    pub heads: Vec<Vec<usize>>,
}

impl BlockPlan {
    /// `heads` lists each lane's heads.
    pub fn new(strategy: Strategy, heads: Vec<Vec<usize>>) -> Self {
        Self { strategy, heads }
    }

    /// Gives each lane a run of the heads, as evenly as their number allows.
    pub fn even(strategy: Strategy, heads: usize) -> Self {
        let lanes = strategy.head_ranks.min(MAX_RANKS);
        let start = |lane: usize| (heads * lane).div_ceil(lanes);
        let runs = (0..lanes).map(|lane| (start(lane)..start(lane + 1)).collect());
        Self::new(strategy, runs.collect())
    }

    /// Refuses a plan that is not for `ranks`, or that does not deal each of `heads` once.
    #[doc(hidden)]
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
