//! A small transformer made of Burn's own layers. Unlike the built-in one it has no cross-attention
//! and no modulation: each block adds one vector for the time and the caption to its tokens.

use burn::module::Module;
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::tensor::activation::silu;
use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_dit::{BlockModel, DitConfig, Error, Rope, SelfAttention};

const TIME_FEATURES: usize = 8;

#[derive(Module, Debug)]
pub struct Model {
    stem: Stem,
    layers: Vec<Layer>,
    output: Linear,
}

#[derive(Module, Debug)]
pub struct Stem {
    patches: Linear,
    time: Linear,
    caption: Linear,
}

#[derive(Module, Debug)]
pub struct Layer {
    norm: LayerNorm,
    qkv: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
    heads: usize,
    index: usize,
}

impl BlockModel for Model {
    type Embedding = Stem;
    type Block = Layer;
    type Head = Linear;

    const NAME: &'static str = "own-model";

    fn skeleton(config: &DitConfig, device: &Device) -> Result<Self, Error> {
        let width = config.width();
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        let layer = |index| Layer {
            norm: LayerNormConfig::new(width).init(device),
            qkv: linear(width, 3 * width),
            out: linear(width, width),
            up: linear(width, config.ffn_dim),
            down: linear(config.ffn_dim, width),
            heads: config.heads,
            index,
        };
        Ok(Self {
            stem: Stem {
                patches: linear(config.token_dim(), width),
                time: linear(TIME_FEATURES, width),
                caption: linear(config.text_dim, width),
            },
            layers: (0..config.layers).map(layer).collect(),
            output: linear(width, config.token_dim()),
        })
    }

    fn parts(&self) -> (&Stem, &[Layer], &Linear) {
        (&self.stem, &self.layers, &self.output)
    }

    fn forward_embedding(
        stem: &Stem,
        tokens: Tensor<3>,
        times: &[f32],
        text: Tensor<3>,
    ) -> (Tensor<3>, Vec<Tensor<3>>) {
        let cosines = |&time: &f32| (1..=TIME_FEATURES).map(move |k| (time * k as f32).cos());
        let features = times.iter().flat_map(cosines).collect();
        let features = TensorData::new(features, [times.len(), 1, TIME_FEATURES]);
        let time = stem
            .time
            .forward(Tensor::from_data(features, &tokens.device()));
        let caption = stem.caption.forward(text.mean_dim(1));
        // Burn's layers need inputs of their weights' type.
        (
            stem.patches.forward(tokens.cast(DType::F32)),
            vec![time + caption],
        )
    }

    fn forward_block(
        layer: &Layer,
        x: Tensor<3>,
        conditioning: &[Tensor<3>],
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        let [batch, tokens, width] = x.dims();
        let normed = layer.norm.forward(x.clone() + conditioning[0].clone());
        let qkv = layer.qkv.forward(normed.clone());
        let [q, k, v] = [0, 1, 2].map(|part| {
            let part = qkv.clone().narrow(2, part * width, width);
            part.reshape([batch, tokens, layer.heads, width / layer.heads])
                .swap_dims(1, 2)
        });
        let attended = attention.attend(layer.index, rope.rotate(q), rope.rotate(k), v)?;
        let attended = attended.swap_dims(1, 2).reshape([batch, tokens, width]);
        Ok(x + layer.out.forward(attended) + layer.down.forward(silu(layer.up.forward(normed))))
    }

    fn forward_head(output: &Linear, x: Tensor<3>, _: &[Tensor<3>]) -> Tensor<3> {
        output.forward(x)
    }
}
