//! One training step, from its batches to the new weights.

use std::time::Instant;

use burn::tensor::Tensor;
use dsv_dit::Dit;
use dsv_kernels::layers::squared_norm;

use crate::backward::{Pass, Sums};
use crate::checkpoint::Progress;
use crate::config::Weights;
use crate::device::read;
use crate::loader::Loader;
use crate::network::{Network, Watched};
use crate::optimizer::{AdamW, Update};
use crate::{Error, Metrics, schedule};

/// All that a step changes.
pub(crate) struct Learner {
    pub network: Network,
    pub optimizer: AdamW,
    pub progress: Progress,
    /// The blocks before these last ones are recomputed.
    pub kept_blocks: usize,
}

/// A step whose gradients are known, and which has changed nothing yet.
pub(crate) struct Measured {
    /// The ids of its clips.
    pub clips: Vec<String>,
    started: Instant,
    loss: f32,
    norm: f32,
    gradients: Vec<Tensor<1>>,
}

impl Learner {
    /// Runs the next step's batches forward and backward.
    pub fn measure(&mut self, loader: &Loader) -> Result<Measured, Error> {
        let (started, network) = (Instant::now(), &mut self.network);
        let batches = network.config.train.accumulate;
        let (mut sums, mut clips) = (Sums::new(batches), Vec::new());
        for _ in 0..batches {
            let mut batch = loader.next()?;
            clips.append(&mut batch.clips);
            let order = &network.encoders.orders[&batch.size];
            network.attention.set_positions(order.positions());
            let attention = &network.attention;
            let observed = Watched(attention, |block, q: &Tensor<4>, k: &Tensor<4>| {
                attention.observe(block, q, k)
            });
            Pass {
                model: &network.model,
                rope: &network.ropes[&batch.size],
                attention: &observed,
                again: attention,
                kept_blocks: self.kept_blocks,
            }
            .run(&batch.upload(network), &mut sums)?;
        }
        let (loss, gradients) = sums.finish();
        let values = read(Tensor::cat(vec![loss, squared_norm(&gradients)], 0))?;
        Ok(Measured {
            clips,
            started,
            loss: values[0],
            norm: values[1].sqrt(),
            gradients,
        })
    }

    /// Updates the model and the attention, unless the loss or a gradient is not finite.
    pub fn apply(mut self, measured: Measured) -> Result<(Self, Metrics), Error> {
        let (progress, config) = (&mut self.progress, &self.network.config.train);
        progress.step += 1;
        let rate = schedule::learning_rate(config, progress.step);
        let skipped = !(measured.loss + measured.norm).is_finite();
        let attention = &mut self.network.attention;
        if skipped {
            progress.skipped += 1;
            progress.skipped_in_a_row += 1;
            // A snapshot leaves out what the step has observed.
            attention.restore(attention.snapshot())?;
        } else {
            progress.skipped_in_a_row = 0;
            let update = Update {
                gradients: measured.gradients,
                norm: measured.norm,
                rate,
                number: progress.step - progress.skipped,
            };
            self.network.model = self.optimizer.step(self.network.model, update, config);
        }
        let ended = attention.end_step()?;
        let metrics = Metrics {
            step: progress.step,
            stage: ended.stage.number(),
            loss: measured.loss,
            density: ended.density,
            sparse_blocks: ended.sparse_blocks,
            seconds: measured.started.elapsed().as_secs_f32(),
            learning_rate: rate,
            gradient_norm: measured.norm,
            skipped,
            skipped_steps: progress.skipped,
            predictor_loss: ended.predictor_loss,
            recall: ended.recall,
            skill: ended.skill,
            held_out_loss: None,
        };
        Ok((self, metrics))
    }

    /// The model with the weights that are evaluated and sampled.
    pub fn shown_model(&self) -> Dit {
        match self.network.config.weights {
            Weights::Ema => self.optimizer.averaged(&self.network.model),
            Weights::Raw => self.network.model.clone(),
        }
    }

    /// Keeps only what sampling needs.
    pub fn into_network(self) -> Network {
        Network {
            model: self.shown_model(),
            ..self.network
        }
    }
}
