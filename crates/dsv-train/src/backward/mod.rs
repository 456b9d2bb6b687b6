//! The backward pass, one block at a time.
//!
//! Burn has no hooks and cannot recompute a block. So each part of the model gets a graph of its
//! own, cut at its inputs, and is run backward from `sum(output * gradient of the output)`.

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};
use dsv_dit::{Block, Conditioning, Dit, Rope, SelfAttention, flow_loss};

use crate::Error;
use crate::batch::Batch;
use crate::parameters::{gradients, take_gradient};

/// The inputs of one part, cut off from whatever computed them.
struct Leaves {
    x: Tensor<3>,
    conditioning: Conditioning,
}

impl Leaves {
    fn new(x: Tensor<3>, conditioning: &Conditioning) -> Self {
        let leaf = |tensor: Tensor<3>| tensor.inner().autodiff().require_grad();
        Self {
            x: leaf(x),
            conditioning: conditioning.map(leaf),
        }
    }

    /// Returns the gradient of `x`, and adds the conditioning's to `totals`.
    fn pass_back(&self, found: &mut Gradients, totals: &mut [Option<Tensor<3>>; 3]) -> Tensor<3> {
        for (total, leaf) in totals.iter_mut().zip(self.conditioning.tensors()) {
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
    block: Block,
    leaves: Leaves,
    output: Tensor<3>,
}

/// What a block leaves for its backward pass.
enum Kept {
    Graph(Box<Traced>),
    Input(Box<Tensor<3>>),
}

pub(crate) struct Pass<'a> {
    pub model: &'a Dit,
    pub rope: &'a Rope,
    /// Called once for each block, on the way forward.
    pub attention: &'a dyn SelfAttention,
    /// When present, blocks keep only their input and run again with this on the way back.
    pub recompute: Option<&'a dyn SelfAttention>,
}

impl Pass<'_> {
    /// The loss, and the gradients in the order of [`values`](crate::parameters::values).
    pub fn run(&self, batch: &Batch) -> Result<(Tensor<1>, Vec<Tensor<1>>), Error> {
        let embedding = self.model.embedding().clone().train();
        let (noisy, text) = (
            batch.noisy.clone().autodiff(),
            batch.text.clone().autodiff(),
        );
        let (embedded, tracked) = embedding.forward(noisy, &batch.times, text);
        let conditioning = tracked.map(Tensor::inner);
        let trace = |block: &Block, x, attention| {
            let (block, leaves) = (block.clone().train(), Leaves::new(x, &conditioning));
            let output =
                block.forward(leaves.x.clone(), &leaves.conditioning, self.rope, attention)?;
            Ok::<_, Error>(Traced {
                block,
                leaves,
                output,
            })
        };

        let (mut x, mut kept) = (embedded.clone().inner(), Vec::new());
        for block in self.model.blocks() {
            if self.recompute.is_some() {
                kept.push(Kept::Input(Box::new(x.clone())));
                x = block.forward(x, &conditioning, self.rope, self.attention)?;
            } else {
                let traced = trace(block, x, self.attention)?;
                x = traced.output.clone().inner();
                kept.push(Kept::Graph(Box::new(traced)));
            }
        }

        let (head, leaves) = (
            self.model.head().clone().train(),
            Leaves::new(x, &conditioning),
        );
        let loss = flow_loss(
            head.forward(leaves.x.clone(), &leaves.conditioning),
            batch.velocity.clone(),
        );
        let (mut found, mut totals) = (loss.backward(), [None, None, None]);
        let mut upstream = leaves.pass_back(&mut found, &mut totals);
        let mut parts = vec![gradients(&head, &mut found)];

        for (block, kept) in self.model.blocks().iter().zip(kept).rev() {
            let Traced {
                block,
                leaves,
                output,
            } = match kept {
                Kept::Graph(traced) => *traced,
                Kept::Input(x) => trace(block, *x, self.recompute.unwrap_or(self.attention))?,
            };
            let mut found = (output * upstream).sum().backward();
            upstream = leaves.pass_back(&mut found, &mut totals);
            parts.push(gradients(&block, &mut found));
        }

        let pairs = tracked.tensors().into_iter().zip(totals);
        let products = pairs.filter_map(|(output, total)| Some((output * total?).sum()));
        let mut found = products
            .fold((embedded * upstream).sum(), Tensor::add)
            .backward();
        parts.push(gradients(&embedding, &mut found));
        Ok((loss.inner(), parts.into_iter().rev().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use dsv_dit::{DenseAttention, DitConfig, Preset, TokenOrder};
    use dsv_random::Key;

    use super::*;
    use crate::batch::upload;
    use crate::device::read;
    use crate::parameters::update;

    #[test]
    fn block_by_block_gives_the_gradients_of_one_whole_graph() {
        let device = Device::flex();
        let random = |key: u64, shape: [usize; 2], batch: usize| {
            let values =
                (0..batch * shape[0] * shape[1]).map(|at| Key::new(key, "test").normal(at as u64));
            upload(values.collect(), shape, &device)
        };
        let mut config = DitConfig::new(Preset::Tiny, 3, 8);
        config.layers = 3;
        // A new model's output layer is zero, which would make every other gradient zero.
        let model = update(Dit::random(&config, 0, &device).unwrap(), |at, _, value| {
            let shape = value.dims();
            value + random(at as u64, [1, shape[0]], 1).reshape(shape) * 0.05
        });
        let order = TokenOrder::new([3, 3, 6, 10], 32).unwrap();
        let rope = Rope::new(order.positions(), config.head_dim, &device);
        let [noisy, velocity] = [1, 2].map(|key| random(key, order.token_shape(), 2));
        let batch = Batch {
            noisy,
            velocity,
            times: vec![0.3, 0.8],
            text: random(3, [5, 8], 2),
        };

        let whole = model.clone().train();
        let output = whole.forward(
            batch.noisy.clone(),
            &batch.times,
            batch.text.clone(),
            &rope,
            &DenseAttention,
        );
        let whole_loss = flow_loss(output.unwrap(), batch.velocity.clone());
        let expected = gradients(&whole, &mut whole_loss.backward());

        let largest = |tensor: Tensor<1>| read(tensor.abs().max()).unwrap()[0];
        for recompute in [None, Some(&DenseAttention as &dyn SelfAttention)] {
            let (loss, found) = Pass {
                model: &model,
                rope: &rope,
                attention: &DenseAttention,
                recompute,
            }
            .run(&batch)
            .unwrap();
            assert!(largest(loss - whole_loss.clone().inner()) < 1e-6);
            assert_eq!(found.len(), expected.len());
            for (at, (found, expected)) in found.into_iter().zip(&expected).enumerate() {
                let (gap, size) = (largest(found - expected.clone()), largest(expected.clone()));
                assert!(
                    size > 0.0 && gap <= 1e-4 * size,
                    "parameter {at}: {gap} of {size}"
                );
            }
        }
    }
}
