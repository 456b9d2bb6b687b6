//! Writes a run's weights in the forms that diffusers loads.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use dsv_pipeline::Wan;
use dsv_weights::{Array, FolderWriter, Precision};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::base::{diffusers, predictors};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::run::Run;
use crate::{Error, Report, Settings};

/// Where diffusers' `load_lora_weights` looks in a folder.
const LORA_FILE: &str = "pytorch_lora_weights.safetensors";

/// Writes a run's newest model, or with LoRA its adapters, and any predictors into `out`, a new or
/// empty folder. Returns what diffusers loads: the folder, or the adapters' file.
pub fn export(
    run: &Path,
    out: &Path,
    settings: &Settings,
    report: &mut Report,
) -> Result<PathBuf, Error> {
    let run = Run::open(run)?;
    let saved = run.settings()?;
    let config = settings.resolve_over(&saved)?;
    config.check_architecture::<dsv_dit::Dit>()?;
    if out.is_file() {
        return Err(Error::file(
            out,
            "a file, not a folder; choose another --out",
        ));
    }
    let folder = FolderWriter::create(out)?;
    let checkpoint = run.trained_checkpoint(report)?;
    let learned = checkpoint.attention()?.tensors;
    if !learned.is_empty() {
        predictors::write(&folder.path(predictors::FILE)?, learned)?;
    }
    if config.lora.is_on() {
        write_adapters(&checkpoint, &config, &folder.path(LORA_FILE)?)?;
        folder.finish()?;
        return Ok(out.join(LORA_FILE));
    }
    folder.json("config.json", &Wan::describe(config.dit()))?;
    let path = folder.path(diffusers::SETTINGS)?;
    fs::write(&path, saved.heritage()?.to_toml()).map_err(Error::io(out))?;
    let mut failure = Ok(());
    let arrays = checkpoint.weight_names().into_iter().map_while(|name| {
        let data = checkpoint.weight(&name, config.weights);
        let data = data.map_err(|error| failure = Err(error)).ok()?;
        let shape = data.shape().to_vec();
        let values = data.iter().collect();
        Some((name, Array { shape, values }))
    });
    folder.weights("", arrays, Precision::F32)?;
    failure.map_err(|error| Error::file(run.path(), error))?;
    folder.finish()?;
    Ok(out.to_owned())
}

fn write_adapters(checkpoint: &Checkpoint, config: &Config, path: &Path) -> Result<(), Error> {
    let write = |partial: &Path| {
        let mut tensors = Vec::new();
        let names = checkpoint.weight_names();
        for name in names.iter().filter(|name| name.contains(".lora_")) {
            let data = checkpoint.weight(name, config.weights);
            let data = data.map_err(io::Error::other)?;
            // A loader that is given no alpha uses a scale of 1, so the scale is multiplied into B.
            let scale = if name.contains(".lora_B.") {
                config.lora.scale() as f32
            } else {
                1.0
            };
            let bytes = data.iter::<f32>().flat_map(|x| (x * scale).to_le_bytes());
            let bytes: Vec<u8> = bytes.collect();
            tensors.push((format!("transformer.{name}"), data.shape().to_vec(), bytes));
        }
        let mut views = Vec::new();
        for (name, shape, bytes) in &tensors {
            let view = TensorView::new(Dtype::F32, shape.clone(), bytes);
            views.push((name, view.map_err(io::Error::other)?));
        }
        let fields = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let bytes = safetensors::serialize(views, Some(fields));
        fs::write(partial, bytes.map_err(io::Error::other)?)
    };
    dsv_common::write_atomically(path, write).map_err(Error::io(path))
}
