//! The settings of the attention module.

use std::fmt;
use std::str::FromStr;

use dsv_kernels::{Density, Error, Pattern, Unit};
use dsv_predictor::PredictorConfig;
use serde::{Deserialize, Serialize};

use crate::GuardConfig;

/// Whether attention is sparse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Keys are chosen by the config's [`selector`](AttentionConfig::selector).
    #[default]
    Dsv,
    /// Every query attends to every key.
    Dense,
    /// Keys are chosen by [`SelectorKind::Window`], whatever the config's selector.
    Window,
}

const MODES: [(Mode, &str); 3] = [
    (Mode::Dsv, "dsv"),
    (Mode::Dense, "dense"),
    (Mode::Window, "window"),
];

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = MODES.iter().find(|(_, name)| *name == text);
        found.map(|&(mode, _)| mode).ok_or_else(|| {
            Error::Setting(format!("attention is dsv, dense or window, not {text:?}"))
        })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(MODES[*self as usize].1)
    }
}

/// The built-in [`Selector`](crate::Selector)s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SelectorKind {
    /// DSV's low-rank predictors, which learn during a dense first stage.
    #[default]
    Learned,
    /// Mean-pooled Q·K. It has no parameters and needs no first stage.
    Pooled,
    /// The nearest keys in time and space, at one density and with no tail: a baseline.
    Window,
}

/// How each head's density is set, when no `density` fixes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Budget {
    /// `mean_density` is shared among all blocks and heads, to recall the most attention.
    #[default]
    Shared,
    /// The DSV paper's: each head gets enough keys for 90% of its attention.
    Mass,
}

/// The settings of [`SparseAttention`](crate::SparseAttention). Every density includes the tail's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// Whether attention is sparse.
    pub mode: Mode,
    /// How keys are chosen.
    pub selector: SelectorKind,
    /// The tiles nearest to a group that it always takes, within its budget. With single keys a tile
    /// is 64 of them.
    pub near: usize,
    /// Blocks that always attend to every key, counted from 0. The budgets are for the others.
    pub dense_blocks: Vec<usize>,
    /// Queries that share a selection: 32, 64 or 128.
    pub group: usize,
    /// Lets stage 2 use the largest group, up to `group`, whose queries share this much of their
    /// critical keys. The DSV paper asks for 0.8.
    pub group_overlap: Option<f64>,
    /// What a selection picks.
    pub unit: Unit,
    /// Whether each unselected run of 64 keys still counts, through its mean. The window has no tail.
    pub tail: bool,
    /// Whether to compute in bf16 on a device that has tensor cores.
    pub tensor_cores: bool,
    /// Fixes every head's budget, and forces sparse attention from the first step of stage 2.
    pub density: Option<Density>,
    /// The density that stage 2 ramps down to, averaged over blocks and heads.
    pub mean_density: Density,
    /// How each head's density is set.
    pub budget: Budget,
    /// Ends stage 1 at exactly this step.
    pub dense_steps: Option<u64>,
    /// Otherwise only the learned selector has a stage 1. It lasts at least this long,
    pub min_dense_steps: u64,
    /// and ends when the predictors reach this skill,
    pub skill: f64,
    /// or at this step, whatever their skill.
    pub max_dense_steps: Option<u64>,
    /// Steps over which density falls in stage 2.
    pub ramp_steps: u64,
    /// The profiler measures on one step in this many.
    pub profile_every: u64,
    /// Pins the dispatcher: a block runs sparse below this density, and nothing is timed.
    pub sparse_below: Option<Density>,
    /// The guard. It is off when `density` is set.
    pub guard: GuardConfig,
    /// The predictors.
    pub predictor: PredictorConfig,
}

impl Default for AttentionConfig {
    fn default() -> Self {
        Self {
            mode: Mode::Dsv,
            selector: SelectorKind::Learned,
            near: 0,
            dense_blocks: Vec::new(),
            group: 128,
            group_overlap: None,
            unit: Unit::Tile128,
            tail: true,
            tensor_cores: true,
            density: None,
            mean_density: Density::saturating(0.125),
            budget: Budget::Shared,
            dense_steps: None,
            min_dense_steps: 100,
            skill: 0.9,
            max_dense_steps: None,
            ramp_steps: 50,
            profile_every: 10,
            sparse_below: None,
            guard: GuardConfig::default(),
            predictor: PredictorConfig::default(),
        }
    }
}

impl AttentionConfig {
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<(), Error> {
        self.pattern(self.group)?;
        let refuse = |message: &str| Err(Error::Setting(message.into()));
        if self.target().get() == 0.0 {
            return refuse(
                "a density of 0 would attend to no key; give a share above 0, such as 0.125",
            );
        }
        if !(0.0..=1.0).contains(&self.skill) {
            return refuse(&format!("skill is from 0 to 1, not {}", self.skill));
        }
        if self.profile_every == 0 {
            return refuse("profile_every is at least 1");
        }
        if let Some(share) = self.group_overlap.filter(|it| !(0.0..=1.0).contains(it)) {
            return refuse(&format!("group_overlap is from 0 to 1, not {share}"));
        }
        self.guard.validate()?;
        self.predictor.validate()
    }

    /// [`validate`](Self::validate), for a model of so many `blocks`.
    pub fn validate_for(&self, blocks: usize) -> Result<(), Error> {
        match self.dense_blocks.iter().find(|&&block| block >= blocks) {
            Some(block) => Err(Error::Setting(format!(
                "dense_blocks names block {block}, but the model has {blocks}, counted from 0"
            ))),
            None => self.validate(),
        }
    }

    /// What `mode` and `selector` come to; `None` for dense attention.
    pub fn selector_in_use(&self) -> Option<SelectorKind> {
        match self.mode {
            Mode::Dsv => Some(self.selector),
            Mode::Dense => None,
            Mode::Window => Some(SelectorKind::Window),
        }
    }

    /// Whether predictors choose the keys, and so have to learn.
    pub fn learns(&self) -> bool {
        self.selector_in_use() == Some(SelectorKind::Learned)
    }

    /// Whether keys are chosen by what they hold. Only then is there a profile for budgets to follow.
    pub fn selects_by_content(&self) -> bool {
        self.selector_in_use().is_some() && !self.is_window()
    }

    fn is_window(&self) -> bool {
        self.selector_in_use() == Some(SelectorKind::Window)
    }

    pub(crate) fn pattern(&self, group: usize) -> Result<Pattern, Error> {
        Ok(Pattern::new(group, self.unit)?.with_tail(self.tail && !self.is_window()))
    }

    /// Whether budgets follow the profile, the ramp and the dispatcher.
    pub(crate) fn adapts(&self) -> bool {
        self.selects_by_content() && self.density.is_none()
    }

    pub(crate) fn is_guarded(&self) -> bool {
        self.adapts() && self.guard.every > 0
    }

    /// The mean density that the user asked for.
    pub(crate) fn target(&self) -> Density {
        self.density.unwrap_or(self.mean_density)
    }
}

/// What is left of a total density for selected keys: the tail takes its share, but never the last
/// unit, and nothing from a selection of every key.
pub(crate) fn without_tail(total: Density, pattern: Pattern) -> Density {
    match total < Density::FULL {
        true => Density::saturating((total.get() - pattern.tail_density()).max(f32::EPSILON)),
        false => total,
    }
}
