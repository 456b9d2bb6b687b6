//! Listing folders, and telling files apart by name.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use crate::clip::{Origin, Span};
use crate::picture::is_still_gif;
use crate::{ClipError, Error, Rules};

/// Version 1 knew the first twelve.
const VIDEOS: [&str; 27] = [
    "mp4", "mov", "m4v", "mkv", "webm", "avi", "mpg", "mpeg", "flv", "wmv", "ogv", "gif", "mts",
    "m2ts", "m2t", "ts", "mod", "tod", "vob", "3gp", "3g2", "mxf", "dv", "qt", "f4v", "asf", "y4m",
];
/// Version 1 knew the first three, and only as frames.
const PICTURES: [&str; 9] = [
    "png", "jpg", "jpeg", "jfif", "jpe", "webp", "bmp", "tif", "tiff",
];
/// A picture that FFmpeg decodes.
pub(crate) const AVIF: &str = "avif";
/// Pictures and videos that are not read.
const OTHER_MEDIA: [&str; 24] = [
    "heic", "heif", "jxl", "jp2", "exr", "hdr", "tga", "psd", "svg", "apng", "ppm", "dng", "cr2",
    "cr3", "nef", "arw", "raf", "orf", "rw2", "r3d", "braw", "insv", "rm", "rmvb",
];
pub(crate) const ARCHIVES: [&str; 8] = ["gz", "tgz", "zip", "zst", "bz2", "xz", "7z", "rar"];

/// The levels of folders that are read. It also ends a loop of symbolic links.
pub(crate) const MAX_DEPTH: usize = 4;

/// What a file's name says that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Media {
    Video,
    Still,
    Unreadable,
}

impl Rules {
    pub(crate) fn frame_extensions(self) -> &'static [&'static str] {
        &PICTURES[..if self.version_1 { 3 } else { PICTURES.len() }]
    }

    pub(crate) fn media(self, path: &Path) -> Option<Media> {
        let (old, new) = VIDEOS.split_at(12);
        let kind = if has_extension(path, old) {
            return Some(Media::Video);
        } else if has_extension(path, new) {
            Media::Video
        } else if has_extension(path, &PICTURES) || has_extension(path, &[AVIF]) {
            Media::Still
        } else {
            has_extension(path, &OTHER_MEDIA).then_some(Media::Unreadable)?
        };
        Some(if self.version_1 {
            Media::Unreadable
        } else {
            kind
        })
    }

    /// Why a file of [`Media::Unreadable`] is not used.
    pub(crate) fn unreadable(self, path: &Path) -> ClipError {
        let extension = path.extension().unwrap_or_default().display();
        ClipError::Unused(match Self::default().media(path) {
            Some(Media::Unreadable) => {
                format!(".{extension} files are not read; convert it to PNG or MP4")
            }
            _ => format!("a config of version 1 does not read .{extension} files"),
        })
    }

    /// The name without the extension of a video or a still, and that extension if it has one.
    pub(crate) fn split_name(self, name: &str) -> (&str, Option<&str>) {
        let is_read = matches!(
            self.media(Path::new(name)),
            Some(Media::Video | Media::Still)
        );
        match name.rsplit_once('.') {
            Some((stem, extension)) if is_read => (stem, Some(extension)),
            _ => (name, None),
        }
    }

    /// The clip in `span`. `name` says what it holds.
    pub(crate) fn origin(self, name: &Path, span: Span) -> Origin {
        match self.media(name) {
            Some(Media::Still) if has_extension(name, &[AVIF]) => Origin::Avif(span),
            Some(Media::Still) => Origin::Still(span),
            _ if !self.version_1 && has_extension(name, &["gif"]) && is_still_gif(&span) => {
                Origin::Still(span)
            }
            _ => Origin::Video(span),
        }
    }
}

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

/// Folds a name for matching in any letter case.
pub(crate) fn lower(name: impl AsRef<OsStr>) -> String {
    name.as_ref().to_string_lossy().to_lowercase()
}
