//! Raises the density while sparse attention costs more loss than the user tolerates.

use std::num::NonZeroU32;

use dsv_kernels::Error;
use serde::{Deserialize, Serialize};

use crate::{Mode, SparseAttention, Stage};

/// The weight of the past in the smoothed gap, without a window.
const SMOOTHING: f32 = 0.5;

/// Levels that double the density. It falls by one at a time.
const DOUBLING: u8 = 4;

/// A smoothed gap of this many tolerances doubles the density; a smaller one takes half that step.
const SEVERE: f32 = 4.0;

/// When the guard compares sparse with dense loss, and what it accepts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GuardConfig {
    /// The share by which the sparse loss may exceed the dense one.
    pub tolerance: f64,
    /// Steps between comparisons; 0 turns the guard off.
    pub every: u64,
    /// Averages the two losses over about this many comparisons, and takes the gap of the averages.
    /// Unset, it averages the last two or three gaps, in which a batch of a tiny loss counts in full.
    pub window: Option<NonZeroU32>,
}

impl Default for GuardConfig {
    fn default() -> Self {
        Self {
            tolerance: 0.02,
            every: 50,
            window: None,
        }
    }
}

impl GuardConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if (0.0..=1.0).contains(&self.tolerance) {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "guard.tolerance is a share from 0 to 1, such as 0.02 for 2%, not {}",
            self.tolerance
        )))
    }
}

/// One step's two losses, and what the guard made of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The loss with the step's attention.
    pub sparse_loss: f32,
    /// The loss with dense attention, on the same batch and weights.
    pub dense_loss: f32,
    /// The first over the second, less 1.
    pub gap: f32,
    /// The moving average of the gaps.
    pub smoothed_gap: f32,
    /// What it was held against.
    pub tolerance: f32,
    /// The factor on the density from the next step on; 1 leaves the user's.
    pub boost: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Guard {
    smoothed_gap: f32,
    level: u8,
    /// The average of the dense loss over the window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dense_loss: Option<f32>,
}

impl Guard {
    pub fn boost(self) -> f32 {
        // A table rather than `powf`, whose last bit may differ between the ranks' hosts.
        const ROOTS: [f32; DOUBLING as usize] =
            [1.0, 1.189_207_1, std::f32::consts::SQRT_2, 1.681_792_9];
        let root = ROOTS[usize::from(self.level % DOUBLING)];
        (0..self.level / DOUBLING).fold(root, |boost, _| 2.0 * boost)
    }

    /// Ignores losses that give no gap. Once every block is dense, `can_rise` is false.
    pub fn judge(
        &mut self,
        [sparse_loss, dense_loss]: [f32; 2],
        config: &GuardConfig,
        can_rise: bool,
    ) -> Option<Comparison> {
        let gap = sparse_loss / dense_loss - 1.0;
        let tolerance = config.tolerance as f32;
        if !(gap.is_finite() && dense_loss.is_finite() && dense_loss > 0.0) {
            return None;
        }
        let past = config.window.map_or(SMOOTHING, |window| {
            let newest = 1.0 / window.get() as f32;
            let earlier = (1.0 - newest) * self.dense_loss.unwrap_or(dense_loss);
            earlier / *self.dense_loss.insert(earlier + newest * dense_loss)
        });
        self.smoothed_gap = past * self.smoothed_gap + (1.0 - past) * gap;
        if self.smoothed_gap <= tolerance {
            self.level = self.level.saturating_sub(1);
        } else if gap > tolerance && can_rise {
            // The average lags, so the density holds as soon as the newest gap is within bounds.
            let severe = self.smoothed_gap > SEVERE * tolerance;
            let rise = if severe { DOUBLING } else { DOUBLING / 2 };
            self.level = self.level.saturating_add(rise);
        }
        Some(Comparison {
            sparse_loss,
            dense_loss,
            gap,
            smoothed_gap: self.smoothed_gap,
            tolerance,
            boost: self.boost(),
        })
    }
}

impl SparseAttention {
    /// Whether the guard wants this step's loss with [`dense`](Self::dense) attention too.
    pub fn comparison_due(&self) -> bool {
        let (run, schedule) = (&self.run, &self.run.schedule);
        run.config.is_guarded()
            && self.stage() == Stage::Sparse
            && (schedule.step + 1).is_multiple_of(run.config.guard.every)
            && (schedule.guard.level > 0 || run.plan.iter().any(Option::is_some))
    }

    /// A copy that attends to every key and learns nothing.
    pub fn dense(&self) -> Self {
        let mut dense = self.clone();
        dense.run.pending = Default::default();
        dense.set_mode(Mode::Dense);
        dense
    }

    /// Gives the guard one batch's loss with this attention and with dense attention, on the same
    /// weights. It acts when the step ends, on the means over the step's calls and over all ranks,
    /// which must call it equally often. It does nothing unless a
    /// [comparison is due](Self::comparison_due).
    pub fn compare(&self, sparse_loss: f32, dense_loss: f32) {
        if self.comparison_due() {
            let mut pending = self.run.pending.lock();
            pending.losses.push([sparse_loss, dense_loss]);
        }
    }
}
