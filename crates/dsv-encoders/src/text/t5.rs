//! The encoder of T5 and of its descendants.

use burn::tensor::{Device, Int, Tensor, TensorData};
use dsv_weights::Place;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Architecture, Network};
use crate::Error;
use crate::nn::{Activation, Linear, Loader, Table, attend_heads, parse_config, unsupported};

/// The defaults are transformers'.
#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    model_type: String,
    vocab_size: usize,
    d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_layers: usize,
    num_heads: usize,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: usize,
    layer_norm_epsilon: f64,
    feed_forward_proj: String,
    #[serde(skip_deserializing)]
    activation: Activation,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: "t5".into(),
            vocab_size: 32128,
            d_model: 512,
            d_kv: 64,
            d_ff: 2048,
            num_layers: 6,
            num_heads: 8,
            relative_attention_num_buckets: 32,
            relative_attention_max_distance: 128,
            layer_norm_epsilon: 1e-6,
            feed_forward_proj: "relu".into(),
            activation: Activation::Relu,
        }
    }
}

impl Config {
    pub fn parse(place: &Place, json: &Value) -> Result<Self, Error> {
        let mut config: Self = parse_config(place, json)?;
        config.activation = match &config.feed_forward_proj[..] {
            "gated-gelu" => Activation::GeluNew,
            name => parse_config(place, &name.trim_start_matches("gated-").into())?,
        };
        let buckets = config.relative_attention_num_buckets;
        if buckets < 4 || config.relative_attention_max_distance <= buckets / 4 {
            return Err(unsupported(
                place,
                "its config has too few position buckets or too short a distance",
            ));
        }
        Ok(config)
    }
}

impl Architecture for Config {
    fn family(&self) -> &'static str {
        if self.model_type == "umt5" {
            "umt5"
        } else {
            "t5"
        }
    }

    fn dim(&self) -> usize {
        self.d_model
    }

    fn positions(&self) -> usize {
        usize::MAX
    }

    fn ignores(name: &str) -> bool {
        ["decoder.", "lm_head.", "encoder.embed_tokens."]
            .iter()
            .any(|part| name.starts_with(part))
    }

    fn build(&self, from: &Loader) -> Result<Box<dyn Network>, Error> {
        // The two names are one tensor, and a checkpoint may keep either.
        let table = if from.has("shared.weight") {
            "shared.weight"
        } else {
            "encoder.embed_tokens.weight"
        };
        let blocks = (0..self.num_layers).map(|at| {
            let own_positions = at == 0 || self.model_type == "umt5";
            Block::new(
                &from.at(format!("encoder.block.{at}.layer")),
                self,
                own_positions,
            )
        });
        Ok(Box::new(Encoder {
            embedding: from.table(table, [self.vocab_size, self.d_model])?,
            blocks: blocks.collect::<Result<_, _>>()?,
            norm: RmsNorm::new(&from.at("encoder.final_layer_norm"), self)?,
            buckets: self.relative_attention_num_buckets,
            max_distance: self.relative_attention_max_distance,
        }))
    }
}

struct RmsNorm {
    weight: Tensor<3>,
    epsilon: f64,
}

impl RmsNorm {
    fn new(from: &Loader, config: &Config) -> Result<Self, Error> {
        let weight = from.tensor("weight", &[config.d_model], [1, 1, config.d_model])?;
        Ok(Self {
            weight,
            epsilon: config.layer_norm_epsilon,
        })
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let size = ((x.clone() * x.clone()).mean_dim(2) + self.epsilon).sqrt();
        x / size * self.weight.clone()
    }
}

struct Block {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    /// `[buckets, heads]`. In T5 later blocks share the first one's; in UMT5 each has its own.
    positions: Option<Tensor<2>>,
    up: Linear,
    gate: Option<Linear>,
    down: Linear,
    heads: usize,
    activation: Activation,
}

impl Block {
    fn new(from: &Loader, config: &Config, own_positions: bool) -> Result<Self, Error> {
        let attention = from.at("0.SelfAttention");
        let dense = from.at("1.DenseReluDense");
        let width = config.d_model;
        let inner = config.num_heads * config.d_kv;
        let norm = |at: usize| RmsNorm::new(&from.at(at).at("layer_norm"), config);
        let project = |name| Linear::unbiased(&attention.at(name), width, inner);
        let widen = |name| Linear::unbiased(&dense.at(name), width, config.d_ff);
        let gated = config.feed_forward_proj.starts_with("gated-");
        let table = [config.relative_attention_num_buckets, config.num_heads];
        let positions = || attention.tensor("relative_attention_bias.weight", &table, table);
        Ok(Self {
            norms: [norm(0)?, norm(1)?],
            qkv: [project("q")?, project("k")?, project("v")?],
            out: Linear::unbiased(&attention.at("o"), inner, width)?,
            positions: own_positions.then(positions).transpose()?,
            up: widen(if gated { "wi_0" } else { "wi" })?,
            gate: gated.then(|| widen("wi_1")).transpose()?,
            down: Linear::unbiased(&dense.at("wo"), config.d_ff, width)?,
            heads: config.num_heads,
            activation: config.activation,
        })
    }

    /// T5 does not scale its scores.
    fn forward(&self, x: Tensor<3>, bias: Option<&Tensor<3>>) -> Tensor<3> {
        let normed = self.norms[0].forward(x.clone());
        let qkv = self
            .qkv
            .each_ref()
            .map(|layer| layer.forward(normed.clone()));
        let x = x + self.out.forward(attend_heads(qkv, self.heads, bias));
        let normed = self.norms[1].forward(x.clone());
        let mut hidden = self.activation.apply(self.up.forward(normed.clone()));
        if let Some(gate) = &self.gate {
            hidden = hidden * gate.forward(normed);
        }
        x + self.down.forward(hidden)
    }
}

struct Encoder {
    embedding: Table,
    blocks: Vec<Block>,
    norm: RmsNorm,
    buckets: usize,
    max_distance: usize,
}

impl Encoder {
    /// Each direction has half of the buckets: half of those for one distance each, and the rest on
    /// a logarithmic scale. Powers of two lie on the borders, so the roundings must be PyTorch's.
    fn bucket(&self, query: usize, key: usize) -> i32 {
        let half = self.buckets / 2;
        let exact = self.buckets / 4;
        let distance = query.abs_diff(key);
        let bucket = if distance < exact {
            distance
        } else {
            let range = (self.max_distance as f64 / exact as f64).ln() as f32;
            let share = (distance as f32 / exact as f32).ln() / range;
            (exact + (share * (half - exact) as f32) as usize).min(half - 1)
        };
        (bucket + if key > query { half } else { 0 }) as i32
    }
}

impl Network for Encoder {
    fn forward(&self, tokens: &[usize], device: &Device) -> Result<Tensor<3>, Error> {
        let count = tokens.len();
        let buckets: Vec<_> = (0..count * count)
            .map(|at| self.bucket(at / count, at % count))
            .collect();
        let buckets =
            Tensor::<1, Int>::from_data(TensorData::new(buckets, [count * count]), device);
        let mut x = self.embedding.look_up(tokens, device)?;
        let mut bias = None;
        for block in &self.blocks {
            if let Some(table) = &block.positions {
                let scores = table.clone().transpose().select(1, buckets.clone());
                bias = Some(scores.reshape([block.heads, count, count]));
            }
            x = block.forward(x, bias.as_ref());
        }
        Ok(self.norm.forward(x))
    }
}
