//! The settings that a model in diffusers' layout was trained with, as far as it tells.

use std::path::Path;

use dsv_dit::Preset;
use dsv_pipeline::Wan;

use crate::{Error, Settings};

/// The settings that `dsv export` leaves beside a model.
pub(crate) const SETTINGS: &str = "dsv.toml";

pub(super) fn settings(wan: &Wan, name: &Path) -> Result<Settings, Error> {
    let dit = wan.config()?;
    let mut settings = Settings::default();
    match wan.extra_file(SETTINGS)? {
        Some(path) => settings = Settings::from_file(&path)?.heritage()?,
        None => settings.set("model.preset", Preset::Wan1_3B)?,
    }
    settings.set("model.layers", dit.layers)?;
    settings.set("model.heads", dit.heads)?;
    settings.set("model.head_dim", dit.head_dim)?;
    settings.set("model.ffn_dim", dit.ffn_dim)?;
    settings.set("codec.channels", dit.channels)?;
    settings.set("text.dim", dit.text_dim)?;
    if wan.is_pipeline()? {
        settings.set("codec.model", name)?;
        settings.set("text.model", name)?;
        settings.set("data.fps", Wan::FPS)?;
        if let Some(shift) = wan.shift()? {
            settings.set("train.shift", shift)?;
        }
    }
    Ok(settings)
}
