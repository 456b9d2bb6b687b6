//! Deals heads to lanes so that the slowest lane ends soonest.

use std::ops::{Add, Sub};

use crate::{Error, MAX_RANKS, check_count};

pub(crate) const MAX_HEADS: usize = 256;

/// Partial deals that the exact search visits before it settles for the best so far. Nine heads
/// have 26,442, so up to there the answer is always the best.
const VISITS: usize = 30_000;

/// What some heads ask of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub heads: f64,
    /// The sum of their densities.
    pub density: f64,
    /// The sum of the shares of remote keys that they need.
    pub reach: f64,
}

impl Load {
    fn plus(self, other: Self, times: f64) -> Self {
        Self {
            heads: self.heads + times * other.heads,
            density: self.density + times * other.density,
            reach: self.reach + times * other.reach,
        }
    }

    pub fn of(heads: &[usize], loads: &[Self]) -> Self {
        let loads = heads.iter().map(|&head| loads[head]);
        loads.fold(Self::default(), Add::add)
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.plus(other, 1.0)
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.plus(other, -1.0)
    }
}

/// Gives each of `ranks` some heads, in unequal numbers, so that the largest sum of `loads` is
/// least. The answer is exact up to nine heads; beyond that it is the best that a bounded search
/// finds, and never worse than largest-first greedy. Each rank's heaviest head comes first.
#[doc(hidden)]
pub fn deal_heads(loads: &[f64], ranks: usize) -> Result<Vec<Vec<usize>>, Error> {
    check_count("heads", loads.len(), MAX_HEADS)?;
    check_count("ranks", ranks, MAX_RANKS)?;
    if let Some(load) = loads.iter().find(|load| !(0.0..1e300).contains(*load)) {
        return Err(Error::Invalid(format!(
            "a head's load is a finite number from 0 up, not {load}"
        )));
    }
    let load = |&density| Load {
        heads: 1.0,
        density,
        reach: 0.0,
    };
    let dealer = Dealer {
        loads: &loads.iter().map(load).collect::<Vec<_>>(),
        lanes: ranks,
        per_head: 0.0,
        lane_cost: |load: Load| load.density,
    };
    let (_, heads) = dealer.best(f64::INFINITY).expect("every deal is finite");
    Ok(heads)
}

/// A deal costs its dearest lane, plus `per_head` for each head of its fullest lane. `lane_cost`
/// is convex and never falls as a load grows; it may be infinite.
pub(crate) struct Dealer<'a, F> {
    pub loads: &'a [Load],
    pub lanes: usize,
    pub per_head: f64,
    pub lane_cost: F,
}

struct Search {
    /// Heads, the heaviest first.
    order: Vec<usize>,
    lanes: Vec<Load>,
    lane_of: Vec<usize>,
    best: Option<Vec<usize>>,
    ceiling: f64,
    visits: usize,
}

impl<F: Fn(Load) -> f64> Dealer<'_, F> {
    /// No deal costs less.
    pub fn floor(&self) -> f64 {
        let (dearest, fullest) = self.least();
        dearest + self.per_head * fullest
    }

    /// The cheapest deal found and its cost, if that is under `ceiling`.
    pub fn best(&self, ceiling: f64) -> Option<(f64, Vec<Vec<usize>>)> {
        let heads = self.loads.len();
        let mut order: Vec<usize> = (0..heads).collect();
        order.sort_by(|&a, &b| self.loads[b].density.total_cmp(&self.loads[a].density));
        let even = (0..heads).map(|head| head * self.lanes / heads).collect();
        let starts = [self.greedy(&order), even];
        let mut search = Search {
            order,
            lanes: vec![Load::default(); self.lanes],
            lane_of: vec![0; heads],
            best: None,
            ceiling,
            visits: 0,
        };
        for mut lane_of in starts {
            let cost = self.improve(&mut lane_of);
            if cost < search.ceiling {
                (search.ceiling, search.best) = (cost, Some(lane_of));
            }
        }
        self.descend(&mut search, 0, self.least());
        let (lane_of, mut heads) = (search.best?, vec![Vec::new(); self.lanes]);
        for head in search.order {
            heads[lane_of[head]].push(head);
        }
        Some((search.ceiling, heads))
    }

    /// The least that the dearest lane can cost, and that the fullest can hold.
    fn least(&self) -> (f64, f64) {
        let share = 1.0 / self.lanes as f64;
        let loads = self.loads.iter();
        let mean = loads.fold(Load::default(), |sum, &load| sum.plus(load, share));
        let costs = self.loads.iter().map(|&load| (self.lane_cost)(load));
        let fullest = self.loads.len().div_ceil(self.lanes) as f64;
        (costs.fold((self.lane_cost)(mean), f64::max), fullest)
    }

    fn greedy(&self, order: &[usize]) -> Vec<usize> {
        let (mut sums, mut lane_of) = (vec![0.0_f64; self.lanes], vec![0; order.len()]);
        for &head in order {
            let lightest = (0..self.lanes).min_by(|&a, &b| sums[a].total_cmp(&sums[b]));
            lane_of[head] = lightest.unwrap_or(0);
            sums[lane_of[head]] += self.loads[head].density;
        }
        lane_of
    }

    /// Swaps heads out of the dearest lane while that helps, and returns the deal's cost.
    fn improve(&self, lane_of: &mut [usize]) -> f64 {
        let heads = lane_of.len();
        let mut swaps = 0;
        loop {
            let mut lanes = vec![Load::default(); self.lanes];
            for (&lane, &load) in lane_of.iter().zip(self.loads) {
                lanes[lane] = lanes[lane] + load;
            }
            let costs = lanes.iter().map(|&load| (self.lane_cost)(load)).enumerate();
            let (dearest, cost) = costs.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
            let after = |&(ours, theirs): &(usize, usize)| {
                let change = self.loads[theirs] - self.loads[ours];
                let other = (self.lane_cost)(lanes[lane_of[theirs]] - change);
                (self.lane_cost)(lanes[dearest] + change).max(other)
            };
            let helpful = (0..heads)
                .filter(|&ours| lane_of[ours] == dearest)
                .flat_map(|ours| (0..heads).map(move |theirs| (ours, theirs)))
                .find(|pair| lane_of[pair.1] != dearest && after(pair) < cost * (1.0 - 1e-9));
            match helpful {
                Some((ours, theirs)) if swaps < 4 * heads => lane_of.swap(ours, theirs),
                _ => {
                    let fullest = lanes.iter().map(|load| load.heads).fold(0.0, f64::max);
                    return cost + self.per_head * fullest;
                }
            }
            swaps += 1;
        }
    }

    /// Branch and bound. Lanes are alike, so a head tries only the first of the empty ones.
    fn descend(&self, search: &mut Search, depth: usize, (dearest, fullest): (f64, f64)) {
        let cost = dearest + self.per_head * fullest;
        if cost >= search.ceiling * (1.0 - 1e-12) {
            return;
        }
        let Some(&head) = search.order.get(depth) else {
            (search.ceiling, search.best) = (cost, Some(search.lane_of.clone()));
            return;
        };
        for lane in 0..self.lanes {
            if search.visits == VISITS {
                return;
            }
            let before = search.lanes[lane];
            let load = before + self.loads[head];
            (search.lanes[lane], search.lane_of[head]) = (load, lane);
            search.visits += 1;
            let worst = (dearest.max((self.lane_cost)(load)), fullest.max(load.heads));
            self.descend(search, depth + 1, worst);
            search.lanes[lane] = before;
            if before.heads == 0.0 {
                return;
            }
        }
    }
}
