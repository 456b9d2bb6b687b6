//! What comes before the blocks: the embeddings of patches, the time and the caption.

use burn::module::Module;
use burn::tensor::activation::silu;
use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_layers::gelu;

use crate::DitConfig;
use crate::ops::{Linear, Mlp};

/// Sines and cosines that stand for the time.
const TIME_FEATURES: usize = 256;
/// Wan counts time from 0 to 1,000.
const TIMESTEPS: f64 = 1000.0;
const MAX_PERIOD: f64 = 10_000.0;

/// What every block and the head are told about the time and the caption. It is f32, since the
/// gradients of all blocks add up in it.
#[derive(Clone, Debug)]
pub struct Conditioning {
    /// `[batch, 1, width]`.
    pub(crate) time: Tensor<3>,
    /// `[batch, 6, width]`: shift, scale and gate for attention, then for the feed-forward layer.
    pub(crate) modulation: Tensor<3>,
    /// `[batch, text tokens, width]`.
    pub(crate) text: Tensor<3>,
}

impl Conditioning {
    /// Undoes [`tensors`](Self::tensors).
    pub(crate) fn from_tensors(tensors: &[Tensor<3>]) -> Self {
        let [time, modulation, text] = [0, 1, 2].map(|at| tensors[at].clone());
        Self {
            time,
            modulation,
            text,
        }
    }

    /// Its tensors, for a caller that carries gradients between the model's parts.
    pub fn tensors(&self) -> [Tensor<3>; 3] {
        [&self.time, &self.modulation, &self.text].map(Tensor::clone)
    }

    /// Applies `function` to each tensor.
    #[must_use]
    pub fn map(&self, function: impl Fn(Tensor<3>) -> Tensor<3>) -> Self {
        let [time, modulation, text] = self.tensors().map(function);
        Self {
            time,
            modulation,
            text,
        }
    }
}

/// The first part of the model.
#[derive(Module, Debug)]
pub struct Embedding {
    patch_embedding: Linear,
    time_embedder: Mlp,
    time_proj: Linear,
    text_embedder: Mlp,
}

impl Embedding {
    pub(crate) fn new(config: &DitConfig, device: &Device) -> Self {
        let width = config.width();
        Self {
            patch_embedding: Linear::new(config.token_dim(), width, device),
            time_embedder: Mlp::new([TIME_FEATURES, width, width], device),
            time_proj: Linear::new(width, 6 * width, device),
            text_embedder: Mlp::new([config.text_dim, width, width], device),
        }
    }

    /// `tokens` is `[batch, tokens, 4 * channels]` and `text` `[batch, text tokens, text_dim]`.
    /// `times` has one value for each batch item, from 0 (clean) to 1 (noise).
    ///
    /// The model computes in the type of `tokens`: f32, or on CUDA bf16. Its weights stay f32.
    pub fn forward(
        &self,
        tokens: Tensor<3>,
        times: &[f32],
        text: Tensor<3>,
    ) -> (Tensor<3>, Conditioning) {
        let time = self
            .time_embedder
            .forward(time_features(times, &tokens.device()), |y| silu(y.finish()))
            .finish();
        let [batch, _, width] = time.dims();
        let modulation = self
            .time_proj
            .forward(silu(time.clone()))
            .reshape([batch, 6, width]);
        let text = self
            .text_embedder
            .forward(text.cast(tokens.dtype()), gelu)
            .finish()
            .cast(DType::F32);
        (
            self.patch_embedding.forward(tokens),
            Conditioning {
                time,
                modulation,
                text,
            },
        )
    }
}

fn time_features(times: &[f32], device: &Device) -> Tensor<3> {
    let half = TIME_FEATURES / 2;
    let feature = |time: f32, at: usize| {
        let angle =
            f64::from(time) * TIMESTEPS * MAX_PERIOD.powf(-((at % half) as f64) / half as f64);
        (if at < half { angle.cos() } else { angle.sin() }) as f32
    };
    let values = times
        .iter()
        .flat_map(|&time| (0..TIME_FEATURES).map(move |at| feature(time, at)));
    Tensor::from_data(
        TensorData::new(values.collect(), [times.len(), 1, TIME_FEATURES]),
        device,
    )
}
