//! What a step gathers for the predictors and the profile. It takes effect when the step ends.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use dsv_kernels::Error;
use dsv_predictor::{Observation, OneRank, PredictorLoss, Sample, Shards, critical_overlap};
use dsv_random::Key;

use crate::grouping::SIZES;
use crate::{SparseAttention, Stage};

/// What the current step has observed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pending {
    pub predictor_losses: BTreeMap<usize, Vec<PredictorLoss>>,
    pub observations: Vec<(usize, Observation)>,
    /// The guard's sparse and dense losses.
    pub losses: Vec<[f32; 2]>,
    /// At each of the group sizes.
    pub overlaps: Vec<[f32; 2]>,
    pub keys: Option<usize>,
    /// One block with its Q and K, for the dispatcher to time.
    pub example: Option<(usize, [Tensor<4>; 2])>,
    /// Batches that each block has sampled.
    batches: BTreeMap<usize, u64>,
}

impl SparseAttention {
    /// Lets the predictor of `block`, and the profiler, learn from a training batch. Call it once
    /// for each block and batch, and not for recomputed or held-out ones.
    pub fn observe(&self, block: usize, q: &Tensor<4>, k: &Tensor<4>) -> Result<(), Error> {
        self.observe_on(block, [q, k], &OneRank)
    }

    /// Whether [`observe`](Self::observe) gives the device any work on this step.
    pub fn observes(&self) -> bool {
        self.due().contains(&true)
    }

    /// Whether this step is profiled, and whether the predictors learn on it.
    fn due(&self) -> [bool; 2] {
        let (run, config) = (&self.run, &self.run.config);
        let step = run.schedule.step;
        let profiling = config.selects_by_content() && step.is_multiple_of(config.profile_every);
        let learning = profiling
            || run.schedule.learns_fast(config, run.pattern)
            || step.is_multiple_of(config.predictor.sparse_learn_every);
        [profiling, learning && config.learns()]
    }

    /// [`observe`](Self::observe) on this rank's tokens.
    pub fn observe_on(
        &self,
        block: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<(), Error> {
        self.check_block(block)?;
        let run = &self.run;
        let mut pending = self.run.pending.lock();
        let (config, step) = (&run.config, run.schedule.step);
        pending.keys = Some(shards.tokens(k.dims()[2]));
        let [profiling, learning] = self.due();
        if config.dense_blocks.contains(&block) {
            return Ok(());
        }
        // Any step may end stage 1, so each keeps one block's Q and K for the dispatcher to time.
        if config.adapts() && self.sparse_below().is_none() && pending.example.is_none() {
            pending.example = Some((block, self.detached([q, k])));
        }
        if !(profiling || learning) {
            return Ok(());
        }
        let [q, k] = self.detached([q, k]);
        let batches = pending.batches.entry(block).or_default();
        let key = Key::new(run.seed, "observed groups")
            .with(step)
            .with(block as u64)
            .with(*batches);
        *batches += 1;
        let sample = Sample::draw(&q, &k, run.pattern, key, profiling, shards)?;
        if learning {
            let loss = self.predictors[block].study_on(&q, &k, &sample, shards)?;
            pending
                .predictor_losses
                .entry(block)
                .or_default()
                .push(loss);
        }
        if profiling {
            let observation = self.observation(block, &sample, [&q, &k], shards)?;
            pending.observations.push((block, observation));
        }
        if profiling && config.group_overlap.is_some() && self.stage() == Stage::Dense {
            let [large, small] =
                SIZES.map(|size| critical_overlap([&q, &k], size, key.with(u64::MAX), shards));
            pending.overlaps.push([large?, small?]);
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
