//! Chooses the samples that fit in the page.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::Error;
use crate::picture::data_url;
use crate::run::{Run, Sample, Warnings};
use crate::thin::spread;

/// Steps shown for all runs. Each run's last is shown too.
const SHARED_STEPS: usize = 4;
/// For the files together. Base64 adds a third.
const BUDGET_MIB: u64 = 24;

#[derive(Serialize)]
struct Picture {
    run: usize,
    step: u64,
    prompt: String,
    url: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gallery {
    pictures: Vec<Picture>,
    /// Samples left out because their step is not shown.
    at_other_steps: usize,
    /// Samples left out for their size.
    over_budget: usize,
    budget_mib: u64,
}

impl Gallery {
    pub fn new(runs: &[Run], warnings: &mut Warnings) -> Self {
        let wanted = most_wanted_first(runs);
        let all: usize = runs.iter().map(|run| run.samples.len()).sum();
        let mut gallery = Self {
            at_other_steps: all - wanted.len(),
            budget_mib: BUDGET_MIB,
            ..Self::default()
        };
        let mut bytes_left = BUDGET_MIB << 20;
        for (run, Sample { step, prompt, path }) in wanted {
            match embed(path, &mut bytes_left) {
                Ok(Some(url)) => gallery.pictures.push(Picture {
                    run,
                    step: *step,
                    prompt: prompt.clone(),
                    url,
                }),
                Ok(None) => gallery.over_budget += 1,
                Err(error) => warnings.leave_out(error),
            }
        }
        gallery
    }
}

/// The samples to show, each with its run's index: every run's last step, then the shared steps
/// from the latest back. Within those, a prompt's samples stay together, so that they can be
/// compared when the budget runs out.
fn most_wanted_first(runs: &[Run]) -> Vec<(usize, &Sample)> {
    let all = || runs.iter().flat_map(|run| &run.samples);
    let steps: BTreeSet<u64> = all().map(|sample| sample.step).collect();
    let shared = spread(&Vec::from_iter(steps), SHARED_STEPS);
    let mut prompts = HashMap::new();
    for (rank, sample) in all().enumerate() {
        prompts.entry(&sample.prompt).or_insert(rank);
    }

    let mut wanted = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let last = run.samples.iter().map(|sample| sample.step).max();
        for sample in &run.samples {
            let is_last = Some(sample.step) == last;
            if is_last || shared.contains(&sample.step) {
                let lateness = if is_last { u64::MAX } else { sample.step };
                wanted.push((
                    (Reverse(lateness), prompts[&sample.prompt]),
                    (index, sample),
                ));
            }
        }
    }
    wanted.sort_by_key(|(priority, _)| *priority);
    wanted.into_iter().map(|(_, sample)| sample).collect()
}

/// The file as a URL, if it fits in `bytes_left`.
fn embed(path: &Path, bytes_left: &mut u64) -> Result<Option<String>, Error> {
    let unreadable = |error| Error::unreadable(path, error);
    // Symbolic links are refused, since one could put any picture on this machine into a page that
    // is shared.
    let metadata = fs::symlink_metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(Error::file(path, "is not a plain file"));
    }
    let Some(rest) = bytes_left.checked_sub(metadata.len()) else {
        return Ok(None);
    };
    let url = data_url(&fs::read(path).map_err(unreadable)?);
    let url = url.ok_or_else(|| Error::file(path, "is not a picture"))?;
    *bytes_left = rest;
    Ok(Some(url))
}
