//! A folder of videos, of folders of numbered frames, or of tar shards.

use std::path::Path;

use super::{shard, sidecar};
use crate::clip::Origin;
use crate::files::{VIDEO_EXTENSIONS, entries, has_extension};
use crate::subset::{Chooser, Description};
use crate::{ClipError, Error, frames, read_text};

/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 4;

/// `parents` are the names of the folders between the data set's root and these entries.
pub(super) fn scan(folder: &Path, parents: &[&str], chooser: &mut Chooser) -> Result<(), Error> {
    let paths = entries(folder)?;
    let listed = |path: &Path| {
        paths
            .binary_search_by(|other| other.as_path().cmp(path))
            .is_ok()
    };
    for path in &paths {
        let is_folder = path.is_dir();
        let name = if is_folder {
            path.clone()
        } else {
            path.with_extension("")
        };
        let leaf = name.file_name().unwrap_or_default().to_string_lossy();
        let parts = [parents, &[&leaf]].concat();
        let beside = |extension: &str| listed(&name.with_added_extension(extension));
        let origin = if is_folder {
            let inside = entries(path)?;
            // A folder of clips may hold numbered thumbnails too.
            let holds_videos = inside
                .iter()
                .any(|file| has_extension(file, &VIDEO_EXTENSIONS));
            if holds_videos || frames::list(path)?.is_empty() {
                if parts.len() < MAX_DEPTH {
                    scan(path, &parts, chooser)?;
                }
                continue;
            }
            Ok(Origin::Frames(path.clone()))
        } else if has_extension(path, &VIDEO_EXTENSIONS) && path.is_file() {
            Ok(Origin::file(path.clone()))
        } else if has_extension(path, &["tar"]) && path.is_file() && !listed(&name) {
            shard::scan(path, parents, chooser)?;
            continue;
        } else if has_extension(path, &["json"])
            && (beside("txt") || shard::is_numbered(path, ".json"))
            && !listed(&name)
            && !VIDEO_EXTENSIONS.into_iter().any(beside)
        {
            // A failed download leaves these files without a video.
            Err(ClipError::NoFile(name.with_added_extension("mp4")))
        } else {
            continue;
        };
        let id = parts.join("/");
        chooser.consider(&id, || describe(&id, &name), || origin)?;
    }
    Ok(())
}

fn describe(id: &str, name: &Path) -> Result<Description, ClipError> {
    let read = |extension| {
        let file = name.with_added_extension(extension);
        file.is_file().then(|| read_text(&file)).transpose()
    };
    let text = read("txt").map_err(|error| ClipError::NoCaption(error.to_string()))?;
    let json = read("json").unwrap_or_default();
    sidecar::describe(id, text.as_deref(), json.as_deref())
}
