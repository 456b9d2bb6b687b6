//! DINOv2's vision transformer.

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::resize::interpolation;
use crate::Error;
use crate::nn::{Activation, Block, BlockNames, BlockSizes, Conv, LayerNorm, Loader, upload};

const NAMES: BlockNames = BlockNames {
    norms: ["norm1", "norm2"],
    projections: [
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
        "attention.output.dense",
    ],
    gains: Some(["layer_scale1.lambda1", "layer_scale2.lambda1"]),
};

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    pub hidden_size: usize,
    pub patch_size: usize,
    pub image_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    mlp_ratio: f64,
    hidden_act: Activation,
    layer_norm_eps: f64,
}

pub(super) struct Dinov2 {
    patches: Conv,
    class: Tensor<3>,
    /// `[1, 1 + side x side, width]`: the class token's, then those of the grid it was trained on.
    positions: Tensor<3>,
    side: usize,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Dinov2 {
    pub fn new(from: &Loader, config: &Config) -> Result<Self, Error> {
        let width = config.hidden_size;
        let patch = config.patch_size;
        let epsilon = config.layer_norm_eps;
        let side = config.image_size / patch;
        let sizes = BlockSizes {
            width,
            hidden: (width as f64 * config.mlp_ratio) as usize,
            heads: config.num_attention_heads,
            epsilon,
            activation: config.hidden_act,
        };
        let blocks = (0..config.num_hidden_layers)
            .map(|at| Block::new(&from.at("encoder.layer").at(at), &NAMES, sizes));
        let embeddings = from.at("embeddings");
        let tokens = |name, count| embeddings.tensor(name, &[1, count, width], [1, count, width]);
        let patches = Conv::new(
            &embeddings.at("patch_embeddings.projection"),
            &[width, 3, patch, patch],
        )?;
        Ok(Self {
            patches: patches.strided(patch, (0, 0)),
            class: tokens("cls_token", 1)?,
            positions: tokens("position_embeddings", 1 + side * side)?,
            side,
            blocks: blocks.collect::<Result<_, _>>()?,
            norm: LayerNorm::new(&from.at("layernorm"), width, epsilon)?,
        })
    }

    /// From `[images, 3, height, width]` to the class token's last state, `[images, 1, width]`.
    pub fn forward(&self, pixels: Tensor<4>) -> Tensor<3> {
        let patches = self.patches.forward(pixels);
        let [images, width, down, across] = patches.dims();
        let patches =
            patches.reshape([images, width, down * across]).transpose() + self.grid(down, across);
        let class = self.class.clone() + self.positions.clone().narrow(1, 0, 1);
        let x = Tensor::cat(vec![class.repeat_dim(0, images), patches], 1);
        let x = self
            .blocks
            .iter()
            .fold(x, |x, block| block.forward(x, None));
        self.norm.forward(x.narrow(1, 0, 1))
    }

    /// The position embeddings, resampled to `[1, down x across, width]`.
    fn grid(&self, down: usize, across: usize) -> Tensor<3> {
        let side = self.side;
        let width = self.class.dims()[2];
        let device = self.class.device();
        let matrix = |to: usize| upload(interpolation(side, to), [1, to, side], &device);
        let grid =
            self.positions
                .clone()
                .narrow(1, 1, side * side)
                .reshape([1, side, side * width]);
        let grid = matrix(down).matmul(grid).reshape([down, side, width]);
        matrix(across)
            .matmul(grid)
            .reshape([1, down * across, width])
    }
}
