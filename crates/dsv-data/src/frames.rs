//! Lists a folder of numbered frames.

use std::path::{Path, PathBuf};

use crate::files::{entries, has_extension};
use crate::{Error, Rules};

/// The frames in order of the last number in each name, so `9.png` precedes `10.png`.
pub(crate) fn list(folder: &Path, rules: Rules) -> Result<Vec<PathBuf>, Error> {
    let number = |path: &Path| {
        let stem = path.file_stem()?.to_string_lossy();
        stem.rsplit(|c: char| !c.is_ascii_digit())
            .find(|run| !run.is_empty())?
            .parse::<u64>()
            .ok()
    };
    let images = entries(folder)?
        .into_iter()
        .filter(|path| has_extension(path, rules.frame_extensions()));
    let mut frames: Vec<_> = images
        .filter_map(|path| Some((number(&path)?, path)))
        .collect();
    frames.sort();
    Ok(frames.into_iter().map(|(_, path)| path).collect())
}
