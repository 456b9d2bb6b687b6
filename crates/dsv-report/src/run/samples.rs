//! Finds a run's samples, without reading them.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::json;
use super::{Settings, Warnings};
use crate::Error;
use crate::records::{SAMPLE, SAMPLE_INDEX, SAMPLES, SampleEntry, SampleIndex, step_of};

pub struct Sample {
    pub step: u64,
    pub prompt: String,
    pub path: PathBuf,
}

/// Those under `samples/`; when there are none, `sample.gif`, which is from `last_step`.
pub fn list(
    run: &Path,
    settings: &Settings,
    last_step: u64,
    warnings: &mut Warnings,
) -> Result<Vec<Sample>, Error> {
    let mut samples = Vec::new();
    for folder in warnings
        .optional(&run.join(SAMPLES), step_folders)?
        .unwrap_or_default()
    {
        samples.extend(warnings.optional(&folder, read_index)?.unwrap_or_default());
    }
    let path = run.join(SAMPLE);
    if samples.is_empty() && path.exists() {
        let prompt = settings
            .get("sample.prompt")
            .map_or("(a held-out caption)", String::as_str);
        samples.push(Sample {
            step: last_step,
            prompt: prompt.into(),
            path,
        });
    }
    Ok(samples)
}

fn step_folders(samples: &Path) -> Result<Vec<PathBuf>, Error> {
    let unreadable = |error| Error::unreadable(samples, error);
    let mut folders = Vec::new();
    for entry in fs::read_dir(samples).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if step_of(&entry.file_name().to_string_lossy()).is_some() {
            folders.push(entry.path());
        }
    }
    folders.sort();
    Ok(folders)
}

fn read_index(folder: &Path) -> Result<Vec<Sample>, Error> {
    let path = folder.join(SAMPLE_INDEX);
    let SampleIndex { step, samples, .. } = json(&path)?;
    let locate = |SampleEntry { file, prompt }| {
        if Path::new(&file).file_name() != Some(file.as_ref()) {
            return Err(Error::file(
                &path,
                format!("{file:?} is not a plain file name"),
            ));
        }
        Ok(Sample {
            step,
            prompt,
            path: folder.join(file),
        })
    };
    samples.into_iter().map(locate).collect()
}
