//! Prepared clips, split into those trained on and those held out.

use std::path::PathBuf;

use dsv_random::Key;

use crate::cache::entry::LATENT;
use crate::{Clip, Decoder, Error, Size, Video};

/// A clip whose latent is in the cache.
#[derive(Clone, Debug)]
pub struct Example {
    /// The clip's id.
    pub id: String,
    /// The clip's caption.
    pub caption: String,
    /// The size of its bucket.
    pub size: Size,
    pub(crate) entry: PathBuf,
    pub(crate) content: blake3::Hash,
    /// `None` if a model generated it.
    pub(crate) clip: Option<Clip>,
}

impl Example {
    /// Reads the latent from the cache.
    pub fn latent(&self) -> Result<Vec<f32>, Error> {
        Ok(LATENT.read(&self.entry)?.values())
    }

    /// Decodes the clip again.
    pub fn video(&self, decoder: &Decoder) -> Result<Video, Error> {
        let failed = |cause| Error::Invalid(format!("clip {} cannot be read: {cause}", self.id));
        let generated = || Error::Invalid(format!("{:?} was generated, and has no clip", self.id));
        decoder
            .decode(self.clip.as_ref().ok_or_else(generated)?)
            .map_err(failed)
    }

    /// Changes when the files that the clip is made from do.
    pub fn digest(&self) -> u64 {
        u64::from_le_bytes(self.content.as_bytes().as_chunks().0[0])
    }

    fn video_id(&self) -> &str {
        self.clip.as_ref().map_or(&self.id, Clip::video_id)
    }

    /// A place in `[0, 1)` that its video's id alone decides.
    fn lot(&self) -> f32 {
        Key::new(0, self.video_id()).uniform(0)
    }
}

/// Training and held-out examples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dataset {
    /// What is trained on.
    pub train: Vec<Example>,
    /// What is only evaluated.
    pub held_out: Vec<Example>,
}

impl Dataset {
    /// Holds out the examples whose id hashes below `share`, so neither the seed nor the order nor
    /// the other clips move one across. The exception is a small set: one clip is always trained
    /// on, and when there are two and the share is not 0, one is held out. The parts of one video stay
    /// together, unless it is the only one.
    pub fn split(mut examples: Vec<Example>, share: f32) -> Self {
        examples.sort_by_cached_key(|it| (it.lot().to_bits(), it.id.clone()));
        let below = examples.partition_point(|example| example.lot() < share);
        let count = below
            .max(usize::from(share > 0.0))
            .min(examples.len().saturating_sub(1));
        let is_between_videos =
            |&at: &usize| examples[at - 1].video_id() != examples[at].video_id();
        let later = (count..examples.len()).filter(|_| count > 0);
        let count = later
            .chain((1..count).rev())
            .find(is_between_videos)
            .unwrap_or(count);
        Self {
            train: examples.split_off(count),
            held_out: examples,
        }
    }
}
