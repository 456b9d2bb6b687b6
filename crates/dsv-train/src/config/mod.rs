//! A run's settings, complete and checked. `docs/config.md` says what each one means.

mod changes;
mod defaults;
mod lora;
mod mistakes;
mod parallel;
mod pretrained;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use dsv_attention::AttentionConfig;
use dsv_data::{Aspect, Columns, Decoder, Format, Size, Subset};
use dsv_dit::{DitConfig, PATCH, Preset};
use dsv_encoders::DctCodec;
use serde::{Deserialize, Serialize};

pub(crate) use lora::{Lora, Target};
use parallel::Parallel;
pub use settings::Settings;

use crate::encoders::orders;
use crate::{DeviceChoice, Error};

/// The version of the config format.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    pub version: u32,
    pub seed: u64,
    pub weights: Weights,
    /// Like the next two, this belongs to one invocation, so a run does not keep it.
    #[serde(default, skip_serializing)]
    pub device: DeviceChoice,
    #[serde(default, skip_serializing)]
    pub out: Option<PathBuf>,
    #[serde(default, skip_serializing)]
    pub parallel: Parallel,
    pub data: Data,
    pub codec: Codec,
    pub text: Text,
    pub model: Model,
    pub lora: Lora,
    pub train: Train,
    pub sample: Sample,
    pub attention: AttentionConfig,
}

/// Which of a run's weights are evaluated, sampled and exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Weights {
    Ema,
    Raw,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Data {
    pub path: Option<PathBuf>,
    pub videos: Option<PathBuf>,
    pub cache: PathBuf,
    pub size: Size,
    pub fps: u32,
    pub aspects: Vec<Aspect>,
    pub held_out: f32,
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
    pub memory_gib: Option<f64>,
    pub save_every: u64,
    pub eval_every: u64,
    pub eval_samples: usize,
}

impl Train {
    pub fn clips_a_step(&self) -> usize {
        self.batch * self.accumulate
    }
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
pub(crate) struct Sample {
    pub prompt: Option<String>,
    pub aspect: Option<Aspect>,
    pub seed: u64,
    pub steps: usize,
    pub guidance: f32,
}

impl Config {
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
        dit
    }

    pub fn decoder(&self) -> Result<Decoder, Error> {
        let data = &self.data;
        Ok(Decoder::new(Format::new(data.size, data.fps)?)
            .with_timeout(Duration::from_secs(data.timeout.into()))
            .with_aspects(&data.aspects, self.codec.factor * PATCH)?)
    }

    fn validate(&self) -> Result<(), Error> {
        let Self {
            data,
            text,
            train,
            sample,
            ..
        } = self;
        for (key, value, least, most) in [
            ("data.held_out", data.held_out, 0.0, 0.5),
            ("data.max_bad", data.max_bad, 0.0, 1.0),
            ("data.timeout", data.timeout as f32, 1.0, 86_400.0),
            ("text.tokens", text.tokens as f32, 1.0, 4096.0),
            ("train.steps", train.steps as f32, 1.0, 1e9),
            ("train.batch", train.batch as f32, 1.0, 1024.0),
            ("train.accumulate", train.accumulate as f32, 1.0, 4096.0),
            ("train.ema", train.ema, 0.0, 0.99999),
            (
                "train.memory_gib",
                train.memory_gib.unwrap_or(1.0) as f32,
                0.001,
                1e6,
            ),
            ("lora.rank", self.lora.rank as f32, 0.0, 1024.0),
            ("train.learning_rate", train.learning_rate, 0.0, 1.0),
            ("train.weight_decay", train.weight_decay, 0.0, 1.0),
            ("train.clip_norm", train.clip_norm, 0.001, f32::INFINITY),
            ("train.caption_dropout", train.caption_dropout, 0.0, 1.0),
            ("train.shift", train.shift, 0.1, 100.0),
            ("train.eval_samples", train.eval_samples as f32, 1.0, 1e5),
            ("sample.steps", sample.steps as f32, 1.0, 1000.0),
            ("sample.guidance", sample.guidance, 0.0, 100.0),
        ] {
            if !(least..=most).contains(&value) {
                return Err(Error::Config(format!(
                    "{key} is {value}; use {least} to {most}"
                )));
            }
        }
        if data.videos.is_some() && data.path.is_none() {
            return Err(Error::Config(
                "--videos (data.videos) needs a manifest; add --data".into(),
            ));
        }
        data.subset.validate()?;
        self.lora.validate(self.model.base.is_some())?;
        self.dit().validate()?;
        self.attention.validate()?;
        if self.codec.model.is_none() {
            orders(
                self,
                &DctCodec::new(self.codec.factor, self.codec.channels)?,
            )?;
        }
        Ok(())
    }

    /// Refuses a size that tokens do not tile, and offers the nearest that they do.
    pub fn check_size(&self) -> Result<(), Error> {
        let (size, unit) = (self.data.size, self.codec.factor * PATCH);
        let [frames, height, width] = size.dims();
        if height % unit == 0 && width % unit == 0 {
            return Ok(());
        }
        let [height, width] = [height, width].map(|side| ((side + unit / 2) / unit).max(1) * unit);
        Err(Error::Config(format!(
            "size {size} is impossible: height and width must be multiples of {unit}; \
             try {frames}x{height}x{width}"
        )))
    }

    /// A model's name that is no folder here is a hub id, and stays as it is.
    fn with_absolute_models(mut self) -> Self {
        let names = [
            &mut self.model.base,
            &mut self.codec.model,
            &mut self.text.model,
        ];
        for name in names.into_iter().flatten().filter(|name| name.is_dir()) {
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
            ..
        } = &mut stored.data;
        for path in path.iter_mut().chain(videos).chain([cache]) {
            *path = std::path::absolute(&*path).map_err(Error::io(path))?;
        }
        toml::to_string(&stored)
            .map_err(|error| Error::Config(format!("the settings cannot be saved: {error}")))
    }
}
