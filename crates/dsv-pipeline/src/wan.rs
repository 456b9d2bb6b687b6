//! Wan's transformer, here or on the hub: in diffusers' folders, in its original one, or as one file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::{Device, TensorData};
use dsv_attention::{AttentionConfig, Mode};
use dsv_data::Size;
use dsv_dit::{Dit, DitConfig, PATCH, Preset};
use dsv_encoders::{Autoencoder, TextModel};
use dsv_weights::{Hub, Place, Weights};
use serde_json::{Value, json};

use crate::original::diffusers_name;
use crate::{Encoders, Error, Pipeline, Storage, WeightSharding};

const CLASS: &str = "WanTransformer3DModel";
const ORIGINAL_CLASS: &str = "WanModel";
/// Every released model has heads of this size, which the weights' shapes do not tell.
const HEAD_DIM: usize = 128;
/// The latent channels of Wan 2.2's own autoencoder.
const WAN_2_2_CHANNELS: usize = 48;
const WAY_OUT: &str = "only Wan 2.1's text-to-video model is supported, as in \
                       Wan-AI/Wan2.1-T2V-1.3B-Diffusers or Wan-AI/Wan2.1-T2V-14B-Diffusers";
const CONFIG: &str = "config.json";
const INDEX: &str = "model_index.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";
/// The tokens of a prompt that Wan reads.
const TEXT_TOKENS: usize = 512;

