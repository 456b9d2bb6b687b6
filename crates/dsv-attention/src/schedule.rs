//! The two stages, and the budgets and dispatch of the next step. All of it is on the host, and
//! follows from the config, the profile, the calibration and the guard.

use dsv_kernels::{Density, Pattern};
use dsv_predictor::{Calibration, HeadProfile, Profile, share_density};
use serde::{Deserialize, Serialize};

use crate::config::without_tail;
use crate::grouping::Overlap;
use crate::guard::Guard;
use crate::{AttentionConfig, Budget};

/// The share of attention that [`Budget::Mass`] keeps.
const KEPT_MASS: f32 = 0.9;

/// A stage of training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Stage 1: attention is dense.
    Dense,
    /// Stage 2: attention is sparse in the blocks where that pays.
    Sparse,
}

impl Stage {
    /// 1 or 2.
    pub fn number(self) -> u8 {
        self as u8 + 1
    }
}

/// Each head's budget of selected keys in one block; `None` when the block runs dense.
pub(crate) type BlockPlan = Option<Vec<Density>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// Steps that have ended.
    pub step: u64,
    /// The last step of the predictors' stage 1, once it has ended.
    pub switched_after: Option<u64>,
    pub profile: Profile,
    pub calibration: Option<Calibration>,
    #[serde(default)]
    pub guard: Guard,
    #[serde(default)]
    pub overlap: Overlap,
}

impl Schedule {
    pub fn new(config: &AttentionConfig, blocks: usize) -> Self {
        let at_once = config.learns() && config.dense_steps == Some(0);
        Self {
            step: 0,
            switched_after: at_once.then_some(0),
            profile: Profile::new(blocks),
            calibration: None,
            guard: Guard::default(),
            overlap: Overlap::default(),
        }
    }

    /// The last step of stage 1, once it has ended.
    fn switch(&self, config: &AttentionConfig) -> Option<u64> {
        config.selector_in_use()?;
        match config.learns() {
            true => self.switched_after,
            false => Some(config.dense_steps.unwrap_or(0)).filter(|&last| self.step >= last),
        }
    }

    pub fn stage(&self, config: &AttentionConfig) -> Stage {
        self.switch(config).map_or(Stage::Dense, |_| Stage::Sparse)
    }

    /// Queries in a group on the next step.
    pub fn group(&self, config: &AttentionConfig) -> usize {
        self.switched_after
            .or(self.switch(config))
            .map_or(config.group, |_| self.overlap.group(config))
    }

    pub fn skill(&self, config: &AttentionConfig, pattern: Pattern) -> Option<f32> {
        self.profile.skill(without_tail(config.target(), pattern))
    }

    /// Whether the predictors learn at stage 1's pace. Under the guard they go back to it for as long
    /// as they lack the skill that ends that stage.
    pub fn learns_fast(&self, config: &AttentionConfig, pattern: Pattern) -> bool {
        let unskilled = |skill: f32| f64::from(skill.max(0.0)) < config.skill;
        self.stage(config) == Stage::Dense
            || (config.is_guarded() && self.skill(config, pattern).is_some_and(unskilled))
    }

    /// Counts a step, and ends stage 1 if its time has come.
    pub fn advance(&mut self, config: &AttentionConfig, pattern: Pattern) {
        self.step += 1;
        let skilled = self
            .skill(config, pattern)
            .is_some_and(|skill| f64::from(skill) >= config.skill);
        let due = match config.dense_steps {
            Some(last) => self.step >= last,
            None => {
                (skilled && self.step >= config.min_dense_steps)
                    || config.max_dense_steps.is_some_and(|last| self.step >= last)
            }
        };
        if due && config.learns() {
            self.switched_after.get_or_insert(self.step);
        }
    }

    /// Whether the dispatcher needs a timing that has not been made.
    pub fn needs_calibration(&self, config: &AttentionConfig) -> bool {
        self.switch(config).is_some()
            && config.adapts()
            && config
                .sparse_below
                .or(self.calibration.map(Calibration::limit))
                .is_none()
    }

    /// What each block does on the next step.
    pub fn plan(&self, config: &AttentionConfig, pattern: Pattern, heads: usize) -> Vec<BlockPlan> {
        let blocks = 0..self.profile.blocks().len();
        let free = Vec::from_iter(
            blocks
                .clone()
                .filter(|it| !config.dense_blocks.contains(it)),
        );
        let mut plan = vec![None; blocks.len()];
        let of_free = self.plan_of(&free, config, pattern, heads);
        for (&block, budgets) in free.iter().zip(of_free.unwrap_or_default()) {
            plan[block] = budgets;
        }
        plan
    }

    /// The plans of the `blocks` that are not pinned dense; `None` while all are dense.
    fn plan_of(
        &self,
        blocks: &[usize],
        config: &AttentionConfig,
        pattern: Pattern,
        heads: usize,
    ) -> Option<Vec<BlockPlan>> {
        let switch = self.switch(config)?;
        if !config.adapts() {
            let budgets = vec![without_tail(config.target(), pattern); heads];
            return Some(vec![Some(budgets); blocks.len()]);
        }
        // Until the device is timed, the learned selector stays dense and the others run sparse.
        let untimed = (!config.learns()).then_some(Calibration::pinned(Density::FULL));
        let pinned = config.sparse_below.map(Calibration::pinned);
        let dispatcher = pinned.or(self.calibration).or(untimed)?;
        // Each budget falls from 1 to its goal by the same factor at every step of the ramp.
        let into_ramp = self.step + 1 - switch;
        let progress = (into_ramp as f32 / config.ramp_steps.max(1) as f32).min(1.0);
        let of_block = |goals: &[Density]| {
            let budgets: Vec<_> = goals
                .iter()
                .map(|goal| Density::saturating(goal.get().powf(progress)))
                .collect();
            let mean = budgets.iter().map(|budget| budget.get()).sum::<f32>() / heads as f32;
            dispatcher
                .prefers_sparse(Density::saturating(mean + pattern.tail_density()))
                .then_some(budgets)
        };
        let goals = self.goals(blocks, config, pattern, heads);
        Some(goals.chunks(heads).map(of_block).collect())
    }

    /// Every head's budget at the end of the ramp, block by block.
    fn goals(
        &self,
        blocks: &[usize],
        config: &AttentionConfig,
        pattern: Pattern,
        heads: usize,
    ) -> Vec<Density> {
        let boost = if config.is_guarded() {
            self.guard.boost()
        } else {
            1.0
        };
        let raised = |density: Density| Density::saturating(density.get() * boost);
        let mean = without_tail(raised(config.mean_density), pattern);
        let all = blocks.len() * heads;
        let of_block = |&block: &usize| &self.profile.blocks()[block];
        let profiled: Vec<&HeadProfile> = blocks.iter().flat_map(of_block).collect();
        match config.budget {
            _ if profiled.len() != all => vec![mean; all],
            Budget::Shared => share_density(&profiled, mean),
            Budget::Mass => profiled
                .iter()
                .map(|head| raised(head.density_for(KEPT_MASS)))
                .collect(),
        }
    }
}
