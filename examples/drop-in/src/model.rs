//! An ordinary transformer of Burn's parts. The five lines that end in `// dsv` bring in sparse
//! attention.

use burn::nn::{Gelu, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use dsv_attention::{AttentionConfig, SparseAttention, StepReport}; // dsv

use crate::Outcome;

pub const WIDTH: usize = 32;
pub const HEADS: usize = 2;
pub const HEAD_DIM: usize = WIDTH / HEADS;
const BLOCKS: usize = 2;
const RATE: f64 = 0.01;

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    /// Queries and keys share one, so alike tokens attend to each other from the start.
    projections: [Linear; 2],
    output: Linear,
    feed_forward: [Linear; 2],
}

impl Block {
    fn new(device: &Device) -> Self {
        let linear = || LinearConfig::new(WIDTH, WIDTH).init(device);
        Self {
            norms: [(); 2].map(|()| LayerNormConfig::new(WIDTH).init(device)),
            projections: [linear(), linear()],
            output: linear(),
            feed_forward: [linear(), linear()],
        }
    }

    /// From `[batch, tokens, width]`, each as `[batch, heads, tokens, head_dim]`.
    fn project(&self, x: Tensor<3>) -> [Tensor<4>; 3] {
        let [batch, tokens, _] = x.dims();
        let x = self.norms[0].forward(x);
        let [q, v] = self.projections.each_ref().map(|linear| {
            let projected = linear.forward(x.clone());
            projected
                .reshape([batch, tokens, HEADS, HEAD_DIM])
                .swap_dims(1, 2)
        });
        [q.clone(), q, v]
    }

    fn finish(&self, x: Tensor<3>, attended: Tensor<4>) -> Tensor<3> {
        let attended = attended.swap_dims(1, 2).reshape(x.dims());
        let x = x + self.output.forward(attended);
        let [up, down] = &self.feed_forward;
        let hidden = Gelu::new().forward(up.forward(self.norms[1].forward(x.clone())));
        x + down.forward(hidden)
    }
}

#[derive(Module, Debug)]
pub struct Model {
    blocks: Vec<Block>,
    pub attention: SparseAttention, // dsv
}

impl Model {
    pub fn new(config: &AttentionConfig, device: &Device) -> Outcome<Self> {
        Ok(Self {
            blocks: (0..BLOCKS).map(|_| Block::new(device)).collect(),
            attention: config.init(BLOCKS, HEADS, HEAD_DIM, 0, device)?, // dsv
        })
    }

    /// Both ends are `[batch, tokens, width]`.
    pub fn forward(&self, mut x: Tensor<3>) -> Outcome<Tensor<3>> {
        for (index, block) in self.blocks.iter().enumerate() {
            let [q, k, v] = block.project(x.clone());
            let attended = self.attention.forward(index, q, k, v)?; // dsv
            x = block.finish(x, attended);
        }
        Ok(x)
    }

    /// One step of training. Returns the new model, the loss and what attention did.
    pub fn step(
        self,
        optimizer: &mut ModuleOptimizer,
        [input, target]: [Tensor<3>; 2],
    ) -> Outcome<(Self, f32, StepReport)> {
        let loss = (self.forward(input)? - target).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &self);
        let mut model = optimizer.step(RATE, self, gradients);
        let report = model.attention.end_step()?; // dsv
        Ok((model, loss.into_scalar(), report))
    }
}
