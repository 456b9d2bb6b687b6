//! Writes a run's weights in the forms that diffusers loads.

mod adapters;

use std::fs;
use std::path::{Path, PathBuf};

use dsv_pipeline::Wan;
use dsv_weights::{FolderWriter, Precision};

use self::adapters::{Stack, frozen_names, read};
use crate::base::{diffusers, predictors};
use crate::checkpoint::Checkpoint;
use crate::config::Weights;
use crate::run::Run;
use crate::{Error, Event, Report, Settings};

/// Where diffusers' `load_lora_weights` looks in a folder.
const LORA_FILE: &str = "pytorch_lora_weights.safetensors";
/// The subfolder for the frozen weights of a LoRA run whose base is no longer what it was.
const BASE: &str = "base";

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
    if !config.lora.is_on() {
        write_model(&folder, "", &checkpoint, &saved, config.weights)?;
        folder.finish()?;
        return Ok(out.to_owned());
    }
    let mut stack =
        Stack::of(&checkpoint, &config).map_err(|error| Error::file(run.path(), error))?;
    let (base, reason) = match stack.add_earlier(&checkpoint, &saved.resolve()?) {
        Ok(base) => (base, String::new()),
        Err(lost) => {
            write_model(&folder, BASE, &checkpoint, &saved, config.weights)?;
            let reason = format!(
                ", a copy of the frozen weights, as {} is gone or has changed",
                lost.display()
            );
            (out.join(BASE), reason)
        }
    };
    stack.write(&folder.path(LORA_FILE)?, &base)?;
    folder.finish()?;
    report(Event::Note(format!(
        "the adapters go on {}{reason}",
        base.display()
    )));
    Ok(out.join(LORA_FILE))
}

/// Writes a transformer, without any adapters, and the settings that go with it.
fn write_model(
    folder: &FolderWriter,
    subfolder: &str,
    checkpoint: &Checkpoint,
    saved: &Settings,
    weights: Weights,
) -> Result<(), Error> {
    let inside = |name| Path::new(subfolder).join(name).display().to_string();
    folder.json(
        &inside("config.json"),
        &Wan::describe(saved.resolve()?.dit()),
    )?;
    let path = folder.path(&inside(diffusers::SETTINGS))?;
    fs::write(&path, saved.heritage()?.to_toml()).map_err(Error::io(&path))?;
    let mut failure = Ok(());
    let arrays = frozen_names(checkpoint).map_while(|name| {
        let array = read(checkpoint, &name, weights);
        Some((name, array.map_err(|error| failure = Err(error)).ok()?))
    });
    folder.weights(subfolder, arrays, Precision::F32)?;
    failure.map_err(|error| Error::file(checkpoint.path(), error))
}
