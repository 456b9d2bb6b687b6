//! The loss on held-out clips at fixed noise, and how well each head's keys are chosen.

mod samples;

use std::cell::RefCell;
use std::path::Path;

use burn::tensor::Tensor;
use dsv_attention::HeadMeasurement;
use dsv_data::Example;
use dsv_dit::{BlockModel, Dit, flow_loss};
use dsv_pipeline::{Pipeline, ShardedModel, View};
use serde::Serialize;

use crate::batch::{Draw, HostBatch};
use crate::config::Config;
use crate::device::read;
use crate::trained::Trained;
use crate::{Error, Ranks, Report, Settings, data};
pub use samples::{SampleEvaluation, SampleQuality};

/// What [`evaluate`] finds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The step of the checkpoint.
    pub step: u64,
    /// The flow-matching loss, with the attention that the next step would use.
    pub held_out_loss: f32,
    /// The same with dense attention, unless that is what the run uses.
    pub dense_held_out_loss: Option<f32>,
    /// Over all blocks.
    #[serde(flatten)]
    pub mean: AttentionEvaluation,
    /// One for each block, in order.
    pub blocks: Vec<BlockEvaluation>,
    /// On rank 0, if `eval.samples` asks for them.
    pub samples: Option<SampleEvaluation>,
}

/// One block's attention.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlockEvaluation {
    /// Over its heads.
    #[serde(flatten)]
    pub mean: AttentionEvaluation,
    /// One for each head, in order.
    pub heads: Vec<AttentionEvaluation>,
}

/// How some heads compare with dense attention.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct AttentionEvaluation {
    /// The share of the true attention mass that the selected keys hold; 1 when dense.
    pub recall: f32,
    /// The share of keys attended to; 1 when dense.
    pub density: f32,
    /// The output's relative distance from dense attention's; 0 when dense.
    pub error: f32,
    /// The selector's recall at the run's density, from 0 for random keys to 1 for the best
    /// possible. A dense or windowed run has none.
    pub skill: Option<f32>,
    /// The same for a group's mean query times a unit's mean key.
    pub pooled_skill: f32,
}

/// `examples` must not be empty. `watch` is shown each block's queries, keys and values. With a
/// `teacher`, the loss is the distance from its velocity.
pub(crate) fn held_out_loss<M: BlockModel>(
    mut pipeline: Pipeline<M>,
    teacher: Option<&ShardedModel<M>>,
    config: &Config,
    examples: &[Example],
    watch: impl Fn(&View, usize, [&Tensor<4>; 3]) -> Result<(), dsv_attention::Error>,
) -> Result<f32, Error> {
    let mut total = Tensor::<1>::from_floats([0.0], pipeline.device());
    for index in 0..config.train.eval_samples {
        let draw = Draw::held_out(examples, index, config);
        pipeline.set_size(draw.size())?;
        let view = pipeline.view(1)?;
        let batch = HostBatch::new(&[draw], &pipeline.encoders)?
            .upload(&pipeline)
            .own(&view)
            .taught(&pipeline, teacher)?;
        let predicted =
            pipeline.velocity(&view, batch.inputs(), |block, x| watch(&view, block, x))?;
        total = total + flow_loss(predicted, batch.velocity) * view.share;
    }
    // Every replica evaluates every clip, since sharded weights need all ranks in step.
    if let Some(context) = &pipeline.context {
        total = context.sequence().all_reduce(total)?;
    }
    Ok(read(total)?[0] / config.train.eval_samples as f32)
}

/// Evaluates a run or one of its checkpoints, with `settings` on top of the run's own.
pub fn evaluate(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Evaluation, Error> {
    evaluate_model::<Dit>(run, settings, ranks, report)
}

/// As [`evaluate`], for a run of [`train_model`](crate::train_model).
pub fn evaluate_model<M: BlockModel>(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Evaluation, Error> {
    ranks.run(|| measure::<M>(run, settings, ranks, report))
}

fn measure<M: BlockModel>(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Evaluation, Error> {
    let Trained {
        config,
        pipeline,
        step,
        ..
    } = &Trained::<M>::stored(run, settings, &[], ranks, report)?;
    if config.distill.is_on() && config.data.path.is_none() {
        return Err(Error::file(
            run,
            "it was trained without clips; name some with --set data.path=CLIPS",
        ));
    }
    let features = samples::open(config, pipeline.device(), ranks, report)?;
    let examples = ranks
        .leader_first(|| data::dataset(config, &pipeline.encoders, report))?
        .held_out;
    if examples.is_empty() {
        return Err(Error::file(
            run,
            "no clip is held out; that takes data.held_out above 0, and as many clips as data.hold_out_from",
        ));
    }
    // By block, then head, then batch.
    let found = vec![vec![Vec::new(); config.model.heads]; config.model.layers];
    let found = RefCell::new(found);
    let loss = held_out_loss(
        pipeline.clone(),
        None,
        config,
        &examples,
        |view, block, tensors| {
            let heads = view.measure_heads(block, tensors)?;
            for (all, head) in found.borrow_mut()[block].iter_mut().zip(heads) {
                all.push(head);
            }
            Ok(())
        },
    )?;
    let dense = || held_out_loss(pipeline.dense(), None, config, &examples, |_, _, _| Ok(()));

    let mean = |heads: &[Vec<HeadMeasurement>]| {
        let mean = HeadMeasurement::mean(heads.iter().flatten());
        AttentionEvaluation {
            recall: mean.recall,
            density: mean.density,
            error: mean.error,
            skill: config.attention.selects_by_content().then(|| mean.skill()),
            pooled_skill: mean.pooled_skill(),
        }
    };
    let block = |heads: &Vec<_>| BlockEvaluation {
        mean: mean(heads),
        heads: heads.chunks(1).map(mean).collect(),
    };
    let found = found.into_inner();
    Ok(Evaluation {
        step: *step,
        held_out_loss: loss,
        dense_held_out_loss: pipeline.is_sparse().then(dense).transpose()?,
        mean: mean(&found.concat()),
        blocks: found.iter().map(block).collect(),
        samples: samples::measure(
            pipeline,
            config,
            &examples,
            features.as_ref(),
            ranks,
            report,
        )?,
    })
}
