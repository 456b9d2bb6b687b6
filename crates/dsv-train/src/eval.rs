//! The loss on held-out clips at fixed noise, and how well each block's keys are chosen.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::Tensor;
use dsv_data::Example;
use dsv_dit::{Dit, flow_loss};
use serde::Serialize;

use crate::batch::{Draw, HostBatch};
use crate::device::read;
use crate::network::Network;
use crate::ranks::View;
use crate::{Error, Ranks, Report, Settings, data};

/// What [`evaluate`] finds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The step of the checkpoint.
    pub step: u64,
    /// The flow-matching loss, with the attention that the next step would use.
    pub held_out_loss: f32,
    /// The mean of the blocks' recall.
    pub recall: f32,
    /// The mean of the blocks' density.
    pub density: f32,
    /// One for each block, in order.
    pub blocks: Vec<BlockEvaluation>,
}

/// One block's attention. Both figures are 1 when it is dense.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct BlockEvaluation {
    /// The share of the true attention mass that the selected keys hold.
    pub recall: f32,
    /// The share of keys selected.
    pub density: f32,
}

/// `examples` must not be empty. `watch` is shown each block's queries and keys.
pub(crate) fn held_out_loss(
    network: &Network,
    model: &Dit,
    examples: &[Example],
    watch: impl Fn(&View, usize, &Tensor<4>, &Tensor<4>) -> Result<(), dsv_attention::Error>,
) -> Result<f32, Error> {
    let config = &network.config;
    let mut total = Tensor::<1>::from_floats([0.0], &network.device);
    let mut attentions = BTreeMap::new();
    for index in 0..config.train.eval_samples {
        let draw = Draw::held_out(examples, index, config);
        let size = draw.size();
        let attention = attentions
            .entry(size)
            .or_insert_with(|| network.attention_at(size));
        let view = network.view(attention, size, 1)?;
        let batch = HostBatch::new(&[draw], &network.encoders)?.upload(network, &view);
        let inputs = (batch.noisy, &batch.times[..], batch.text);
        let predicted = view.velocity(model, inputs, |block, q, k| watch(&view, block, q, k))?;
        total = total + flow_loss(predicted, batch.velocity) * view.share;
    }
    // Every replica evaluates every clip, since sharded weights need all ranks in step.
    if let Some(context) = &network.context {
        total = context.sequence().all_reduce(total)?;
    }
    Ok(read(total)?[0] / config.train.eval_samples as f32)
}

/// Evaluates a run's newest checkpoint, with `settings` on top of the run's own.
pub fn evaluate(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Evaluation, Error> {
    ranks.run(|| measure(run, settings, ranks, report))
}

fn measure(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Evaluation, Error> {
    let (network, step) = Network::load(run, settings, ranks, report)?;
    let config = &network.config;
    let examples = ranks
        .leader_first(|| data::dataset(config, &network.encoders, report))?
        .held_out;
    if examples.is_empty() {
        return Err(Error::file(
            run,
            "no clip is held out; that takes two clips and data.held_out above 0",
        ));
    }
    let sums = RefCell::new(vec![BlockEvaluation::default(); config.model.layers]);
    let measure = |view: &View, block: usize, q: &Tensor<4>, k: &Tensor<4>| {
        let (measured, sum) = (view.measure(block, q, k)?, &mut sums.borrow_mut()[block]);
        sum.recall += measured.recall;
        sum.density += measured.density;
        Ok(())
    };
    let held_out_loss = held_out_loss(&network, &network.model, &examples, measure)?;

    let samples = config.train.eval_samples as f32;
    let average = |sum: &BlockEvaluation| BlockEvaluation {
        recall: sum.recall / samples,
        density: sum.density / samples,
    };
    let blocks: Vec<_> = sums.into_inner().iter().map(average).collect();
    let mean =
        |of: fn(&BlockEvaluation) -> f32| blocks.iter().map(of).sum::<f32>() / blocks.len() as f32;
    Ok(Evaluation {
        step,
        held_out_loss,
        recall: mean(|block| block.recall),
        density: mean(|block| block.density),
        blocks,
    })
}
