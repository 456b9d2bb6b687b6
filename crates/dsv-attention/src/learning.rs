//! How the predictors and the profile learn: observations gather on the device during a step, and
//! take effect together when it ends.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use dsv_kernels::{Density, Error};
use dsv_predictor::{Calibration, HeadProfile, Lesson, Observation, Sample, Shards};
use dsv_random::Key;

use crate::across::Ranks;
use crate::config::without_tail;
use crate::{Mode, SparseAttention, Stage};

/// What the current step has observed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pending {
    lessons: BTreeMap<usize, Vec<Lesson>>,
    observations: Vec<(usize, Observation)>,
    keys: Option<usize>,
    /// One block's Q and K, for the dispatcher to time.
    example: Option<[Tensor<4>; 2]>,
}

/// What attention did during one step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's stage.
    pub stage: Stage,
    /// The mean over blocks, with the tail; a dense block counts as 1.
    pub density: f32,
    /// Blocks that ran sparse.
    pub sparse_blocks: usize,
    /// The mean over blocks, on the steps when the predictors learn.
    pub predictor_loss: Option<f32>,
    /// The mean over heads, on the steps when the profiler runs. In stage 1 it is what the
    /// predictors would reach at the target density; in stage 2 a dense block counts as 1.
    pub recall: Option<f32>,
    /// The smoothed skill of the predictors, on the same steps.
    pub skill: Option<f32>,
}

impl SparseAttention {
    /// Lets the predictor of `block`, and the profiler, learn from a training batch. Call it once
    /// for each block and batch, and not for recomputed or held-out ones.
    pub fn observe(&self, block: usize, q: &Tensor<4>, k: &Tensor<4>) -> Result<(), Error> {
        self.observe_with(block, [q, k], None)
    }

    pub(crate) fn observe_with(
        &self,
        block: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: Option<&dyn Shards>,
    ) -> Result<(), Error> {
        let (predictor, run, mut pending) =
            (self.predictor(block)?, &self.run, self.run.pending.lock());
        let (config, step) = (&run.config, run.schedule.step);
        pending.keys = Some(shards.map_or(k.dims()[2], Shards::tokens));
        let profiling = step.is_multiple_of(config.profile_every);
        let learning = self.stage() == Stage::Dense
            || step.is_multiple_of(config.predictor.sparse_learn_every);
        if config.mode != Mode::Dsv || !(profiling || learning) {
            return Ok(());
        }
        let [q, k] = self.detached([q, k]);
        let batch = pending.lessons.get(&block).map_or(0, Vec::len);
        let key = Key::new(run.seed, "observed groups")
            .with(step)
            .with(block as u64)
            .with(batch as u64);
        let pattern = run.pattern;
        let sample = match (shards, profiling) {
            (None, true) => Sample::for_profiling(&q, &k, pattern, key),
            (None, false) => Sample::for_learning(&q, &k, pattern, key),
            (Some(shards), true) => Sample::for_profiling_across(&q, &k, pattern, key, shards),
            (Some(shards), false) => Sample::for_learning_across(&q, &k, pattern, key, shards),
        }?;
        let lesson = match shards {
            None => predictor.study(&q, &k, &sample),
            Some(shards) => predictor.study_across(&q, &k, &sample, shards),
        }?;
        if profiling {
            let observation = match shards {
                None => Observation::new(&sample, &lesson, &k),
                Some(shards) => Observation::across(&sample, &lesson, &k, shards),
            }?;
            pending.observations.push((block, observation));
        }
        pending.lessons.entry(block).or_default().push(lesson);
        if run.schedule.calibration.is_none() {
            pending.example.get_or_insert([q, k]);
        }
        Ok(())
    }

    /// Ends a training step: updates the predictors and the profile, then the stage, the budgets and
    /// each block's choice of sparse or dense. Call it once after each step of the model's optimiser.
    pub fn end_step(&mut self) -> Result<StepReport, Error> {
        self.end_step_with(None)
    }

