//! The keys of a config, as types.

use std::path::PathBuf;
use std::time::Duration;

use burn::tensor::{DType, Device};
use dsv_attention::{AttentionConfig, SparseAttention};
use dsv_data::{Aspect, Columns, Decoder, Format, Rules, Size, Subset};
use dsv_dit::{BlockModel, Dit, DitConfig, PATCH, Preset};
use dsv_pipeline::Storage;
use serde::{Deserialize, Serialize};

use super::lora::Lora;
use super::output::{Export, Sample, Step};
use super::parallel::Parallel;
use crate::{DeviceChoice, Error};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    pub version: u32,
    pub seed: u64,
    pub weights: Weights,
    /// Unset, it follows `attention.tensor_cores`.
    pub precision: Option<Precision>,
    pub frozen: Frozen,
    /// The [`BlockModel::NAME`] of a model other than the built-in one.
    pub architecture: Option<String>,
    /// Like the next four, this belongs to one invocation, so a run does not keep it.
    #[serde(default, skip_serializing)]
    pub device: DeviceChoice,
    #[serde(default, skip_serializing)]
    pub out: Option<PathBuf>,
    #[serde(default, skip_serializing)]
    pub parallel: Parallel,
    #[serde(default, skip_serializing)]
    pub step: Option<Step>,
    #[serde(default, skip_serializing)]
    pub export: Export,
    pub data: Data,
    pub codec: Codec,
    pub text: Text,
    pub model: Model,
    pub lora: Lora,
    pub train: Train,
    pub distill: Distill,
    pub sample: Sample,
    pub eval: Eval,
    pub attention: AttentionConfig,
}

/// Which of a run's weights are evaluated, sampled and exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Weights {
    Ema,
    Raw,
}

/// The type of the model's activations. Weights and their updates are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    /// bf16 on a device with tensor cores, and f32 on any other.
    Mixed,
    F32,
    /// As `Mixed`, with the blocks' products in FP8 on a device that has it.
    Fp8,
}

/// How the blocks' matrices are held when they do not train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Frozen {
    /// In the activations' type.
    Auto,
    F32,
    Bf16,
    Fp8,
}

/// A further set of clips.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MoreData {
    pub path: PathBuf,
    pub repeats: Option<usize>,
}

/// With prompts, a run learns the velocity of its dense base, on videos that the base generates.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Distill {
    pub prompts: Vec<String>,
    /// The fewest videos; each prompt has as many as that takes.
    pub videos: usize,
}

