//! A folder of diffusers' `WanTransformer3DModel`, alone or in a pipeline, here or on the hub.

use std::path::{Path, PathBuf};

use burn::tensor::{Device, TensorData};
use dsv_attention::{AttentionConfig, Mode};
use dsv_data::Size;
use dsv_dit::{BlockModel, Dit, DitConfig, PATCH, Preset};
use dsv_encoders::{Autoencoder, TextModel};
use dsv_weights::{Hub, Place, Weights};
use serde_json::{Value, json};

use crate::{Encoders, Error, Pipeline, WeightSharding};

const CLASS: &str = "WanTransformer3DModel";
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

/// Wan 2.1's text-to-video model in diffusers' layout. Files are fetched as they are needed.
pub struct Wan {
    name: PathBuf,
    /// The folder that `name` names, and the transformer's own.
    root: Place,
    place: Place,
}

impl Wan {
    /// The frame rate of Wan's videos, which none of its files states.
    pub const FPS: u32 = 16;

    /// Finds a folder or a hub id, which holds a transformer or a whole pipeline.
    pub fn open(name: &Path, hub: &Hub) -> Result<Self, Error> {
        let root = Place::open_with(name, hub)?;
        Ok(Self {
            name: name.to_owned(),
            place: root.component("transformer")?,
            root,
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

    /// A file beside the transformer's weights, if it has one of this `name`.
    pub fn extra_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        Ok(self.place.optional(name)?)
    }

    fn refuse(&self, problem: String) -> Error {
        let path = self.name.clone();
        Error::Unsupported { path, problem }
    }

    /// The transformer's sizes. Any other model is refused.
    pub fn config(&self) -> Result<DitConfig, Error> {
        let config: Value = self.place.json(CONFIG)?;
        if config["_class_name"] != CLASS {
            let class = config["_class_name"]
                .as_str()
                .or(config["model_type"].as_str());
            let class = class.unwrap_or("of no stated class");
            return Err(self.refuse(format!("it is {class}, and the model must be a {CLASS}")));
        }
        let outputs = config.get("out_channels").filter(|value| !value.is_null());
        let outputs = outputs.map(|_| ("out_channels", config["in_channels"].clone()));
        for (key, needed) in fixed_options().into_iter().chain(outputs) {
            if let Some(found) = config.get(key).filter(|&found| *found != needed) {
                return Err(self.refuse(format!(
                    "its {key} is {found}, not {needed}; only Wan 2.1's text-to-video model is supported"
                )));
            }
        }
        let mut dit = DitConfig::new(Preset::Wan1_3B, 0, 0);
        for (name, size) in sizes(&mut dit) {
            let missing = || self.refuse(format!("its {CONFIG} has no whole number for {name}"));
            *size = config[name].as_u64().ok_or_else(missing)? as usize;
        }
        Ok(dit)
    }

    /// Whether the encoders lie beside the transformer.
    pub fn is_pipeline(&self) -> Result<bool, Error> {
        if self.root.present(CONFIG).is_some() || self.root.find(&[INDEX])?.is_none() {
            return Ok(false);
        }
        let index: Value = self.root.json(INDEX)?;
        if index["transformer_2"][1].is_string() || index["expand_timesteps"] == true {
            return Err(
                self.refuse("it is a Wan 2.2 pipeline, and only Wan 2.1's is supported".into())
            );
        }
        Ok(true)
    }

    /// The shift of a pipeline's scheduler, if it states one.
    pub fn shift(&self) -> Result<Option<f64>, Error> {
        if self.root.find(&[SCHEDULER])?.is_none() {
            return Ok(None);
        }
        let scheduler: Value = self.root.json(SCHEDULER)?;
        Ok(scheduler["flow_shift"]
            .as_f64()
            .or(scheduler["shift"].as_f64()))
    }

    /// The weights, which hold each parameter of `dit` and nothing else.
    pub fn weights(&self, dit: &DitConfig) -> Result<Weights, Error> {
        let weights = self.place.weights()?;
        let shapes = Dit::weight_shapes(dit)?;
        for (name, shape) in &shapes {
            weights.require(name, shape)?;
        }
        // Early conversions of Wan hold a norm that diffusers does not use either.
        weights.refuse_extra(|name| shapes.contains_key(name) || name.contains("norm_added_q"))?;
        Ok(weights)
    }

    /// Reads the weights, one tensor at a time.
    pub fn load<M: BlockModel>(&self, sharding: &WeightSharding<M>) -> Result<M, Error> {
        let weights = self.weights(&sharding.dit)?;
        let read = |name: &str| {
            let array = weights.read(name).map_err(|error| error.to_string())?;
            Ok(TensorData::new(array.values, array.shape))
        };
        Ok(sharding.load(read)?)
    }
}

impl Pipeline {
    /// Loads a whole Wan pipeline with dense attention, for videos of `size`.
    pub fn open(name: &Path, size: Size, hub: &Hub, device: &Device) -> Result<Self, Error> {
        let wan = Wan::open(name, hub)?;
        let dit = wan.config()?;
        if !wan.is_pipeline()? {
            return Err(wan.refuse("it is a transformer alone, with no encoders".into()));
        }
        let mut config = AttentionConfig::default();
        config.mode = Mode::Dense;
        let attention = config.init(dit.layers, dit.heads, dit.head_dim, 0, device)?;
        let video = Autoencoder::open(&wan.root, device)?;
        let text = TextModel::open(&wan.root, TEXT_TOKENS, device)?;
        let encoders = Encoders::new(Box::new(video), Box::new(text), config.group);
        let sharding = WeightSharding::new(dit, device, None)?;
        Self::new(
            sharding.hold(wan.load(&sharding)?),
            attention,
            encoders,
            size,
        )
    }
}
