//! The fused layers, as each backend implements them.

use burn::backend::Backend;
use burn::backend::tensor::FloatTensor;

/// Added to a variance before its root is taken.
pub const NORM_EPSILON: f32 = 1e-6;
/// GELU's tanh form is `x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²))`.
pub const GELU_LINEAR: f32 = 1.595_769;
pub const GELU_CUBIC: f32 = GELU_LINEAR * 0.044_715;

/// Each comment lists the inputs. On a GPU, a layer that reads a product `y` gets its bias as the last.
#[derive(Clone, Copy, Debug)]
pub enum Layer {
    /// `x` and one to three weights, with an output for each.
    Linear,
    /// The same in FP8. Unless it is `tracked`, it keeps nothing for a backward pass.
    Fp8Linear { tracked: bool },
    /// `x`, two weights with GELU between them, and the first one's bias.
    Fp8FeedForward { tracked: bool },
    /// `x`, a weight that does not train, and two thin matrices whose product times `scale` adds to it.
    /// Unless it is `computed`, the result is left unwritten.
    Adapted { scale: f32, computed: bool },
    /// `[batch, rows, width]`, with an output for each row.
    Unbind,
    /// `x`, the scale, the shift. With `residual`, `x` is a second output. `offset` adds to the scale.
    CentredNorm { residual: bool, offset: f32 },
    /// `y`, the weight, and any rotation's table.
    HeadNorm { heads: usize },
    /// `y`.
    SplitHeads { heads: usize },
    /// `x`, whose two middle axes change places.
    Transpose,
    /// `x`, `y`, and any gate.
    Residual,
    /// `y`.
    Gelu,
    /// An output, and the gradient that it is to receive. The result has no meaning.
    Seed,
}

/// A forward pass's outputs, and what its backward pass reads.
pub struct Forward<T> {
    pub outputs: Vec<T>,
    pub kept: Vec<T>,
}

pub trait Layers: Backend {
    fn forward(layer: Layer, inputs: Vec<FloatTensor<Self>>) -> Forward<FloatTensor<Self>>;

    /// The inputs' gradients in order. Those not `wanted`, and those of constants, may be absent.
    fn backward(
        layer: Layer,
        kept: Vec<FloatTensor<Self>>,
        d_outputs: Vec<FloatTensor<Self>>,
        wanted: &[bool],
    ) -> Vec<Option<FloatTensor<Self>>>;
}
