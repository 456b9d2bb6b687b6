//! The cache: a file for each latent and for each caption, named by a hash of all that made it.

pub(crate) mod entry;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use entry::{LATENT, TEXT};

use crate::source::Excess;
use crate::{Clip, ClipError, Decoder, Error, Event, Example, Size, Source, Video};

/// Makes what the cache keeps. Ids and shapes must be known without any weights, because
/// `encode_video` and `encode_text` are called only for what the cache lacks.
pub trait Encoder: Sync {
    /// Differs between any two encoders that give different latents.
    fn video_id(&self) -> String;
    /// `[channels, frames, height, width]` of the latent of a video of this size.
    fn latent_shape(&self, size: Size) -> Result<[usize; 4], String>;
    /// The latent's values, in row-major order.
    fn encode_video(&self, video: &Video) -> Result<Vec<f32>, String>;
    /// Differs between any two encoders that give different embeddings.
    fn text_id(&self) -> String;
    /// `[tokens, dim]` of every embedding.
    fn text_shape(&self) -> [usize; 2];
    /// The embedding's values, padded with zeros to that shape.
    fn encode_text(&self, text: &str) -> Result<Vec<f32>, String>;
}

/// A folder of latents and embeddings, which any number of runs, processes and hosts can share.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// The folder is made when the first entry is written.
    pub fn new(folder: &Path) -> Self {
        Self {
            root: folder.to_owned(),
        }
    }

    /// Encodes the clips and captions that the cache lacks, and returns an example for each usable clip.
    pub fn prepare(
        &self,
        source: &Source,
        decoder: &Decoder,
        encoder: &dyn Encoder,
        report: &mut dyn FnMut(Event),
    ) -> Result<Vec<Example>, Error> {
        let encoded = AtomicUsize::new(0);
        let work = |clip: &Clip| {
            let latent = self.keep_latent(clip, decoder, encoder, &encoded)?;
            self.keep_text(&clip.caption, encoder)?;
            Ok(latent)
        };
        let entries = source.process(decoder, work, Excess::Stop, report)?;
        let encoded = encoded.into_inner();
        let found = entries.len() - encoded;
        report(Event::Note(format!(
            "encoded {encoded} clips, and found {found} in the cache"
        )));
        let example = |(clip, (size, entry)): (Clip, _)| Example {
            id: clip.id,
            caption: clip.caption,
            size,
            entry,
            origin: clip.origin,
        };
        Ok(entries.into_iter().map(example).collect())
    }

    fn keep_latent(
        &self,
        clip: &Clip,
        decoder: &Decoder,
        encoder: &dyn Encoder,
        encoded: &AtomicUsize,
    ) -> Result<(Size, PathBuf), ClipError> {
        let sizes = decoder.sizes();
        let content = clip.content_hash(sizes[0])?;
        // With every bucket in the key, an entry also tells which one the clip belongs in.
        let buckets: Vec<_> = sizes.iter().map(Size::to_string).collect();
        let recipe = format!(
            "{content} {} {} {}",
            buckets.join(","),
            decoder.fps,
            encoder.video_id()
        );
        let path = |size: Size| LATENT.path(&self.root, &format!("{size} {recipe}"));
        let shape = |size| encoder.latent_shape(size).map_err(Error::Encoder);
        for &size in sizes {
            if LATENT.is_whole(&path(size), shape(size)?.iter().product()) {
                return Ok((size, path(size)));
            }
        }
        let video = decoder.decode(clip)?;
        if clip.content_hash(sizes[0])? != content {
            return Err(ClipError::undecodable("the file changed while it was read"));
        }
        let size = video.size();
        let latent = encoder.encode_video(&video).map_err(Error::Encoder)?;
        LATENT.write(&path(size), &latent, &shape(size)?, encoder.video_id())?;
        encoded.fetch_add(1, Ordering::Relaxed);
        Ok((size, path(size)))
    }

    /// Encodes a caption or a prompt, unless the cache has it.
    pub fn keep_text(&self, text: &str, encoder: &dyn Encoder) -> Result<(), Error> {
        let path = self.text_path(text, encoder);
        let [_, dim] = encoder.text_shape();
        if TEXT.read(&path).is_ok() {
            return Ok(());
        }
        let values = encoder.encode_text(text).map_err(Error::Encoder)?;
        // Most of an embedding is padding.
        let tokens = values
            .iter()
            .rposition(|&value| value != 0.0)
            .map_or(0, |last| last / dim + 1);
        let kept = values.get(..tokens * dim).unwrap_or(&values);
        TEXT.write(&path, kept, &[tokens, dim], encoder.text_id())
    }

    /// The embedding of a caption or a prompt: the cache's, or else a new one, which is not kept.
    pub fn text(&self, text: &str, encoder: &dyn Encoder) -> Result<Vec<f32>, Error> {
        let cached = TEXT.read(&self.text_path(text, encoder));
        let mut values = cached.or_else(|_| encoder.encode_text(text).map_err(Error::Encoder))?;
        values.resize(encoder.text_shape().iter().product(), 0.0);
        Ok(values)
    }

    fn text_path(&self, text: &str, encoder: &dyn Encoder) -> PathBuf {
        let [tokens, dim] = encoder.text_shape();
        TEXT.path(
            &self.root,
            &format!("{}\0{tokens}x{dim}\0{text}", encoder.text_id()),
        )
    }
}
