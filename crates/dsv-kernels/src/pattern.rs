//! The grain of a selection: how queries are grouped, and in what units keys are taken.

use dsv_common::TAIL_RUN;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The share of all keys that a query attends to, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Density(f32);

impl Density {
    /// Every key.
    pub const FULL: Self = Self(1.0);

    /// Fails outside `0..=1`.
    pub fn new(share: f32) -> Result<Self, Error> {
        if (0.0..=1.0).contains(&share) {
            Ok(Self(share))
        } else {
            Err(Error::Setting(format!(
                "a density is a share from 0 to 1, not {share}"
            )))
        }
    }

    /// The nearest density to `share`; NaN gives every key.
    pub fn saturating(share: f32) -> Self {
        Self::new(share.clamp(0.0, 1.0)).unwrap_or(Self::FULL)
    }

    /// The share as a number.
    pub fn get(self) -> f32 {
        self.0
    }
}

impl TryFrom<f64> for Density {
    type Error = Error;

    fn try_from(share: f64) -> Result<Self, Error> {
        Self::new(share as f32)
    }
}

impl From<Density> for f64 {
    /// Goes through the shortest decimal, so that 0.1 is written back as 0.1.
    fn from(density: Density) -> f64 {
        density.0.to_string().parse().unwrap_or(density.0.into())
    }
}

/// What a selection picks: a tile of neighbouring keys, or one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Unit {
    /// Single keys, as in the DSV paper.
    Key,
    /// Tiles of 64 keys.
    Tile64,
    /// Tiles of 128 keys: the fastest.
    #[default]
    Tile128,
}

impl Unit {
    /// Keys in a whole unit. A sequence's last unit may hold fewer.
    pub fn keys(self) -> usize {
        match self {
            Self::Key => 1,
            Self::Tile64 => 64,
            Self::Tile128 => 128,
        }
    }
}

/// The size of a query group, the unit of selection, and whether the tail is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    group: usize,
    unit: Unit,
    tail: bool,
}

impl Default for Pattern {
    fn default() -> Self {
        Self {
            group: 128,
            unit: Unit::Tile128,
            tail: false,
        }
    }
}

impl Pattern {
    /// Groups of 32, 64 or 128 consecutive queries, without the tail.
    pub fn new(group: usize, unit: Unit) -> Result<Self, Error> {
        if ![32, 64, 128].contains(&group) {
            return Err(Error::Setting(format!(
                "a group has 32, 64 or 128 queries, not {group}"
            )));
        }
        Ok(Self {
            group,
            unit,
            tail: false,
        })
    }

    /// With the tail, each run of 64 keys also enters the softmax as one key: its mean K and mean V,
    /// with the log of the number of its unselected keys added to the score.
    #[must_use]
    pub fn with_tail(self, tail: bool) -> Self {
        Self { tail, ..self }
    }

    /// Queries in a whole group.
    pub fn group(self) -> usize {
        self.group
    }

    /// The unit of selection.
    pub fn unit(self) -> Unit {
        self.unit
    }

    /// Whether the tail is on.
    pub fn tail(self) -> bool {
        self.tail
    }

    /// The density that the tail adds to any selection: 1/64, or 0 without it.
    pub fn tail_density(self) -> f32 {
        if self.tail {
            1.0 / TAIL_RUN as f32
        } else {
            0.0
        }
    }

    /// Groups in a sequence of `queries`.
    pub fn groups(self, queries: usize) -> usize {
        queries.div_ceil(self.group)
    }

    /// Units in a sequence of `keys`.
    pub fn units(self, keys: usize) -> usize {
        keys.div_ceil(self.unit.keys())
    }

    /// Units that `budget` buys of `keys`: the nearest whole number, and one at least unless the
    /// budget is zero.
    pub fn units_within(self, budget: Density, keys: usize) -> usize {
        let nearest = (f64::from(budget.0) * self.units(keys) as f64).round() as usize;
        nearest.max(usize::from(budget.0 > 0.0))
    }

    /// 32-bit words in one group's bitmap. The count is even, so that a run of 64 keys has two.
    pub(crate) fn words(self, keys: usize) -> usize {
        2 * self.units(keys).div_ceil(64)
    }

    /// Runs that the tail adds to `keys`.
    pub(crate) fn runs(self, keys: usize) -> usize {
        if self.tail {
            keys.div_ceil(TAIL_RUN)
        } else {
            0
        }
    }
}
