//! One training step, from its batches to the new weights.

use std::time::Instant;

use burn::tensor::Tensor;
use dsv_compute::read_beside;
use dsv_dit::{BlockModel, flow_loss};
use dsv_layers::squared_norm;
use dsv_pipeline::{Pipeline, ShardedModel};

use crate::backward::{Pass, Reduction, Sums};
use crate::checkpoint::Progress;
use crate::config::{Config, Weights};
use crate::device::failed;
use crate::loader::Loader;
use crate::memory::Plan;
use crate::optimizer::{Optimizer, Update};
use crate::parameters::Hollow;
use crate::stopwatch::Stopwatch;
use crate::{Error, Metrics, Ranks, schedule};

/// All that a step changes.
pub(crate) struct TrainState<M> {
    pub config: Config,
    pub pipeline: Pipeline<M>,
    /// The frozen model whose velocity a distilling run learns.
    pub teacher: Option<ShardedModel<M>>,
    /// The digest of the base, if the run goes on needing it. Only rank 0 is sure to have it.
    pub base: Option<String>,
    pub optimizer: Optimizer,
    pub progress: Progress,
    pub plan: Plan,
    /// Whether steps run under [`dsv_compute::ExactSizes`].
    pub exact_sizes: bool,
}

/// A step whose gradients are known, and which has changed nothing yet.
pub(crate) struct Backward {
    /// The ids of this replica's clips.
    pub clips: Vec<String>,
    started: Instant,
    watch: Stopwatch,
    /// The loss and the gradients' squared norm, then any sparse and dense loss for the guard.
    totals: Tensor<1>,
    gradients: Vec<Tensor<1>>,
}

impl<M: BlockModel> TrainState<M> {
    /// Runs the next step's batches forward and backward.
    pub fn forward_backward(
        &mut self,
        loader: &mut Loader,
        ranks: &Ranks,
    ) -> Result<Backward, Error> {
        let started = Instant::now();
        let pipeline = &mut self.pipeline;
        let batches = self.config.train.accumulate;
        let replicas = self.config.parallel.replicas;
        let watch = Stopwatch::start(self.progress.step + 1, pipeline.device(), ranks);
        let mut sums = Sums::default();
        let mut clips = Vec::new();
        let mut compared = Vec::new();
        let sharded = pipeline.model.sharding.sharers().is_some();
        for index in 0..batches / replicas {
            sums.reduction = match ranks.group() {
                Some(group) if sharded => Reduction::Scatter(group),
                Some(group) if index + 1 == batches / replicas => Reduction::All(group),
                _ => Reduction::Local,
            };
            let mut batch = loader.next(pipeline)?;
            clips.append(&mut batch.clips);
            pipeline.set_size(batch.size)?;
            let mut view = pipeline.view(self.config.train.batch)?;
            view.saving = self.plan.saved_blocks;
            let batch = batch.own(&view).taught(pipeline, self.teacher.as_ref())?;
            watch.lap(|parts| &mut parts.data);
            let observed = view.watched(|block, [q, k, _]: [&_; 3]| {
                if !pipeline.attention.observes() {
                    return view.observe(block, [q, k]);
                }
                watch.lap(|parts| &mut parts.forward);
                view.observe(block, [q, k])?;
                watch.lap(|parts| &mut parts.predictor);
                Ok(())
            });
            let loss = Pass {
                model: &pipeline.model,
                share: view.share / batches as f32,
                rope: &view.rope,
                attention: &observed,
                again: &view,
                kept_blocks: self.plan.kept_blocks,
                offloaded_blocks: self.plan.offloaded_blocks,
                turn: &|| watch.lap(|parts| &mut parts.forward),
            }
            .run(&batch, &mut sums)?;
            watch.lap(|parts| &mut parts.backward);
            if index == 0 && pipeline.attention.comparison_due() {
                let predicted = watch.guarding(ranks, || {
                    let dense = pipeline.dense();
                    let view = dense.view(self.config.train.batch)?;
                    Ok::<_, Error>(dense.velocity(&view, batch.inputs(), |_, _| Ok(()))?)
                })?;
                // The guard averages over the ranks, whose shares of a sequence add up to 1.
                let ranks = ranks.count() / replicas;
                let dense = flow_loss(predicted, batch.velocity);
                let losses = [loss * batches as f32, dense * view.share];
                compared = losses.map(|loss| loss * ranks as f32).into();
            }
        }
        let (loss, gradients) = sums.finish();
        // With shards, each rank has a part of the norm.
        let norm = squared_norm(&gradients);
        let totals = match sharded {
            true => ranks.sum(vec![loss, norm])?,
            false => [ranks.sum(vec![loss])?, vec![norm]].concat(),
        };
        let totals = Tensor::cat([totals, compared].concat(), 0);
        loader.prefetch(pipeline);
        Ok(Backward {
            clips,
            started,
            watch,
            totals,
            gradients,
        })
    }

