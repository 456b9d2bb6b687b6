//! The weights that a new run starts from.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use dsv_dit::Dit;

use crate::config::Config;
use crate::run::Run;
use crate::{Error, Event, Report};

/// `model.base` or random weights, with new adapters if the run has LoRA.
pub(crate) fn first_model(
    config: &Config,
    device: &Device,
    report: &mut Report,
) -> Result<Dit, Error> {
    let model = match &config.model.base {
        Some(folder) => from_run(folder, config, device, report)?,
        None => Dit::random(&config.dit(), config.seed, device)?,
    };
    if config.lora.is_on() {
        return Ok(config.lora.apply(model, config.seed)?);
    }
    Ok(model)
}

/// Another run's newest weights, with its adapters merged into them.
fn from_run(
    folder: &Path,
    config: &Config,
    device: &Device,
    report: &mut Report,
) -> Result<Dit, Error> {
    let run = Run::open(folder)?;
    let theirs = run.settings()?.resolve()?;
    if let Some(change) = config.misfit(&theirs)? {
        let problem = format!("{change}; a run that starts from it needs the same");
        return Err(Error::file(folder, problem));
    }
    let checkpoint = run.trained_checkpoint(report)?;
    report(Event::Note(format!(
        "starting from step {} of {}",
        checkpoint.progress.step,
        folder.display()
    )));
    let model = checkpoint.model(&theirs, config.weights, device)?;
    Ok(model.materialize().unfreeze())
}
