//! What a trainer needs to know of a model: an embedding, a list of blocks and a head.

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use crate::{DitConfig, Error, Rope, SelfAttention, weights};

/// A video transformer that can be run one part at a time, which is how a trainer recomputes
/// blocks and shards weights.
///
/// The module's parameters must be those of the embedding, the blocks and the head, in that order.
/// A part may be run twice and must give the same result, so it cannot draw random numbers. A rank
/// may hold only some of a clip's tokens, so only [`SelfAttention`] may mix tokens, and only
/// [`Rope`] knows where they lie.
pub trait BlockModel: Module + Clone {
    /// What runs before the blocks.
    type Embedding: Module;
    /// One block.
    type Block: Module;
    /// What runs after the blocks.
    type Head: Module;

    /// Stored with a run, so that no other model opens it.
    const NAME: &'static str;

    /// A model of `config.layers` blocks, whose attention has `config.heads` heads of
    /// `config.head_dim`. Only the parameters' shapes count, so leave them unread, as Burn's
    /// initialisers do.
    fn skeleton(config: &DitConfig, device: &Device) -> Result<Self, Error>;

    /// The embedding, the blocks and the head.
    fn parts(&self) -> (&Self::Embedding, &[Self::Block], &Self::Head);

    /// From `tokens`, `[batch, tokens, 4 * channels]`, to the first block's input, with the
    /// conditioning that every block and the head are given. `text` is
    /// `[batch, text tokens, text_dim]`, and `times` runs from 0 (clean) to 1 (noise).
    ///
    /// `tokens` is bf16 on a device with tensor cores. Parameters are always f32.
    fn forward_embedding(
        embedding: &Self::Embedding,
        tokens: Tensor<3>,
        times: &[f32],
        text: Tensor<3>,
    ) -> (Tensor<3>, Vec<Tensor<3>>);

    /// Maps `[batch, tokens, width]` to the same shape. It calls `attention` once, with its own index.
    fn forward_block(
        block: &Self::Block,
        x: Tensor<3>,
        conditioning: &[Tensor<3>],
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error>;

    /// [`forward_block`](Self::forward_block) for a backward pass, which uses the result's graph and
    /// never its values. A model may leave out what only those need.
    fn recompute_block(
        block: &Self::Block,
        x: Tensor<3>,
        conditioning: &[Tensor<3>],
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        Self::forward_block(block, x, conditioning, rope, attention)
    }

    /// The f32 velocity, `[batch, tokens, 4 * channels]`.
    fn forward_head(head: &Self::Head, x: Tensor<3>, conditioning: &[Tensor<3>]) -> Tensor<3>;

    /// The values that the parameter of this [`stored_name`](Self::stored_name) starts from. They
    /// must follow from the arguments alone, so that all ranks agree.
    ///
    /// By default a `bias` or a `beta` is 0, any other vector is 1, and a matrix is normal with
    /// variance 1 / inputs.
    fn initial_values(name: &str, shape: &[usize], _config: &DitConfig, seed: u64) -> Vec<f32> {
        let zero = name.ends_with("bias") || name.ends_with("beta");
        weights::scaled_normal(name, shape, zero, seed)
    }

    /// A parameter's name in a checkpoint, given its path through the modules. By default the path.
    fn stored_name(path: String) -> String {
        path
    }

    /// As [`Dit::with_lora`](crate::Dit::with_lora). By default a model has no adapters.
    fn with_lora(
        self,
        _rank: usize,
        _alpha: f64,
        _parts: &[&str],
        _seed: u64,
    ) -> Result<Self, Error> {
        Err(Error::Invalid(format!(
            "the model {} has no LoRA",
            Self::NAME
        )))
    }
}
