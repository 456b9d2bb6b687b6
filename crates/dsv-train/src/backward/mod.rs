//! The backward pass, one block at a time.
//!
//! Burn has no hooks and cannot recompute a block. So each part of the model gets a graph of its
//! own, cut at its inputs, and is run backward from the gradient of its output.

mod sums;

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};
use dsv_compute::HostTensor;
use dsv_dit::{BlockModel, Rope, SelfAttention, flow_loss};
use dsv_layers::with_gradient;
use dsv_pipeline::ShardedModel;

use crate::Error;
use crate::batch::Batch;
use crate::device::failed;
use crate::parameters::{Trainable, take_gradient, values};
pub(crate) use sums::{Reduction, Sums};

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
struct Traced {
    parameters: Trainable,
    leaves: Leaves,
    output: Tensor<3>,
}

/// What a block leaves for its backward pass.
enum Kept {
    Graph(Box<Traced>),
    Input(Box<Tensor<3>>),
    /// The input, on the host.
    Offloaded(Box<HostTensor>),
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
    /// The first so many of those others keep it on the host.
    pub offloaded_blocks: usize,
    /// Called between the two directions.
    pub turn: &'a dyn Fn(),
}

impl<M: BlockModel> Pass<'_, M> {
    /// Returns what the batch adds to the loss.
    pub fn run(&self, batch: &Batch, sums: &mut Sums) -> Result<Tensor<1>, Error> {
        let layers = self.model.layers();
        let recomputed = layers.saturating_sub(self.kept_blocks);
        let embedding_trains = !values(self.model.local.parts().0).is_empty();
        let embedding = self.model.embedding()?.train();
        let noisy = batch.noisy.clone().autodiff();
        let text = batch.text.clone().autodiff();
        let (embedded, tracked) = M::forward_embedding(&embedding, noisy, &batch.times, text);
        let conditioning = Vec::from_iter(tracked.iter().cloned().map(Tensor::inner));
        let leaves = |x| Leaves::new(x, &conditioning, embedding_trains);
        let trace = |block: M::Block, x, again| {
            let block = block.train();
            let leaves = leaves(x);
            let (x, conditioning) = (leaves.x.clone(), &leaves.conditioning);
            let output = match again {
                true => M::recompute_block(&block, x, conditioning, self.rope, self.again),
                false => M::forward_block(&block, x, conditioning, self.rope, self.attention),
            }?;
            Ok::<_, Error>(Traced {
                parameters: Trainable::of(&block),
                leaves,
                output,
            })
        };

        let mut x = embedded.clone().inner();
        let mut kept = Vec::new();
        for (index, block) in self.model.blocks(0..layers).enumerate() {
            if index < recomputed {
                // The copy runs under this block, and lets go of the input when that is launched.
                let mut _leaving = None;
                kept.push(match index < self.offloaded_blocks {
                    true => {
                        let stored;
                        (stored, _leaving) =
                            HostTensor::offload(x.clone().reshape([-1])).map_err(failed)?;
                        Kept::Offloaded(Box::new(stored))
                    }
                    false => Kept::Input(Box::new(x.clone())),
                });
                x = M::forward_block(&block?, x, &conditioning, self.rope, self.attention)?;
            } else {
                let traced = trace(block?, x, false)?;
                x = traced.output.clone().inner();
                kept.push(Kept::Graph(Box::new(traced)));
            }
        }

        let mut totals = vec![None; conditioning.len()];
        let (loss, mut upstream) = {
            let head = self.model.head()?.train();
            let leaves = leaves(x);
            let predicted = M::forward_head(&head, leaves.x.clone(), &leaves.conditioning);
            let loss = flow_loss(predicted, batch.velocity.clone()) * self.share;
            (self.turn)();
            let mut found = loss.backward();
            sums.add(layers + 1, Trainable::of(&head).gradients(&mut found))?;
            (loss.inner(), leaves.pass_back(&mut found, &mut totals))
        };
        sums.add_loss(loss.clone());

        let mut blocks = self.model.blocks((0..recomputed).rev());
        let mut recompute = |x| trace(blocks.next().expect("one for each input")?, x, true);
        while let Some(last) = kept.pop() {
            if let Some(Kept::Offloaded(next)) = kept.last_mut() {
                next.prefetch().map_err(failed)?;
            }
            let Traced {
                parameters,
                leaves,
                output,
            } = match last {
                Kept::Graph(traced) => *traced,
                Kept::Input(x) => recompute(*x)?,
                Kept::Offloaded(x) => {
                    recompute(x.into_floats().map_err(failed)?.reshape(upstream.shape()))?
                }
            };
            let mut found = with_gradient(output, upstream).backward();
            upstream = leaves.pass_back(&mut found, &mut totals);
            sums.add(kept.len() + 1, parameters.gradients(&mut found))?;
        }

        if embedding_trains {
            let pairs = tracked.into_iter().zip(totals);
            let seeds = pairs.filter_map(|(output, total)| Some(with_gradient(output, total?)));
            let seed = seeds.fold(with_gradient(embedded, upstream), Tensor::add);
            let mut found = seed.backward();
            sums.add(0, Trainable::of(&embedding).gradients(&mut found))?;
        }
        sums.settle()?;
        Ok(loss)
    }
}

#[cfg(test)]
mod tests;
