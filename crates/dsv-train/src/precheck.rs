//! Refuses a number of ranks before their processes are started.

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use dsv_dit::Dit;
use dsv_planner::Placement;

use crate::config::Config;
use crate::run::Run;
use crate::stored::Stored;
use crate::{Error, Settings, encoders, memory, trained};

/// Fails if `count` ranks cannot share the job: sampling or evaluating `model`, or else training.
/// Other mistakes are left for the job itself to report.
pub fn check_ranks(count: usize, model: Option<&Path>, settings: &Settings) -> Result<(), Error> {
    let is_several = (2..=dsv_planner::MAX_RANKS).contains(&count);
    let Some(Ok((config, tokens))) = is_several.then(|| sequence(model, settings)) else {
        return Ok(());
    };
    config.parallel.check(count, config.train.accumulate)?;
    let attention = config.new_attention(&Device::flex())?;
    let job = memory::job(&config, &attention, [tokens, count]);
    Placement::runs(tokens, job.grain.span(), count / config.parallel.replicas)?;
    Ok(())
}

/// The job's config, and the tokens of its videos.
fn sequence(model: Option<&Path>, given: &Settings) -> Result<(Config, usize), Error> {
    let quiet = &mut drop;
    let run = given.get::<PathBuf>("out")?.filter(|out| Run::is_at(out));
    let mut config = match (model, run) {
        (Some(model), _) if Stored::is_at(model) => {
            given.resolve_over(&Stored::settings(model)?)?
        }
        (Some(model), _) => trained::resolve::<Dit>(model, given, quiet)?.0,
        (None, Some(run)) => given
            .through_adapters()?
            .resolve_resuming(&Stored::settings(&run)?)?,
        (None, None) => given.resolve_new(quiet)?,
    };
    if model.is_some() {
        config.data.size = config.sample_size()?;
    }
    let tokens = encoders::tokens(&config, encoders::latent_frames(&config, quiet)?);
    Ok((config, tokens))
}
