//! Hashes all that decoding reads of a clip. Names and times of files do not count.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use blake3::Hash;

use crate::clip::{Origin, Part, Span};
use crate::{Clip, ClipError, Decoder, rendered};

/// A file, a range in it, and its length and time of change.
type Version = (PathBuf, Option<Range<u64>>, u64, Option<SystemTime>);

/// Remembers the hashes of videos that give several clips, which would be read once for each.
#[derive(Default)]
pub(super) struct Contents(Mutex<HashMap<Version, Hash>>);

impl Contents {
    pub fn of(&self, clip: &Clip, decoder: &Decoder) -> Result<Hash, ClipError> {
        match &clip.origin {
            Origin::Video(span) if clip.part != Part::default() => {
                let file = span.path.metadata().map_err(ClipError::undecodable)?;
                let version = (
                    span.path.clone(),
                    span.range.clone(),
                    file.len(),
                    file.modified().ok(),
                );
                let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(&hash) = known().get(&version) {
                    return Ok(hash);
                }
                let hash = hash([span.clone()])?;
                known().insert(version, hash);
                Ok(hash)
            }
            Origin::Video(span) | Origin::Still(span) | Origin::Avif(span) => hash([span.clone()]),
            Origin::Frames(folder) => {
                hash(decoder.frames(folder, clip)?.0.into_iter().map(Span::whole))
            }
            Origin::Rendered(index) => {
                Ok(blake3::hash(&rendered::render(*index, decoder.sizes[0])))
            }
        }
    }
}

fn hash(spans: impl IntoIterator<Item = Span>) -> Result<Hash, ClipError> {
    let mut hasher = blake3::Hasher::new();
    for span in spans {
        let bytes = span.open().map_err(ClipError::undecodable)?;
        hasher
            .update_reader(bytes)
            .map_err(ClipError::undecodable)?;
    }
    Ok(hasher.finalize())
}