impl Distill {
    pub fn is_on(&self) -> bool {
        !self.prompts.is_empty()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Data {
    pub path: Option<PathBuf>,
    pub repeats: usize,
    pub more: Vec<MoreData>,
    pub trigger: Option<String>,
    pub videos: Option<PathBuf>,
    pub cache: PathBuf,
    pub size: Size,
    pub crop_from: Option<Size>,
    pub fps: u32,
    pub aspects: Vec<Aspect>,
    pub lengths: Vec<usize>,
    pub stills: bool,
    pub windows: usize,
    pub encoding: Option<String>,
    pub held_out: f32,
    pub hold_out_from: usize,
    pub max_bad: f32,
    pub timeout: u32,
    pub prompts: Vec<String>,
    pub columns: Columns,
    pub subset: Subset,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Codec {
    /// A pretrained autoencoder, and the digest that tells it from any other.
    pub model: Option<PathBuf>,
    pub id: Option<String>,
    pub factor: usize,
    pub channels: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Text {
    pub model: Option<PathBuf>,
    pub id: Option<String>,
    pub tokens: usize,
    pub dim: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    pub preset: Preset,
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub ffn_dim: usize,
    pub local_init: bool,
    pub base: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Train {
    pub steps: u64,
    pub batch: usize,
    pub accumulate: usize,
    pub optimizer: OptimizerKind,
    pub learning_rate: f32,
    pub warmup_steps: u64,
    pub decay_steps: u64,
    pub decay: Decay,
    pub ema: f32,
    pub weight_decay: f32,
    pub clip_norm: f32,
    pub caption_dropout: f32,
    pub shift: f32,
    pub keep_blocks: Option<usize>,
    pub stream_blocks: Option<usize>,
    pub offload_blocks: Option<usize>,
    pub memory_gib: Option<f64>,
    pub save_every: u64,
    pub keep_checkpoints: usize,
    pub keep_best: bool,
    pub eval_every: u64,
    pub eval_samples: usize,
}

impl Train {
    pub fn clips_a_step(&self) -> usize {
        self.batch * self.accumulate
    }
}

/// What updates the blocks' matrices. All other parameters have AdamW.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OptimizerKind {
    AdamW,
    Muon,
}

/// The curve along which the learning rate falls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Decay {
    Linear,
    Cosine,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Eval {
    pub samples: usize,
    pub features: PathBuf,
}

impl Config {
    /// Records that a new run trains an `M`.
    pub fn for_model<M: BlockModel>(mut self) -> Self {
        if M::NAME != Dit::NAME {
            self.architecture.get_or_insert_with(|| M::NAME.to_owned());
        }
        self
    }

    pub fn check_architecture<M: BlockModel>(&self) -> Result<(), Error> {
        let name = self.architecture.as_deref().unwrap_or(Dit::NAME);
        if name != M::NAME {
            return Err(Error::Config(format!(
                "the run's architecture is {name:?}, and this program has {:?}; use the program that trains that model",
                M::NAME
            )));
        }
        Ok(())
    }

    /// Whether activations are bf16 where there are tensor cores.
    pub fn is_mixed(&self) -> bool {
        let mixed = self.precision.map(|it| it != Precision::F32);
        mixed.unwrap_or(self.attention.tensor_cores)
    }

    /// The type of the model's activations on `device`.
    pub fn dtype(&self, device: &Device) -> DType {
        match self.is_mixed() {
            true => dsv_attention::kernel_path(device).dtype(),
            false => DType::F32,
        }
    }

    /// How frozen matrices are held beside activations of `dtype`. Any other model keeps f32.
    pub fn storage(&self, dtype: DType) -> Storage {
        match self.frozen {
            _ if self.architecture.is_some() => Storage::F32,
            Frozen::Auto if dtype == DType::BF16 => Storage::Bf16,
            Frozen::Auto | Frozen::F32 => Storage::F32,
            Frozen::Bf16 => Storage::Bf16,
            Frozen::Fp8 => Storage::Fp8,
        }
    }

    /// Whether the run needs its base's weights for as long as it lasts.
    pub fn keeps_base(&self) -> bool {
        self.lora.is_on() || self.distill.is_on()
    }

    /// The attention of a new run.
    pub fn new_attention(&self, device: &Device) -> Result<SparseAttention, Error> {
        let Model {
            layers,
            heads,
            head_dim,
            ..
        } = self.model;
        Ok(self
            .attention
            .init(layers, heads, head_dim, self.seed, device)?)
    }

    /// The model as the planner sees it.
    pub fn planned_model(&self) -> dsv_planner::Model {
        let own = &self.model;
        let mut model = dsv_planner::Model::new(own.layers, own.heads, own.head_dim, own.ffn_dim);
        model.text_tokens = self.text.tokens;
        model
    }

    pub fn dit(&self) -> DitConfig {
        let Model {
            preset,
            layers,
            heads,
            head_dim,
            ffn_dim,
            local_init,
            ..
        } = self.model;
        let mut dit = DitConfig::new(preset, self.codec.channels, self.text.dim);
        (dit.layers, dit.heads, dit.head_dim, dit.ffn_dim) = (layers, heads, head_dim, ffn_dim);
        dit.local_init = local_init;
        dit.fp8 = self.precision == Some(Precision::Fp8);
        dit
    }

    /// Brings clips to the sizes that are cached.
    pub fn decoder(&self) -> Result<Decoder, Error> {
        self.decoder_for(self.data.crop_from.unwrap_or(self.data.size))
    }

    /// Knows the sizes that the model sees.
    pub fn buckets(&self) -> Result<Decoder, Error> {
        self.decoder_for(self.data.size)
    }

    fn decoder_for(&self, size: Size) -> Result<Decoder, Error> {
        let data = &self.data;
        Ok(Decoder::new(Format::new(size, data.fps)?)
            .with_timeout(Duration::from_secs(data.timeout.into()))
            .with_rules(self.rules()?)
            .with_stills(data.stills)
            .with_lengths(&data.lengths)?
            .with_windows(data.windows)?
            .with_aspects(&data.aspects, self.codec.factor * PATCH)?)
    }

    /// How its clips are listed and decoded.
    pub fn rules(&self) -> Result<Rules, Error> {
        let rules = if self.version > 1 {
            Rules::default()
        } else {
            Rules::version_1()
        };
        let encoding = self.data.encoding.as_deref();
        Ok(encoding.map_or(Ok(rules), |label| rules.with_encoding(label))?)
    }

    /// A model's name that is no folder or file here is a hub id, and stays as it is.
    pub fn with_absolute_models(mut self) -> Self {
        let names = [
            &mut self.model.base,
            &mut self.codec.model,
            &mut self.text.model,
            &mut self.lora.from,
        ];
        for name in names.into_iter().flatten().filter(|name| name.exists()) {
            *name = std::path::absolute(&*name).unwrap_or_else(|_| name.clone());
        }
        self
    }

    /// The text of `run.toml`. Paths become absolute, so that the run works from any folder.
    pub fn to_toml(&self) -> Result<String, Error> {
        let mut stored = self.clone().with_absolute_models();
        let Data {
            path,
            videos,
            cache,
            more,
            ..
        } = &mut stored.data;
        let more = more.iter_mut().map(|set| &mut set.path);
        for path in path.iter_mut().chain(videos).chain([cache]).chain(more) {
            *path = std::path::absolute(&*path).map_err(Error::io(path))?;
        }
        toml::to_string(&stored)
            .map_err(|error| Error::Config(format!("the settings cannot be saved: {error}")))
    }
}