    /// Updates the model and the attention, unless the loss or a gradient is not finite.
    pub fn optimizer_step(
        mut self,
        backward: Backward,
        ranks: &Ranks,
    ) -> Result<(Self, Metrics), Error> {
        let config = &self.config.train;
        let progress = &mut self.progress;
        progress.step += 1;
        let rate = schedule::learning_rate(config, progress.step);
        let update = Update {
            gradients: backward.gradients,
            totals: backward.totals.clone(),
            rate,
            number: progress.step - progress.skipped,
            dtype: self.pipeline.dtype,
            shards: self.pipeline.model.sharding.sharers(),
        };
        // The update is launched before the loss is known, and runs while the host starts the next step.
        let model = Hollow::of(self.pipeline.model.local);
        let (totals, model) = read_beside(backward.totals, || {
            self.optimizer.step(model, update, config)
        });
        let totals = totals.map_err(failed)?;
        self.pipeline.model.local = model?;
        let (loss, norm) = (totals[0], totals[1].sqrt());
        if let [_, _, sparse, dense] = totals[..] {
            self.pipeline.attention.compare(sparse, dense);
        }
        let skipped = !(loss + norm).is_finite();
        if skipped {
            progress.skipped += 1;
            progress.skipped_in_a_row += 1;
            self.pipeline.attention.discard_step();
        } else {
            progress.skipped_in_a_row = 0;
        }
        let watch = backward.watch;
        watch.lap(|parts| &mut parts.optimizer);
        let ended = self.pipeline.end_step()?;
        watch.lap(|parts| &mut parts.predictor);
        let metrics = Metrics {
            step: progress.step,
            stage: ended.stage.number(),
            loss,
            density: ended.density,
            sparse_blocks: ended.sparse_blocks,
            seconds: backward.started.elapsed().as_secs_f32(),
            learning_rate: rate,
            gradient_norm: norm,
            skipped,
            skipped_steps: progress.skipped,
            predictor_loss: ended.predictor_loss,
            recall: ended.recall,
            skill: ended.skill,
            guard: ended.comparison,
            parts: watch.parts(),
            counts: watch.counts(ranks),
            bytes: watch.bytes(ranks)?,
            held_out_loss: None,
        };
        Ok((self, metrics))
    }

    /// Whether the step just done is the last, or a multiple of `every`.
    pub fn is_due(&self, every: u64) -> bool {
        let step = self.progress.step;
        step == self.config.train.steps || step.is_multiple_of(every)
    }

    /// The pipeline with the weights that are evaluated and sampled.
    pub fn eval_pipeline(&self) -> Pipeline<M> {
        let mut pipeline = self.pipeline.clone();
        if self.config.weights == Weights::Ema {
            pipeline.model.local = self.optimizer.averaged(&pipeline.model.local);
        }
        pipeline
    }
}
