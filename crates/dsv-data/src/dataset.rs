//! Prepared clips, split into those trained on and those held out.

use std::path::PathBuf;

use dsv_random::Key;

use crate::cache::entry::LATENT;
use crate::clip::Origin;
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
    pub(crate) origin: Origin,
}

impl Example {
    /// Reads the latent from the cache.
    pub fn latent(&self) -> Result<Vec<f32>, Error> {
        LATENT.read(&self.entry)
    }

    /// Decodes the clip again.
    pub fn video(&self, decoder: &Decoder) -> Result<Video, Error> {
        let clip = Clip {
            id: self.id.clone(),
            caption: self.caption.clone(),
            origin: self.origin.clone(),
        };
        let failed = |cause| Error::Invalid(format!("clip {} cannot be read: {cause}", self.id));
        decoder.decode(&clip).map_err(failed)
    }

    /// A place in `[0, 1)` that the id alone decides.
    fn lot(&self) -> f32 {
        Key::new(0, &self.id).uniform(0)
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
    /// on, and when there are two and the share is not 0, one is held out.
    pub fn split(mut examples: Vec<Example>, share: f32) -> Self {
        examples.sort_by(|a, b| a.lot().total_cmp(&b.lot()).then_with(|| a.id.cmp(&b.id)));
        let below = examples.partition_point(|example| example.lot() < share);
        let count = below
            .max(usize::from(share > 0.0))
            .min(examples.len().saturating_sub(1));
        Self {
            train: examples.split_off(count),
            held_out: examples,
        }
    }
}
