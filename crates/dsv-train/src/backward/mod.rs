//! The backward pass, one block at a time.
//!
//! Burn has no hooks and cannot recompute a block. So each part of the model gets a graph of its
//! own, cut at its inputs, and is run backward from the gradient of its output.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};
use dsv_dit::{BlockModel, Rope, SelfAttention, flow_loss};
use dsv_layers::with_gradient;
use dsv_pipeline::ShardedModel;

use crate::Error;
use crate::batch::Batch;
use crate::parameters::{gradients, take_gradient, values};

/// The inputs of one part, cut off from whatever computed them.
struct Leaves {
    x: Tensor<3>,
    conditioning: Vec<Tensor<3>>,
}

impl Leaves {
    /// The conditioning needs a gradient only when the embedding, which made it, trains.
    fn new(x: Tensor<3>, conditioning: &[Tensor<3>], embedding_trains: bool) -> Self {
        let cut = |tensor: Tensor<3>| tensor.inner().autodiff();
        let leaf = |tensor: &Tensor<3>| cut(tensor.clone()).set_require_grad(embedding_trains);
        Self {
            x: cut(x).require_grad(),
            conditioning: conditioning.iter().map(leaf).collect(),
        }
    }

    /// Returns the gradient of `x`, and adds the conditioning's to `totals`.
    fn pass_back(&self, found: &mut Gradients, totals: &mut [Option<Tensor<3>>]) -> Tensor<3> {
        for (total, leaf) in totals.iter_mut().zip(&self.conditioning) {
            *total = total
                .take()
                .into_iter()
                .chain(leaf.grad_remove(found))
                .reduce(Tensor::add);
        }
        take_gradient(&self.x, found)
    }
}

/// A block's forward pass, with its graph.
struct Traced<B> {
    block: B,
    leaves: Leaves,
    output: Tensor<3>,
}

/// What a block leaves for its backward pass.
enum Kept<B> {
    Graph(Box<Traced<B>>),
    Input(Box<Tensor<3>>),
}

/// This rank's share of a step's loss and gradients, summed as each part of the model yields its own.
#[derive(Default)]
pub(crate) struct Sums {
    loss: Option<Tensor<1>>,
    /// By the part's place in the model.
    parts: BTreeMap<usize, Vec<Tensor<1>>>,
}

impl Sums {
    fn add(&mut self, part: usize, gradients: Vec<Tensor<1>>) {
        let sums = match self.parts.remove(&part) {
            Some(sums) => sums
                .into_iter()
                .zip(gradients)
                .map(|(a, b)| a + b)
                .collect(),
            None => gradients,
        };
        self.parts.insert(part, sums);
    }

    /// The loss, and each part's gradients in the order of [`values`].
    pub fn finish(self) -> (Tensor<1>, impl Iterator<Item = Vec<Tensor<1>>>) {
        (
            self.loss.expect("a step has a batch"),
            self.parts.into_values(),
        )
    }
}

pub(crate) struct Pass<'a, M> {
    pub model: &'a ShardedModel<M>,
    /// The weight of this batch's tokens in the step's mean.
    pub share: f32,
    pub rope: &'a Rope,
    /// Called once for each block, on the way forward.
    pub attention: &'a dyn SelfAttention,
    /// Called when a block is recomputed. It must attend as `attention` did, and learn nothing.
    pub again: &'a dyn SelfAttention,
    /// The last so many blocks keep their graph, which is gone before most gradients exist. The
    /// others keep only their input.
    pub kept_blocks: usize,
    /// Called between the two directions.
    pub turn: &'a dyn Fn(),
}

impl<M: BlockModel> Pass<'_, M> {
    /// Returns what the batch adds to the loss.
    pub fn run(&self, batch: &Batch, sums: &mut Sums) -> Result<Tensor<1>, Error> {
        let layers = self.model.layers();
        // With shards, a rank keeps its part of each gradient's sum over all ranks.
        let keep = |gradients: Vec<Tensor<1>>| match self.model.sharding.sharers() {
            Some(group) => gradients
                .into_iter()
                .map(|it| group.reduce_scatter(it))
                .collect(),
            None => Ok(gradients),
        };
        let embedding_trains = !values(self.model.local.parts().0).is_empty();
        let embedding = self.model.embedding().train();
        let noisy = batch.noisy.clone().autodiff();
        let text = batch.text.clone().autodiff();
        let (embedded, tracked) = M::forward_embedding(&embedding, noisy, &batch.times, text);
        let conditioning = Vec::from_iter(tracked.iter().cloned().map(Tensor::inner));
        let leaves = |x| Leaves::new(x, &conditioning, embedding_trains);
        let trace = |index, x, attention| {
            let block = self.model.block(index).train();
            let leaves = leaves(x);
            let output = M::forward_block(
                &block,
                leaves.x.clone(),
                &leaves.conditioning,
                self.rope,
                attention,
            )?;
            Ok::<_, Error>(Traced {
                block,
                leaves,
                output,
            })
        };

        let mut x = embedded.clone().inner();
        let mut kept = Vec::new();
        for index in 0..layers {
            if index + self.kept_blocks < layers {
                kept.push(Kept::Input(Box::new(x.clone())));
                x = M::forward_block(
                    &self.model.block(index),
                    x,
                    &conditioning,
                    self.rope,
                    self.attention,
                )?;
            } else {
                let traced = trace(index, x, self.attention)?;
                x = traced.output.clone().inner();
                kept.push(Kept::Graph(Box::new(traced)));
            }
        }

        let mut totals = vec![None; conditioning.len()];
        let (loss, mut upstream) = {
            let head = self.model.head().train();
            let leaves = leaves(x);
            let predicted = M::forward_head(&head, leaves.x.clone(), &leaves.conditioning);
            let loss = flow_loss(predicted, batch.velocity.clone()) * self.share;
            (self.turn)();
            let mut found = loss.backward();
            sums.add(layers + 1, keep(gradients(&head, &mut found))?);
            (loss.inner(), leaves.pass_back(&mut found, &mut totals))
        };
        let earlier = sums.loss.take().into_iter();
        sums.loss = earlier.chain([loss.clone()]).reduce(Tensor::add);

        for (index, kept) in kept.into_iter().enumerate().rev() {
            let Traced {
                block,
                leaves,
                output,
            } = match kept {
                Kept::Graph(traced) => *traced,
                Kept::Input(x) => trace(index, *x, self.again)?,
            };
            let mut found = with_gradient(output, upstream).backward();
            upstream = leaves.pass_back(&mut found, &mut totals);
            sums.add(index + 1, keep(gradients(&block, &mut found))?);
        }

        if embedding_trains {
            let pairs = tracked.into_iter().zip(totals);
            let seeds = pairs.filter_map(|(output, total)| Some(with_gradient(output, total?)));
            let seed = seeds.fold(with_gradient(embedded, upstream), Tensor::add);
            let mut found = seed.backward();
            sums.add(0, keep(gradients(&embedding, &mut found))?);
        }
        Ok(loss)
    }
}

#[cfg(test)]
mod tests;
