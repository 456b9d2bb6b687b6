//! A folder of diffusers' `WanTransformer3DModel`, alone or in a pipeline, here or on the hub.

use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use dsv_dit::{BlockModel, Dit, DitConfig, PATCH, Preset};
use dsv_weights::{Hub, Place, Weights};
use serde_json::{Value, json};

use crate::ranks::WeightSharding;
use crate::{Error, Settings};

const CLASS: &str = "WanTransformer3DModel";
pub(crate) const CONFIG: &str = "config.json";
/// The settings that `dsv export` leaves beside a model.
pub(crate) const SETTINGS: &str = "dsv.toml";
/// The frame rate of Wan's videos, which none of its files states.
const WAN_FPS: u32 = 16;

/// Each size's name in diffusers and here.
const SIZES: [(&str, &str); 6] = [
    ("num_layers", "model.layers"),
    ("num_attention_heads", "model.heads"),
    ("attention_head_dim", "model.head_dim"),
    ("ffn_dim", "model.ffn_dim"),
    ("in_channels", "codec.channels"),
    ("text_dim", "text.dim"),
];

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

/// The `config.json` of a model of these sizes.
pub(crate) fn describe(dit: &DitConfig) -> Value {
    let sizes = [
        dit.layers,
        dit.heads,
        dit.head_dim,
        dit.ffn_dim,
        dit.channels,
        dit.text_dim,
    ];
    let sizes = SIZES
        .iter()
        .zip(sizes)
        .map(|((name, _), size)| (*name, json!(size)));
    let others = [
        ("_class_name", json!(CLASS)),
        ("out_channels", json!(dit.channels)),
    ];
    sizes.chain(fixed_options()).chain(others).collect()
}

/// A file that a model may lack. One that the cache lacks while the hub is away counts as absent.
pub(super) fn optional(place: &Place, name: &str) -> Result<Option<PathBuf>, Error> {
    match place.find(&[name]) {
        Err(dsv_weights::Error::Unreachable(_)) => Ok(None),
        found => Ok(found?.map(|(_, path)| path)),
    }
}

pub(crate) struct Transformer {
    name: PathBuf,
    /// The folder that `name` names, and the transformer's own.
    root: Place,
    pub(super) place: Place,
}

impl Transformer {
    pub fn open(name: &Path, hub: &Hub) -> Result<Self, Error> {
        let root = Place::open_with(name, hub)?;
        Ok(Self {
            name: name.to_owned(),
            place: root.component("transformer")?,
            root,
        })
    }

    /// Whether `dsv export` wrote it. Call [`settings`](Self::settings) first, which fetches the file.
    pub fn is_exported(&self) -> bool {
        self.place.present(SETTINGS).is_some()
    }

    fn refuse(&self, problem: String) -> Error {
        Error::file(&self.name, problem)
    }

    pub fn settings(&self) -> Result<Settings, Error> {
        let config = self.checked_config()?;
        let mut settings = Settings::default();
        match optional(&self.place, SETTINGS)? {
            Some(path) => settings = Settings::from_file(&path)?.heritage()?,
            None => settings.set("model.preset", Preset::Wan1_3B)?,
        }
        for (theirs, ours) in SIZES {
            let size = config[theirs].as_u64();
            let missing = || self.refuse(format!("its {CONFIG} has no whole number for {theirs}"));
            settings.set(ours, size.ok_or_else(missing)?)?;
        }
        if self.root.present(CONFIG).is_none() {
            self.add_pipeline(&mut settings)?;
        }
        Ok(settings)
    }

    fn checked_config(&self) -> Result<Value, Error> {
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
        Ok(config)
    }

    /// A pipeline brings its encoders and its scheduler's shift.
    fn add_pipeline(&self, settings: &mut Settings) -> Result<(), Error> {
        const INDEX: &str = "model_index.json";
        const SCHEDULER: &str = "scheduler/scheduler_config.json";
        if optional(&self.root, INDEX)?.is_none() {
            return Ok(());
        }
        let index: Value = self.root.json(INDEX)?;
        if index["transformer_2"][1].is_string() || index["expand_timesteps"] == true {
            return Err(
                self.refuse("it is a Wan 2.2 pipeline, and only Wan 2.1's is supported".into())
            );
        }
        settings.set("codec.model", &self.name)?;
        settings.set("text.model", &self.name)?;
        settings.set("data.fps", WAN_FPS)?;
        if optional(&self.root, SCHEDULER)?.is_some() {
            let scheduler: Value = self.root.json(SCHEDULER)?;
            if let Some(shift) = scheduler["flow_shift"]
                .as_f64()
                .or(scheduler["shift"].as_f64())
            {
                settings.set("train.shift", shift)?;
            }
        }
        Ok(())
    }

    /// The weights, which hold each parameter of `dit` and nothing else.
    pub fn weights(&self, dit: &DitConfig) -> Result<Weights, Error> {
        let (weights, shapes) = (self.place.weights()?, Dit::weight_shapes(dit)?);
        for (name, shape) in &shapes {
            weights.require(name, shape)?;
        }
        // Early conversions of Wan hold a norm that diffusers does not use either.
        weights.refuse_extra(|name| shapes.contains_key(name) || name.contains("norm_added_q"))?;
        Ok(weights)
    }

    pub fn load<M: BlockModel>(
        &self,
        dit: &DitConfig,
        sharding: &WeightSharding<M>,
    ) -> Result<M, Error> {
        let weights = self.weights(dit)?;
        let read = |name: &str| {
            let array = weights.read(name).map_err(|error| error.to_string())?;
            Ok(TensorData::new(array.values, array.shape))
        };
        Ok(sharding.load(read)?)
    }
}
