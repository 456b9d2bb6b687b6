//! What a step gathers for the predictors and the profile. It takes effect when the step ends.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use dsv_kernels::Error;
use dsv_predictor::{Lesson, Observation, Sample, Shards, critical_overlap};
use dsv_random::Key;

use crate::grouping::SIZES;
use crate::{Mode, SparseAttention, Stage};

/// What the current step has observed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pending {
    pub lessons: BTreeMap<usize, Vec<Lesson>>,
    pub observations: Vec<(usize, Observation)>,
    /// The guard's sparse and dense losses.
    pub losses: Vec<[f32; 2]>,
    /// At each of the group sizes.
    pub overlaps: Vec<[f32; 2]>,
    pub keys: Option<usize>,
    /// One block's Q and K, for the dispatcher to time.
    pub example: Option<[Tensor<4>; 2]>,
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
        let learning = run.schedule.learns_fast(config, run.pattern)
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
        if profiling && config.group_overlap.is_some() && self.stage() == Stage::Dense {
            let [large, small] =
                SIZES.map(|size| critical_overlap([&q, &k], size, key.with(u64::MAX), shards));
            pending.overlaps.push([large?, small?]);
        }
        pending.lessons.entry(block).or_default().push(lesson);
        if run.schedule.calibration.is_none() {
            pending.example.get_or_insert([q, k]);
        }
        Ok(())
    }

    /// Forgets what this step has observed and compared, when its update is skipped. The step must
    /// still be ended.
    pub fn discard_step(&self) {
        let mut pending = self.run.pending.lock();
        *pending = Pending {
            keys: pending.keys,
            ..Pending::default()
        };
    }
}