/// Each size under its name in diffusers.
fn sizes(dit: &mut DitConfig) -> [(&'static str, &mut usize); 6] {
    [
        ("num_layers", &mut dit.layers),
        ("num_attention_heads", &mut dit.heads),
        ("attention_head_dim", &mut dit.head_dim),
        ("ffn_dim", &mut dit.ffn_dim),
        ("in_channels", &mut dit.channels),
        ("text_dim", &mut dit.text_dim),
    ]
}

/// The options that have one value in the model here. They are diffusers' defaults too.
fn fixed_options() -> [(&'static str, Value); 7] {
    [
        ("patch_size", json!([1, PATCH, PATCH])),
        ("freq_dim", json!(256)),
        ("cross_attn_norm", json!(true)),
        ("qk_norm", json!("rms_norm_across_heads")),
        ("eps", json!(1e-6)),
        ("image_dim", Value::Null),
        ("added_kv_proj_dim", Value::Null),
    ]
}

/// The options of UniPC's config that have one value here. They are Wan's.
fn fixed_scheduler_options() -> [(&'static str, Value); 13] {
    [
        ("num_train_timesteps", json!(1000)),
        ("solver_type", json!("bh2")),
        ("predict_x0", json!(true)),
        ("use_flow_sigmas", json!(true)),
        ("lower_order_final", json!(true)),
        ("final_sigmas_type", json!("zero")),
        ("disable_corrector", json!([])),
        ("thresholding", json!(false)),
        ("use_dynamic_shifting", json!(false)),
        ("use_karras_sigmas", json!(false)),
        ("use_exponential_sigmas", json!(false)),
        ("use_beta_sigmas", json!(false)),
        ("shift_terminal", Value::Null),
    ]
}

/// Says which of the `options` has another value in `config`, if any has.
fn difference<'a>(
    config: &Value,
    mut options: impl Iterator<Item = (&'a str, Value)>,
) -> Option<String> {
    options.find_map(|(key, needed)| {
        let found = config.get(key).filter(|&found| *found != needed)?;
        Some(format!("{key} is {found}, not {needed}"))
    })
}

/// Wan 2.1's text-to-video model. Files are fetched as they are needed.
pub struct Wan {
    name: PathBuf,
    /// The folder that `name` names, and the transformer's own.
    root: Place,
    place: Place,
    /// The file in that folder, if `name` names one.
    file: Option<String>,
}

impl Wan {
    /// The frame rate of Wan's videos, which none of its files states.
    pub const FPS: u32 = 16;

    /// Finds a file of the transformer, or a folder or a hub id that holds it or a whole pipeline.
    pub fn open(name: &Path, hub: &Hub) -> Result<Self, Error> {
        let (root, file) = match Place::of_file(name, hub)? {
            Some((folder, file)) => (folder, Some(file)),
            None => (Place::open_with(name, hub)?, None),
        };
        let place = match file {
            Some(_) => root.clone(),
            None => root.component("transformer").map_err(|error| {
                match root.find(&["high_noise_model/config.json"]) {
                    Ok(Some(_)) => Error::unsupported(name, format!("it is Wan 2.2; {WAY_OUT}")),
                    _ => error.into(),
                }
            })?,
        };
        Ok(Self {
            name: name.to_owned(),
            root,
            place,
            file,
        })
    }

    /// The `config.json` of a transformer of these sizes.
    pub fn describe(mut dit: DitConfig) -> Value {
        let others = [
            ("_class_name", json!(CLASS)),
            ("out_channels", json!(dit.channels)),
        ];
        let sizes = sizes(&mut dit).map(|(name, size)| (name, json!(size)));
        sizes
            .into_iter()
            .chain(fixed_options())
            .chain(others)
            .collect()
    }

    /// The transformer's own folder. A single file has none, since its neighbours may be anything.
    pub fn folder(&self) -> Option<&Place> {
        self.file.is_none().then_some(&self.place)
    }

    fn refuse(&self, problem: impl std::fmt::Display) -> Error {
        Error::unsupported(&self.name, format!("{problem}; {WAY_OUT}"))
    }

    /// The transformer's sizes. Any other model is refused.
    pub fn config(&self) -> Result<DitConfig, Error> {
        if self.file.is_some() {
            return self.config_from_shapes();
        }
        let config: Value = self.place.json(CONFIG)?;
        if config["_class_name"] == ORIGINAL_CLASS {
            let text_to_video = [("model_type", json!("t2v"))];
            return match difference(&config, text_to_video.into_iter()) {
                Some(problem) => Err(self.refuse(format!("its {problem}"))),
                None => self.config_from_shapes(),
            };
        }
        if config["_class_name"] != CLASS {
            let class = config["_class_name"]
                .as_str()
                .or(config["model_type"].as_str());
            let class = class.unwrap_or("of no stated class");
            return Err(self.refuse(format!("it is {class}, and the model must be a {CLASS}")));
        }
        let outputs = config.get("out_channels").filter(|value| !value.is_null());
        let outputs = outputs.map(|_| ("out_channels", config["in_channels"].clone()));
        if let Some(problem) = difference(&config, fixed_options().into_iter().chain(outputs)) {
            return Err(self.refuse(format!("its {problem}")));
        }
        let mut dit = DitConfig::new(Preset::Wan1_3B, 0, 0);
        for (name, size) in sizes(&mut dit) {
            let missing = || self.refuse(format!("its {CONFIG} has no whole number for {name}"));
            *size = config[name].as_u64().ok_or_else(missing)? as usize;
        }
        Ok(dit)
    }

    /// The original config lacks the text's width, and a single file has no config at all.
    fn config_from_shapes(&self) -> Result<DitConfig, Error> {
        let weights = self.files().map_err(|error| match error {
            dsv_weights::Error::Missing(problem) => self.refuse(problem),
            other => other.into(),
        })?;
        let sides = |name: &str| match weights.shape(name) {
            Ok(&[outputs, inputs, ..]) => Ok([outputs, inputs]),
            _ => Err(self.refuse(format!("it is no Wan transformer, as it lacks {name}"))),
        };
        let [width, channels] = sides("patch_embedding.weight")?;
        let for_images = weights.names().any(|name| name.contains("img"));
        if for_images || sides("proj_out.weight")?[0] != channels * PATCH * PATCH {
            return Err(self.refuse("it takes an image or a video as input"));
        } else if channels == WAN_2_2_CHANNELS {
            return Err(self.refuse("it is Wan 2.2"));
        }
        let text_dim = sides("condition_embedder.text_embedder.linear_1.weight")?[1];
        let mut dit = DitConfig::new(Preset::Wan1_3B, channels, text_dim);
        dit.ffn_dim = sides("blocks.0.ffn.net.0.proj.weight")?[0];
        dit.layers = weights
            .names()
            .filter(|name| name.ends_with(".ffn.net.2.weight"))
            .count();
        let beside = self
            .place
            .present(CONFIG)
            .and_then(|_| self.place.json::<Value>(CONFIG).ok());
        let stated = beside
            .filter(|it| it["dim"] == width)
            .and_then(|it| it["num_heads"].as_u64());
        dit.heads = stated.map_or(width / HEAD_DIM, |heads| heads as usize);
        dit.head_dim = width.checked_div(dit.heads).unwrap_or(0);
        if dit.width() != width || (stated.is_none() && dit.head_dim != HEAD_DIM) {
            let problem = format!(
                "its width of {width} does not tell its heads; put a {CONFIG} with dim and num_heads beside it"
            );
            return Err(Error::unsupported(&self.name, problem));
        }
        Ok(dit)
    }

    fn files(&self) -> Result<Weights, dsv_weights::Error> {
        let weights = match &self.file {
            Some(file) => Weights::open(&self.place.file(file)?),
            None => self.place.weights(),
        };
        weights?.renamed(diffusers_name)
    }

    /// Whether the encoders lie beside the transformer.
    pub fn is_pipeline(&self) -> Result<bool, Error> {
        if self.file.is_some()
            || self.root.present(CONFIG).is_some()
            || self.root.find(&[INDEX])?.is_none()
        {
            return Ok(false);
        }
        let index: Value = self.root.json(INDEX)?;
        if index["transformer_2"][1].is_string() || index["expand_timesteps"] == true {
            return Err(self.refuse("it is a Wan 2.2 pipeline"));
        }
        Ok(true)
    }

    fn scheduler(&self) -> Result<Value, Error> {
        if !self.is_pipeline()? || self.root.find(&[SCHEDULER])?.is_none() {
            return Ok(Value::Null);
        }
        Ok(self.root.json(SCHEDULER)?)
    }

    /// The shift of a pipeline's scheduler, if it states one.
    pub fn shift(&self) -> Result<Option<f64>, Error> {
        let scheduler = self.scheduler()?;
        Ok(scheduler["flow_shift"]
            .as_f64()
            .or(scheduler["shift"].as_f64()))
    }

    /// The order of UniPC, which is 2 unless the scheduler says otherwise. Any other scheduler is refused.
    pub fn unipc_order(&self) -> Result<u64, Error> {
        let scheduler = self.scheduler()?;
        let class = ("_class_name", json!("UniPCMultistepScheduler"));
        match difference(
            &scheduler,
            [class].into_iter().chain(fixed_scheduler_options()),
        ) {
            None => Ok(scheduler["solver_order"].as_u64().unwrap_or(2)),
            Some(problem) => Err(Error::unsupported(
                &self.name,
                format!(
                    "its scheduler's {problem}; choose a sampler with --set sample.solver=unipc or euler"
                ),
            )),
        }
    }

    /// The weights, which hold each parameter of `dit` and nothing else.
    pub fn weights(&self, dit: &DitConfig) -> Result<Weights, Error> {
        let weights = self.files()?;
        let shapes = Dit::weight_shapes(dit)?;
        for (name, shape) in &shapes {
            weights.require(name, shape)?;
        }
        // Early conversions of Wan hold a norm that diffusers does not use either.
        let known = |name: &str| shapes.contains_key(name) || name.contains("norm_added_q");
        weights
            .refuse_extra(known)
            .map_err(|error| self.refuse(error))?;
        Ok(weights)
    }
}

/// One of the `weights`, as a model's loader takes it: in bf16 if it is stored so, or else in f32.
pub fn read_parameter(weights: &Weights, name: &str) -> Result<TensorData, String> {
    let read = || {
        let shape = weights.shape(name)?.to_vec();
        Ok(match weights.read_bf16(name)? {
            Some(values) => TensorData::new(values, shape),
            None => TensorData::new(weights.read(name)?.values, shape),
        })
    };
    read().map_err(|error: dsv_weights::Error| error.to_string())
}

impl Pipeline {
    /// Loads a whole Wan pipeline with dense attention, for videos of `size`.
    pub fn open(name: &Path, size: Size, hub: &Hub, device: &Device) -> Result<Self, Error> {
        let wan = Wan::open(name, hub)?;
        let dit = wan.config()?;
        if !wan.is_pipeline()? {
            return Err(wan.refuse("it is a transformer alone, with no encoders"));
        }
        let mut config = AttentionConfig::default();
        config.mode = Mode::Dense;
        let attention = config.init(dit.layers, dit.heads, dit.head_dim, 0, device)?;
        let video = Autoencoder::open(&wan.root, device)?;
        let text = TextModel::open(&wan.root, TEXT_TOKENS, device)?;
        let encoders = Encoders::new(Box::new(video), Box::new(text), config.group);
        let weights = wan.weights(&dit)?;
        let rounds = dsv_attention::kernel_path(device).dtype() == Storage::Bf16.dtype();
        let storage = if rounds { Storage::Bf16 } else { Storage::F32 };
        let read = |name: &str| read_parameter(&weights, name);
        let model = WeightSharding::new(dit, device, None)?.load_frozen(read, storage, 0)?;
        Self::new(model, attention, Arc::new(encoders), size)
    }
}
