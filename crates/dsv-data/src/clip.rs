//! One captioned clip, wherever its frames come from.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{ClipError, Size, frames, rendered};

/// The bytes of a video: a whole file, or a member of a tar.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub path: PathBuf,
    pub range: Option<Range<u64>>,
}

impl Span {
    /// The reader's limit is the span's length.
    pub fn open(&self) -> io::Result<Take<File>> {
        let mut file = File::open(&self.path)?;
        let range = self.range.clone().unwrap_or(0..file.metadata()?.len());
        file.seek(SeekFrom::Start(range.start))?;
        Ok(file.take(range.end - range.start))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Video(Span),
    Frames(PathBuf),
    Rendered(usize),
}

impl Origin {
    pub fn file(path: PathBuf) -> Self {
        Self::Video(Span { path, range: None })
    }
}

/// A caption and the video that it describes.
#[derive(Clone, Debug)]
pub struct Clip {
    /// Unique within its data set.
    pub id: String,
    /// As it stands in the source.
    pub caption: String,
    pub(crate) origin: Origin,
}

impl Clip {
    /// The video file, tar or frame folder; `None` for a built-in clip.
    pub fn path(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Video(Span { path, .. }) | Origin::Frames(path) => Some(path),
            Origin::Rendered(_) => None,
        }
    }

    /// A hash of all that decoding reads. Names and times of files do not count.
    pub(crate) fn content_hash(&self, size: Size) -> Result<blake3::Hash, ClipError> {
        let whole = |path| Span { path, range: None };
        let spans = match &self.origin {
            Origin::Video(span) => vec![span.clone()],
            Origin::Frames(folder) => frames::first(folder, size)?
                .into_iter()
                .map(whole)
                .collect(),
            Origin::Rendered(index) => return Ok(blake3::hash(&rendered::render(*index, size))),
        };
        let mut hasher = blake3::Hasher::new();
        for span in spans {
            let bytes = span.open().map_err(ClipError::undecodable)?;
            hasher
                .update_reader(bytes)
                .map_err(ClipError::undecodable)?;
        }
        Ok(hasher.finalize())
    }
}
