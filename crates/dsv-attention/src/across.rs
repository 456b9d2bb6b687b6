//! The module on one of several ranks. Each has its own copy, and the copies stay equal.
//! `dsv-comm` calls these methods; in all of them `q` and `k` hold this rank's tokens.

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_kernels::{Density, Error, Pattern, Selection};
use dsv_predictor::{Calibration, Lesson, Predictor, Shards};

use crate::{Mode, SparseAttention, StepReport};

/// The dispatcher times a rank's queries against up to this many keys, where the rank has fewer.
const TIMED_KEYS: usize = 1 << 15;

impl SparseAttention {
    /// The grain of the selections.
    #[doc(hidden)]
    pub fn pattern(&self) -> Pattern {
        self.run.pattern
    }

    /// Each head's share of selected keys on the next step, without the tail; `None` for a block
    /// that runs dense.
    #[doc(hidden)]
    pub fn budgets(&self, block: usize) -> Option<&[Density]> {
        self.run.plan.get(block)?.as_deref()
    }

    /// What this rank's groups select among all keys; `None` for a dense block. `q` and `k` have
    /// only the listed `heads`.
    #[doc(hidden)]
    pub fn select_across(
        &self,
        block: usize,
        heads: &[usize],
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<Option<Selection>, Error> {
        let (predictor, pattern) = (self.predictor(block)?, self.run.pattern);
        let Some(budgets) = self.budgets(block) else {
            return Ok(None);
        };
        if self.run.config.mode == Mode::Window {
            let [batch, heads, queries, _] = q.dims();
            let sizes = [batch, heads, queries, shards.tokens()];
            let scope = (sizes, Some(shards.held(pattern.group())));
            return self.window(scope, budgets[0], &q.device()).map(Some);
        }
        let (predictor, [q, k]) = (predictor.of_heads(heads)?, self.detached([q, k]));
        let budgets: Vec<_> = heads.iter().map(|&head| budgets[head]).collect();
        let selection = predictor.select_across(&q, &k, pattern, &budgets, shards)?;
        Ok(Some(selection))
    }

    /// [`observe`](Self::observe). The step must end with [`end_step_across`](Self::end_step_across).
    #[doc(hidden)]
    pub fn observe_across(
        &self,
        block: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<(), Error> {
        self.observe_with(block, [q, k], Some(shards))
    }

    /// [`end_step`](Self::end_step) on every rank of a run, those with other batches too. `mean`
    /// averages a tensor over them, and each must have observed the same blocks equally often.
    #[doc(hidden)]
    pub fn end_step_across(
        &mut self,
        mean: &dyn Fn(Tensor<1>) -> Result<Tensor<1>, Error>,
    ) -> Result<StepReport, Error> {
        let device = self.predictor(0)?.weights().device();
        self.end_step_with(Some(&Ranks { mean, device }))
    }
}

/// All ranks of a run.
pub(crate) struct Ranks<'a> {
    mean: &'a dyn Fn(Tensor<1>) -> Result<Tensor<1>, Error>,
    device: Device,
}

impl Ranks<'_> {
    pub fn average(&self, values: Vec<&mut f32>) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        let own = TensorData::new(values.iter().map(|it| **it).collect(), [values.len()]);
        let means = (self.mean)(Tensor::from_data(own, (&self.device, DType::F32)))?.into_data();
        for (value, mean) in values.into_iter().zip(means.iter()) {
            *value = mean;
        }
        Ok(())
    }

    /// One exchange serves all blocks.
    pub fn average_lessons(&self, lessons: Vec<&mut Lesson>) -> Result<(), Error> {
        let Some(shape) = lessons.first().map(|lesson| lesson.gradient.shape()) else {
            return Ok(());
        };
        let len = shape.num_elements();
        let parts = lessons.iter();
        let parts = parts.flat_map(|it| [it.loss.clone(), it.gradient.clone().reshape([len])]);
        let means = (self.mean)(Tensor::cat(parts.collect(), 0))?;
        for (lesson, mean) in lessons.into_iter().zip(means.split(1 + len, 0)) {
            lesson.loss = mean.clone().narrow(0, 0, 1);
            lesson.gradient = mean.narrow(0, 1, len).reshape(shape.clone());
        }
        Ok(())
    }

    /// The mean of the ranks' limits. A rank's keys are repeated towards the sequence's `keys`, since
    /// sparse attention would seem slower on a short shard than it is on the whole.
    pub fn calibrate(
        &self,
        predictor: &Predictor,
        [q, k]: [Tensor<4>; 2],
        keys: Option<usize>,
        pattern: Pattern,
    ) -> Result<Calibration, Error> {
        let copies = (keys.unwrap_or(0).min(TIMED_KEYS) / k.dims()[2]).max(1);
        let own = Calibration::measure(predictor, &q, &k.repeat_dim(2, copies), pattern)?;
        let mut limit = own.limit().get();
        self.average(vec![&mut limit])?;
        Ok(Calibration::pinned(Density::saturating(limit)))
    }
}
