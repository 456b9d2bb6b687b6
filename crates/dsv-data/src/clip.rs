//! One captioned clip, wherever its frames come from.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::{ClipError, Format, Size, Video, ffmpeg, frames, rendered};

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    File(PathBuf),
    Frames(PathBuf),
    Rendered(usize),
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
    /// The video file or frame folder; `None` for a built-in clip.
    pub fn path(&self) -> Option<&Path> {
        match &self.origin {
            Origin::File(path) | Origin::Frames(path) => Some(path),
            Origin::Rendered(_) => None,
        }
    }

    /// The start of the clip, scaled to cover the size and cropped about the centre.
    pub fn decode(&self, format: Format) -> Result<Video, ClipError> {
        let rgb = match &self.origin {
            Origin::File(path) => ffmpeg::decode(path, format)?,
            Origin::Frames(folder) => frames::decode(folder, format.size)?,
            Origin::Rendered(index) => rendered::render(*index, format.size),
        };
        Ok(Video { format, rgb })
    }

    /// A hash of all that decoding reads. Names and times of files do not count.
    pub(crate) fn content_hash(&self, size: Size) -> Result<blake3::Hash, ClipError> {
        let files = match &self.origin {
            Origin::File(path) => vec![path.clone()],
            Origin::Frames(folder) => frames::first(folder, size)?,
            Origin::Rendered(index) => return Ok(blake3::hash(&rendered::render(*index, size))),
        };
        let mut hasher = blake3::Hasher::new();
        for path in files {
            let file = File::open(path).map_err(ClipError::undecodable)?;
            hasher.update_reader(file).map_err(ClipError::undecodable)?;
        }
        Ok(hasher.finalize())
    }
}
