//! The settings that follow from the pretrained models that a new run names. The run stores them,
//! so it can be opened later without those models.

use std::path::PathBuf;

use burn::tensor::Device;
use dsv_data::Size;
use dsv_encoders::{TextEncoder, VideoCodec};
use dsv_weights::Hub;
use toml::Value;

use crate::base::Base;
use crate::config::{Config, SHAPE, Settings};
use crate::encoders::{autoencoder, text_model};
use crate::hub::with_hub;
use crate::{Error, Report};

impl Settings {
    /// The config of a new run.
    pub(crate) fn resolve_new(&self, report: &mut Report) -> Result<Config, Error> {
        self.resolve_pretrained(true, report)
    }

    /// Enough of it to decode clips. The text encoder, which may be a long download, is left alone.
    pub(crate) fn resolve_for_clips(&self, report: &mut Report) -> Result<Config, Error> {
        self.resolve_pretrained(false, report)
    }

    fn resolve_pretrained(&self, with_text: bool, report: &mut Report) -> Result<Config, Error> {
        with_hub(report, |hub| {
            self.through_adapters()?
                .fitted_to_adapters(hub)?
                .inspect(hub, with_text)
        })
    }

    fn inspect(&self, hub: &Hub, with_text: bool) -> Result<Config, Error> {
        let base = self.complete()?.model.base;
        let inherited = match &base {
            Some(name) => Base::settings(name, hub)?,
            None => Self::default(),
        };
        let mut settings = self.over(&inherited);
        let device = Device::flex();
        // The user may set a size that a pretrained model decides, but only to the model's value.
        let decide = |settings: &mut Self, key: &str, value: usize, by: &PathBuf| match self
            .get::<usize>(key)?
        {
            Some(given) if given != value => Err(Error::Config(format!(
                "{key} is {given}, but {} has {value}; leave it out",
                by.display()
            ))),
            _ => settings.set(key, value),
        };

        let mut codec = None;
        if let Some(name) = settings.get::<PathBuf>("codec.model")? {
            let model = codec.insert(autoencoder(&name, hub, &device)?);
            decide(&mut settings, "codec.factor", model.factor(), &name)?;
            decide(&mut settings, "codec.channels", model.channels(), &name)?;
            settings.set("codec.id", model.id())?;
            if self.value("data.size").is_none() {
                let [frames, height, width] = settings.complete()?.data.size.dims();
                let frames = (frames - 1).next_multiple_of(model.frame_factor()) + 1;
                settings.set("data.size", Size::new(frames, height, width)?)?;
            }
        }
        if let Some(name) = settings.get::<PathBuf>("text.model")?.filter(|_| with_text) {
            let model = text_model(&name, &settings.complete()?, hub, &device)?;
            decide(&mut settings, "text.dim", model.shape()[1], &name)?;
            settings.set("text.id", model.id())?;
        }
        if let Some(base) = &base {
            for key in SHAPE {
                let pair = inherited.value(key).zip(settings.value(key));
                if let Some((theirs, ours)) = pair.filter(|(a, b): &(&Value, &Value)| a != b) {
                    let problem = format!("it has {key} = {theirs}, and this run has {ours}");
                    return Err(Error::file(base, problem + "; the two must be the same"));
                }
            }
        }
        let config = settings.resolve()?.with_absolute_models();
        codec.map(|codec| config.check_sizes(&codec)).transpose()?;
        Ok(config)
    }
}
