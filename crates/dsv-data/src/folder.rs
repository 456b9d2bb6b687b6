//! A folder of videos, or of folders of numbered frames, each beside a `.txt` of the same name.

use std::fs;
use std::path::{Path, PathBuf};

use crate::clip::Origin;
use crate::source::Found;
use crate::{Clip, ClipError, Error, frames, read_text};

const VIDEO_EXTENSIONS: [&str; 8] = ["mp4", "mov", "m4v", "mkv", "webm", "avi", "mpg", "gif"];
/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 4;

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

pub(crate) fn scan(root: &Path, found: &mut Found) -> Result<(), Error> {
    walk(root, &[], found)
}

fn walk(folder: &Path, parents: &[&str], found: &mut Found) -> Result<(), Error> {
    for path in entries(folder)? {
        let (name, origin) = if path.is_dir() {
            (path.clone(), Origin::Frames(path.clone()))
        } else if path.is_file() && has_extension(&path, &VIDEO_EXTENSIONS) {
            (path.with_extension(""), Origin::File(path.clone()))
        } else {
            continue;
        };
        let leaf = name.file_name().unwrap_or_default().to_string_lossy();
        let parts = [parents, &[&leaf]].concat();
        let caption_file = name.with_added_extension("txt");
        if path.is_dir() && !caption_file.is_file() && frames::list(&path)?.is_empty() {
            if parts.len() < MAX_DEPTH {
                walk(&path, &parts, found)?;
            }
            continue;
        }
        let id = parts.join("/");
        let clip = caption(&caption_file).map(|caption| Clip {
            id: id.clone(),
            caption,
            origin,
        });
        found(id, clip);
    }
    Ok(())
}

fn caption(file: &Path) -> Result<String, ClipError> {
    let text = read_text(file).map_err(|error| ClipError::NoCaption(error.to_string()))?;
    match text.trim() {
        "" => Err(ClipError::NoCaption(format!("{} is blank", file.display()))),
        caption => Ok(caption.to_owned()),
    }
}
