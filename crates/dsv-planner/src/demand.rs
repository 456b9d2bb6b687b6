//! The keys that each rank's queries selected: the union over its groups.

use dsv_common::TAIL_RUN;

use crate::{Error, Placement, Strategy};

/// The sizes in which attention selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grain {
    /// Queries that share a selection.
    pub group: usize,
    /// Keys that are selected together.
    pub unit: usize,
    /// Whether each run of 64 keys also counts through its mean.
    pub tail: bool,
}

impl Default for Grain {
    fn default() -> Self {
        Self::new(128, 128, true)
    }
}

impl Grain {
    /// `group` and `unit` are powers of two up to 128.
    pub fn new(group: usize, unit: usize, tail: bool) -> Self {
        Self { group, unit, tail }
    }

    /// The shortest span of a [`Placement`] that splits no group, unit or run of the tail.
    pub fn span(self) -> usize {
        let run = if self.tail { TAIL_RUN } else { 1 };
        self.group.max(self.unit).max(run)
    }

    /// Refuses sizes that the kernels lack, and spans that would split something.
    pub fn check(self, span: usize) -> Result<(), Error> {
        let allowed = |size: usize| size.is_power_of_two() && size <= 128;
        if !allowed(self.group) || !allowed(self.unit) {
            return Err(Error::Invalid(format!(
                "groups and units are powers of two up to 128, not {} and {}",
                self.group, self.unit
            )));
        }
        if !span.is_multiple_of(self.span()) {
            return Err(Error::Invalid(format!(
                "tokens are placed in spans of {span}, but this attention needs a multiple of {}",
                self.span()
            )));
        }
        Ok(())
    }
}

/// For each rank and *line* (a head of a batch item), the units that any of its groups selected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    pub(crate) placement: Placement,
    pub(crate) grain: Grain,
    pub(crate) lines: usize,
    /// `[ranks, lines, units]`
    wanted: Vec<bool>,
}

impl Demand {
    /// A demand for nothing yet, in `lines` heads of all batch items together.
    pub fn new(placement: &Placement, grain: Grain, lines: usize) -> Result<Self, Error> {
        grain.check(placement.span())?;
        let each = placement.ranks() * placement.tokens().div_ceil(grain.unit);
        let size = each.saturating_mul(lines);
        crate::check_count("ranks times heads times units of keys", size, 1 << 31)?;
        Ok(Self {
            placement: placement.clone(),
            grain,
            lines,
            wanted: vec![false; size],
        })
    }

    /// The demand of a whole sequence's selection. `lists` has each group's units, by batch item,
    /// then head, then group.
    pub fn from_lists(
        placement: &Placement,
        grain: Grain,
        lists: &[Vec<usize>],
    ) -> Result<Self, Error> {
        grain.check(placement.span())?;
        let groups = placement.tokens().div_ceil(grain.group);
        if !lists.len().is_multiple_of(groups) {
            return Err(Error::Invalid(format!(
                "{} lists are not one for each of {groups} groups in every head",
                lists.len()
            )));
        }
        let mut demand = Self::new(placement, grain, lists.len() / groups)?;
        for (index, list) in lists.iter().enumerate() {
            let rank = placement.owner(index % groups * grain.group);
            for &unit in list {
                demand.add(rank, index / groups, unit)?;
            }
        }
        Ok(demand)
    }

    /// Notes that `rank` selected `unit` in `line`.
    pub fn add(&mut self, rank: usize, line: usize, unit: usize) -> Result<(), Error> {
        let sizes = [self.placement.ranks(), self.lines, self.units()];
        if rank >= sizes[0] || line >= sizes[1] || unit >= sizes[2] {
            return Err(Error::Invalid(format!(
                "rank {rank}, line {line} and unit {unit} lie outside {sizes:?}"
            )));
        }
        self.wanted[(rank * sizes[1] + line) * sizes[2] + unit] = true;
        Ok(())
    }

    fn units(&self) -> usize {
        self.placement.tokens().div_ceil(self.grain.unit)
    }

    /// The units that any of `ranks` wants in `line`.
    pub(crate) fn union(&self, ranks: &[usize], line: usize) -> Vec<bool> {
        let units = self.units();
        let mut union = vec![false; units];
        for rank in ranks {
            let wanted = &self.wanted[(rank * self.lines + line) * units..][..units];
            union
                .iter_mut()
                .zip(wanted)
                .for_each(|(any, it)| *any |= it);
        }
        union
    }

    /// For each head, the share of other HP groups' units that the hungriest HP group wants.
    pub(crate) fn reach(&self, strategy: Strategy, heads: usize) -> Vec<f64> {
        let hp_groups = self.placement.among_hp_groups(strategy);
        let mut reach = vec![0.0_f64; heads];
        for hp_group in 0..strategy.sequence_ranks {
            let ranks = strategy.hp_group(hp_group);
            let own = hp_groups.held(hp_group, self.grain.unit);
            let remote = (self.units() - own.len()) * (self.lines / heads);
            let mut wanted = vec![0; heads];
            for line in 0..self.lines {
                let mut union = self.union(&ranks, line);
                own.iter().for_each(|&unit| union[unit] = false);
                wanted[line % heads] += union.into_iter().filter(|&it| it).count();
            }
            for (most, wanted) in reach.iter_mut().zip(wanted) {
                *most = most.max(wanted as f64 / remote.max(1) as f64);
            }
        }
        reach
    }
}
