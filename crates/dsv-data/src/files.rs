//! Listing folders, and telling files apart by name.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

pub(crate) const VIDEO_EXTENSIONS: [&str; 12] = [
    "mp4", "mov", "m4v", "mkv", "webm", "avi", "mpg", "mpeg", "flv", "wmv", "ogv", "gif",
];

/// What a folder holds, in order of name and without hidden entries.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
        let entry = entry.map_err(Error::io(folder))?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| {
        extensions
            .iter()
            .any(|other| own.eq_ignore_ascii_case(other))
    })
}

/// The name without its video extension, and that extension if it has one.
pub(crate) fn split_video_name(name: &str) -> (&str, Option<&str>) {
    let is_video = |own: &str| {
        VIDEO_EXTENSIONS
            .iter()
            .any(|other| own.eq_ignore_ascii_case(other))
    };
    match name.rsplit_once('.') {
        Some((stem, extension)) if is_video(extension) => (stem, Some(extension)),
        _ => (name, None),
    }
}
