//! Deals heads to SP groups so that the slowest SP group ends soonest.

use std::ops::{Add, Sub};

use crate::{Error, MAX_RANKS, check_count};

pub(crate) const MAX_HEADS: usize = 256;

/// Partial deals that the exact search visits before it settles for the best so far. Nine heads
/// have 26,442, so up to there the answer is always the best.
const VISITS: usize = 30_000;

/// What some heads ask of an SP group.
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
        sp_groups: ranks,
        per_head: 0.0,
        sp_group_cost: |load: Load| load.density,
    };
    let (_, heads) = dealer.best(f64::INFINITY).expect("every deal is finite");
    Ok(heads)
}

/// A deal costs as much as its slowest SP group, plus `per_head` for each head of its fullest one.
/// `sp_group_cost` is convex and never falls as a load grows; it may be infinite.
pub(crate) struct Dealer<'a, F> {
    pub loads: &'a [Load],
    pub sp_groups: usize,
    pub per_head: f64,
    pub sp_group_cost: F,
}

struct Search {
    /// Heads, the heaviest first.
    order: Vec<usize>,
    sp_groups: Vec<Load>,
    sp_group_of: Vec<usize>,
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
        let even = (0..heads)
            .map(|head| head * self.sp_groups / heads)
            .collect();
        let starts = [self.greedy(&order), even];
        let mut search = Search {
            order,
            sp_groups: vec![Load::default(); self.sp_groups],
            sp_group_of: vec![0; heads],
            best: None,
            ceiling,
            visits: 0,
        };
        for mut sp_group_of in starts {
            let cost = self.improve(&mut sp_group_of);
            if cost < search.ceiling {
                (search.ceiling, search.best) = (cost, Some(sp_group_of));
            }
        }
        self.descend(&mut search, 0, self.least());
        let (sp_group_of, mut heads) = (search.best?, vec![Vec::new(); self.sp_groups]);
        for head in search.order {
            heads[sp_group_of[head]].push(head);
        }
        Some((search.ceiling, heads))
    }

    /// The least that the dearest SP group can cost, and that the fullest can hold.
    fn least(&self) -> (f64, f64) {
        let share = 1.0 / self.sp_groups as f64;
        let loads = self.loads.iter();
        let mean = loads.fold(Load::default(), |sum, &load| sum.plus(load, share));
        let costs = self.loads.iter().map(|&load| (self.sp_group_cost)(load));
        let fullest = self.loads.len().div_ceil(self.sp_groups) as f64;
        (costs.fold((self.sp_group_cost)(mean), f64::max), fullest)
    }

    fn greedy(&self, order: &[usize]) -> Vec<usize> {
        let (mut sums, mut sp_group_of) = (vec![0.0_f64; self.sp_groups], vec![0; order.len()]);
        for &head in order {
            let lightest = (0..self.sp_groups).min_by(|&a, &b| sums[a].total_cmp(&sums[b]));
            sp_group_of[head] = lightest.unwrap_or(0);
            sums[sp_group_of[head]] += self.loads[head].density;
        }
        sp_group_of
    }

    /// Swaps heads out of the dearest SP group while that helps, and returns the deal's cost.
    fn improve(&self, sp_group_of: &mut [usize]) -> f64 {
        let heads = sp_group_of.len();
        let mut swaps = 0;
        loop {
            let mut sp_groups = vec![Load::default(); self.sp_groups];
            for (&sp_group, &load) in sp_group_of.iter().zip(self.loads) {
                sp_groups[sp_group] = sp_groups[sp_group] + load;
            }
            let costs = sp_groups
                .iter()
                .map(|&load| (self.sp_group_cost)(load))
                .enumerate();
            let (dearest, cost) = costs.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
            let after = |&(ours, theirs): &(usize, usize)| {
                let change = self.loads[theirs] - self.loads[ours];
                let other = (self.sp_group_cost)(sp_groups[sp_group_of[theirs]] - change);
                (self.sp_group_cost)(sp_groups[dearest] + change).max(other)
            };
            let helpful = (0..heads)
                .filter(|&ours| sp_group_of[ours] == dearest)
                .flat_map(|ours| (0..heads).map(move |theirs| (ours, theirs)))
                .find(|pair| sp_group_of[pair.1] != dearest && after(pair) < cost * (1.0 - 1e-9));
            match helpful {
                Some((ours, theirs)) if swaps < 4 * heads => sp_group_of.swap(ours, theirs),
                _ => {
                    let fullest = sp_groups.iter().map(|load| load.heads).fold(0.0, f64::max);
                    return cost + self.per_head * fullest;
                }
            }
            swaps += 1;
        }
    }

    /// Branch and bound. SP groups are alike, so a head tries only the first of the empty ones.
    fn descend(&self, search: &mut Search, depth: usize, (dearest, fullest): (f64, f64)) {
        let cost = dearest + self.per_head * fullest;
        if cost >= search.ceiling * (1.0 - 1e-12) {
            return;
        }
        let Some(&head) = search.order.get(depth) else {
            (search.ceiling, search.best) = (cost, Some(search.sp_group_of.clone()));
            return;
        };
        for sp_group in 0..self.sp_groups {
            if search.visits == VISITS {
                return;
            }
            let before = search.sp_groups[sp_group];
            let load = before + self.loads[head];
            (search.sp_groups[sp_group], search.sp_group_of[head]) = (load, sp_group);
            search.visits += 1;
            let worst = (
                dearest.max((self.sp_group_cost)(load)),
                fullest.max(load.heads),
            );
            self.descend(search, depth + 1, worst);
            search.sp_groups[sp_group] = before;
            if before.heads == 0.0 {
                return;
            }
        }
    }
}