    pub(crate) fn end_step_with(&mut self, ranks: Option<&Ranks>) -> Result<StepReport, Error> {
        let mut pending = std::mem::take(&mut *self.run.pending.lock());
        let observed = pending.observations.iter();
        let mut profiles: Vec<_> = observed.map(|(block, it)| (*block, it.read())).collect();
        if let Some(ranks) = ranks {
            ranks.average_lessons(pending.lessons.values_mut().flatten().collect())?;
            let heads = profiles.iter_mut().flat_map(|(_, heads)| heads);
            ranks.average(heads.flat_map(HeadProfile::values).collect())?;
        }
        let (stage, density) = (self.stage(), self.mean_density(pending.keys));
        let sparse_blocks = self.run.plan.iter().flatten().count();
        let predictor_loss = self.train_predictors(pending.lessons);
        let recall = self.update_profile(profiles);

        let run = &mut self.run;
        let skill = recall.and(run.schedule.skill(&run.config, run.pattern));
        run.schedule.advance(&run.config, run.pattern);
        if let Some([q, k]) = pending
            .example
            .filter(|_| run.schedule.needs_calibration(&run.config))
        {
            let predictor = &self.predictors[0];
            run.schedule.calibration = Some(match ranks {
                None => Calibration::measure(predictor, &q, &k, run.pattern),
                Some(ranks) => ranks.calibrate(predictor, [q, k], pending.keys, run.pattern),
            }?);
        }
        run.replan();
        Ok(StepReport {
            stage,
            density,
            sparse_blocks,
            predictor_loss,
            recall,
            skill,
        })
    }

    /// Returns the mean loss. A block whose loss is not finite keeps its weights.
    fn train_predictors(&mut self, lessons: BTreeMap<usize, Vec<Lesson>>) -> Option<f32> {
        let losses: Vec<_> = lessons
            .values()
            .flatten()
            .map(|lesson| lesson.loss.clone())
            .collect();
        let losses: Vec<f32> =
            (!losses.is_empty()).then(|| Tensor::cat(losses, 0).into_data().iter().collect())?;
        let config = &self.run.config.predictor;
        let rate = if self.stage() == Stage::Dense {
            config.learning_rate
        } else {
            config.sparse_learning_rate
        };
        let mut finite = losses.iter().map(|loss| loss.is_finite());
        for (block, lessons) in lessons {
            let usable: Vec<_> = lessons
                .into_iter()
                .filter(|_| finite.next() == Some(true))
                .collect();
            let count = usable.len() as f32;
            if let Some(sum) = usable
                .into_iter()
                .map(|lesson| lesson.gradient)
                .reduce(|a, b| a + b)
            {
                self.run.optimizers[block].step(&mut self.predictors[block], sum / count, rate);
            }
        }
        mean(losses.into_iter())
    }

    /// Returns the mean recall of this step's observations.
    fn update_profile(&mut self, profiles: Vec<(usize, Vec<HeadProfile>)>) -> Option<f32> {
        let (stage, run, mut recalls) = (self.stage(), &mut self.run, Vec::new());
        let unplanned = if stage == Stage::Dense {
            without_tail(run.config.target(), run.pattern)
        } else {
            Density::FULL
        };
        for (block, heads) in profiles {
            let budget = |head: usize| {
                run.plan[block]
                    .as_ref()
                    .map_or(unplanned, |budgets| budgets[head])
            };
            recalls.extend(
                heads
                    .iter()
                    .enumerate()
                    .map(|(index, head)| head.recall(budget(index))),
            );
            run.schedule.profile.update(block, heads);
        }
        mean(recalls.into_iter())
    }

    /// With the number of `keys`, budgets are rounded to whole units, as selection rounds them.
    fn mean_density(&self, keys: Option<usize>) -> f32 {
        let pattern = self.run.pattern;
        let share = |&budget: &Density| {
            keys.map_or(budget.get(), |keys| {
                pattern.units_within(budget, keys) as f32 / pattern.units(keys) as f32
            })
        };
        let sparse = |budgets: &Vec<Density>| {
            Some((mean(budgets.iter().map(share))? + pattern.tail_density()).min(1.0))
        };
        mean(
            self.run
                .plan
                .iter()
                .map(|block| block.as_ref().and_then(sparse).unwrap_or(1.0)),
        )
        .unwrap_or(1.0)
    }
}

fn mean(values: impl ExactSizeIterator<Item = f32>) -> Option<f32> {
    let count = values.len();
    (count > 0).then(|| values.sum::<f32>() / count as f32)
}
