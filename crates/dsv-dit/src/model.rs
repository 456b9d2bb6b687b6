//! The whole model: embedding, blocks and head.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor};
use dsv_layers::{layer_norm, unbind};

use crate::ops::{Linear, parameter};
use crate::{
    Block, BlockModel, Conditioning, DitConfig, Embedding, Error, Rope, SelfAttention, weights,
};

/// The last part of the model.
#[derive(Module, Debug)]
pub struct Head {
    proj_out: Linear,
    scale_shift_table: Param<Tensor<3>>,
}

impl Head {
    /// Maps `[batch, tokens, width]` to the f32 velocity, `[batch, tokens, 4 * channels]`.
    pub fn forward(&self, x: Tensor<3>, conditioning: &Conditioning) -> Tensor<3> {
        let table = self.scale_shift_table.val() + conditioning.time.clone();
        let [shift, scale] = unbind(table);
        self.proj_out
            .forward(layer_norm(x, scale + 1.0, shift))
            .cast(DType::F32)
    }
}

/// A video diffusion transformer. It works on tokens laid out by [`TokenOrder`](crate::TokenOrder).
#[derive(Module, Debug)]
pub struct Dit {
    embedding: Embedding,
    blocks: Vec<Block>,
    head: Head,
}

impl Dit {
    /// A model whose parameters have their shapes, are zero, and take no memory until they are read.
    pub fn skeleton(config: &DitConfig, device: &Device) -> Result<Self, Error> {
        config.validate()?;
        let head = Head {
            proj_out: Linear::new(config.width(), config.token_dim(), device),
            scale_shift_table: parameter([1, 2, config.width()], device),
        };
        let blocks = (0..config.layers)
            .map(|index| Block::new(index, config, device))
            .collect();
        Ok(Self {
            embedding: Embedding::new(config, device),
            blocks,
            head,
        })
    }

    /// The number of parameters that `config` gives, without allocating them.
    pub fn parameter_count(config: &DitConfig) -> Result<usize, Error> {
        Ok(Self::skeleton(config, &Device::flex())?.num_params())
    }

    /// What runs before the blocks.
    pub fn embedding(&self) -> &Embedding {
        &self.embedding
    }

    /// The blocks, in order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// What runs after the blocks.
    pub fn head(&self) -> &Head {
        &self.head
    }

    /// The velocity of `tokens`, in their shape. The arguments are [`Embedding::forward`]'s.
    pub fn forward(
        &self,
        tokens: Tensor<3>,
        times: &[f32],
        text: Tensor<3>,
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        let (mut x, conditioning) = self.embedding.forward(tokens, times, text);
        for block in &self.blocks {
            x = block.forward(x, &conditioning, rope, attention)?;
        }
        Ok(self.head.forward(x, &conditioning))
    }
}

impl BlockModel for Dit {
    type Embedding = Embedding;
    type Block = Block;
    type Head = Head;

    const NAME: &'static str = "dit";

    fn skeleton(config: &DitConfig, device: &Device) -> Result<Self, Error> {
        Self::skeleton(config, device)
    }

    fn parts(&self) -> (&Embedding, &[Block], &Head) {
        (&self.embedding, &self.blocks, &self.head)
    }

    fn forward_embedding(
        embedding: &Embedding,
        tokens: Tensor<3>,
        times: &[f32],
        text: Tensor<3>,
    ) -> (Tensor<3>, Vec<Tensor<3>>) {
        let (x, conditioning) = embedding.forward(tokens, times, text);
        (x, conditioning.tensors().into())
    }

    fn forward_block(
        block: &Block,
        x: Tensor<3>,
        conditioning: &[Tensor<3>],
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        block.forward(
            x,
            &Conditioning::from_tensors(conditioning),
            rope,
            attention,
        )
    }

    fn recompute_block(
        block: &Block,
        x: Tensor<3>,
        conditioning: &[Tensor<3>],
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        let conditioning = Conditioning::from_tensors(conditioning);
        block.run(x, &conditioning, rope, attention, false)
    }

    fn forward_head(head: &Head, x: Tensor<3>, conditioning: &[Tensor<3>]) -> Tensor<3> {
        head.forward(x, &Conditioning::from_tensors(conditioning))
    }

    fn initial_values(name: &str, shape: &[usize], config: &DitConfig, seed: u64) -> Vec<f32> {
        weights::initial_values(name, shape, config, seed)
    }

    fn stored_name(path: String) -> String {
        weights::diffusers_name(path)
    }

    fn with_lora(self, rank: usize, alpha: f64, parts: &[&str], seed: u64) -> Result<Self, Error> {
        self.with_lora(rank, alpha, parts, seed)
    }
}
