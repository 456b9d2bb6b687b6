//! The cache: a file for each latent and for each caption, named by a hash of all that made it.

mod content;
pub(crate) mod entry;

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use content::Contents;
use entry::{LATENT, TEXT};
use rayon::prelude::*;

use crate::clip::Origin;
use crate::decoding::Facts;
use crate::source::{Done, Excess};
use crate::{Clip, ClipError, Decoder, Error, Event, Example, Size, Source, Video};

/// Texts that are given to the encoder together.
const TEXTS_AT_ONCE: usize = 128;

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
    /// Gives `each` the embeddings of `texts` in turn. They come after all videos, so an encoder
    /// need not hold both of its models at once.
    fn encode_texts(&self, texts: &[&str], each: &mut dyn FnMut(Vec<f32>)) -> Result<(), String> {
        texts
            .iter()
            .try_for_each(|text| self.encode_text(text).map(&mut *each))
    }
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
        self.sweep();
        let encoded = AtomicUsize::new(0);
        let contents = Contents::default();
        let work = |clip: &Clip| self.keep_latent(clip, decoder, encoder, &contents, &encoded);
        let entries = source.process(decoder, work, Excess::Stop, report)?;
        self.keep_texts(entries.iter().map(|(clip, _)| &clip.caption[..]), encoder)?;
        let encoded = encoded.into_inner();
        let found = entries.len() - encoded;
        report(Event::Note(format!(
            "encoded {encoded} clips, and found {found} in the cache"
        )));
        let example = |(clip, Done { size, value, .. }): (Clip, Done<(_, _)>)| Example {
            id: clip.id.clone(),
            caption: clip.caption.clone(),
            size,
            entry: value.0,
            content: value.1,
            clip: Some(clip),
        };
        Ok(entries.into_iter().map(example).collect())
    }

    /// An example whose latent a model has generated for `caption`. `recipe` names all else that it
    /// depends on, and `generate` is called only if the cache lacks it.
    pub fn generated<E: From<Error>>(
        &self,
        (caption, size): (&str, Size),
        recipe: &str,
        encoder: &dyn Encoder,
        generate: impl FnOnce() -> Result<Vec<f32>, E>,
    ) -> Result<Example, E> {
        let recipe = format!("generated {size} {} {recipe}\0{caption}", encoder.text_id());
        let entry = LATENT.path(&self.root, &recipe);
        if LATENT.read(&entry).is_err() {
            let shape = encoder.latent_shape(size).map_err(Error::Encoder)?;
            LATENT.write(&entry, &generate()?, &shape, encoder.video_id(), None)?;
        }
        Ok(Example {
            id: caption.to_owned(),
            caption: caption.to_owned(),
            size,
            entry,
            content: blake3::hash(recipe.as_bytes()),
            clip: None,
        })
    }

    /// Removes what killed jobs left half written.
    fn sweep(&self) {
        for kind in [LATENT, TEXT] {
            let folders = kind
                .folder(&self.root)
                .read_dir()
                .into_iter()
                .flatten()
                .flatten();
            folders.for_each(|folder| dsv_common::remove_partial_files(&folder.path()));
        }
    }

    /// The latent's entry, and the hash of the clip's content.
    fn keep_latent(
        &self,
        clip: &Clip,
        decoder: &Decoder,
        encoder: &dyn Encoder,
        contents: &Contents,
        encoded: &AtomicUsize,
    ) -> Result<Done<(PathBuf, blake3::Hash)>, ClipError> {
        let content = contents.of(clip, decoder)?;
        // With every bucket in the key, an entry also tells which one the clip belongs in.
        let buckets: Vec<_> = decoder.sizes.iter().map(Size::to_string).collect();
        let recipe = format!(
            "{content} {} {} {}{}",
            buckets.join(","),
            decoder.fps,
            encoder.video_id(),
            clip.part
        );
        let is_still = matches!(clip.origin, Origin::Still(_) | Origin::Avif(_));
        // An entry that version 1 would have made alike has the key that it had then.
        let path = |size: Size, rendered: bool| {
            let mut recipe = format!("{size} {recipe}");
            if size.dims()[0] < decoder.full() && !is_still {
                recipe += &format!(" {:?}", decoder.lengths);
            }
            LATENT.path(
                &self.root,
                &(recipe + if rendered { " rendered" } else { "" }),
            )
        };
        let shape = |size| encoder.latent_shape(size).map_err(Error::Encoder);
        let done = |size, facts: Facts| Done {
            size,
            facts,
            value: (path(size, facts.rendered), content),
        };

        let lengths = match is_still {
            true => Vec::from_iter((decoder.stills || decoder.full() == 1).then_some(1)),
            false => [&[decoder.full()], &decoder.lengths[..]].concat(),
        };
        let sizes = lengths
            .iter()
            .flat_map(|&it| decoder.sizes.iter().map(move |size| size.with_frames(it)));
        let forms = &[false, true][..if decoder.rules.version_1 { 1 } else { 2 }];
        // An entry from before clips were checked for damage and rendered.
        let mut unchecked = None;
        for (size, &rendered) in sizes.flat_map(|size| forms.iter().map(move |it| (size, it))) {
            let Ok(entry) = LATENT.read(&path(size, rendered)) else {
                continue;
            };
            match entry.facts {
                _ if entry.count() != shape(size)?.iter().product::<usize>() => {}
                Some(mut facts) => {
                    // Only the frames that are used are hashed, so a folder may have grown.
                    if let Origin::Frames(folder) = &clip.origin {
                        facts.frames = decoder.frames(folder, clip)?.1;
                    }
                    return Ok(done(size, facts));
                }
                None if decoder.rules.version_1 && decoder.windows == 1 => {
                    return Ok(done(size, Facts::default()));
                }
                None => unchecked = Some((size, entry)),
            }
        }
        let (video, facts) = match (decoder.read(clip), &unchecked) {
            (Err(ClipError::Fatal(Error::NoFfmpeg(_))), Some((size, _))) => {
                return Ok(done(*size, Facts::default()));
            }
            (read, _) => read?,
        };
        if contents.of(clip, decoder)? != content {
            return Err(ClipError::undecodable("the file changed while it was read"));
        }
        let size = video.size();
        let shape = shape(size)?;
        let write = |latent: &[f32]| {
            let checked = (!decoder.rules.version_1).then_some(facts);
            LATENT.write(
                &path(size, facts.rendered),
                latent,
                &shape,
                encoder.video_id(),
                checked,
            )
        };
        match unchecked {
            // A cache that cannot be written to is still good for reading.
            Some((old, entry)) if old == size && !facts.rendered => drop(write(&entry.values())),
            _ => {
                write(&encoder.encode_video(&video).map_err(Error::Encoder)?)?;
                encoded.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(done(size, facts))
    }

    /// Encodes a caption or a prompt, unless the cache has it.
    pub fn keep_text(&self, text: &str, encoder: &dyn Encoder) -> Result<(), Error> {
        self.keep_texts([text], encoder)
    }

    /// As [`keep_text`](Self::keep_text), with many at a time.
    pub fn keep_texts<'a>(
        &self,
        texts: impl IntoIterator<Item = &'a str>,
        encoder: &dyn Encoder,
    ) -> Result<(), Error> {
        let texts = BTreeSet::from_iter(texts).into_par_iter();
        let lacks = |text: &&str| TEXT.read(&self.text_path(text, encoder)).is_err();
        for texts in texts
            .filter(lacks)
            .collect::<Vec<_>>()
            .chunks(TEXTS_AT_ONCE)
        {
            let mut embeddings = Vec::new();
            let encoded = encoder.encode_texts(texts, &mut |values| embeddings.push(values));
            encoded.map_err(Error::Encoder)?;
            let pairs = texts.par_iter().zip(embeddings);
            pairs.try_for_each(|(text, values)| self.write_text(text, &values, encoder))?;
        }
        Ok(())
    }

    fn write_text(&self, text: &str, values: &[f32], encoder: &dyn Encoder) -> Result<(), Error> {
        let path = self.text_path(text, encoder);
        let [_, dim] = encoder.text_shape();
        // Most of an embedding is padding.
        let tokens = values
            .iter()
            .rposition(|&value| value != 0.0)
            .map_or(0, |last| last / dim + 1);
        let kept = values.get(..tokens * dim).unwrap_or(values);
        TEXT.write(&path, kept, &[tokens, dim], encoder.text_id(), None)
    }

    /// The embedding of a caption or a prompt: the cache's, or else a new one, which is not kept.
    pub fn text(&self, text: &str, encoder: &dyn Encoder) -> Result<Vec<f32>, Error> {
        Ok(self.texts(&[text], encoder)?.remove(0))
    }

    /// As [`text`](Self::text), with those that the cache lacks encoded together.
    pub fn texts(&self, texts: &[&str], encoder: &dyn Encoder) -> Result<Vec<Vec<f32>>, Error> {
        let read = |text: &&str| TEXT.read(&self.text_path(text, encoder)).ok();
        let mut found = Vec::from_iter(texts.iter().map(|text| read(text).map(|it| it.values())));
        let missing = texts.iter().zip(&mut found).filter(|(_, it)| it.is_none());
        let (missing, mut slots): (Vec<&str>, VecDeque<_>) = missing.unzip();
        if !missing.is_empty() {
            let mut fill = |values| *slots.pop_front().expect("one for each text") = Some(values);
            encoder
                .encode_texts(&missing, &mut fill)
                .map_err(Error::Encoder)?;
        }
        let padded = |mut values: Vec<f32>| {
            values.resize(encoder.text_shape().iter().product(), 0.0);
            values
        };
        Ok(found.into_iter().flatten().map(padded).collect())
    }

    fn text_path(&self, text: &str, encoder: &dyn Encoder) -> PathBuf {
        let [tokens, dim] = encoder.text_shape();
        TEXT.path(
            &self.root,
            &format!("{}\0{tokens}x{dim}\0{text}", encoder.text_id()),
        )
    }
}
