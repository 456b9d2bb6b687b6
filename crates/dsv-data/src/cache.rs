//! The latent cache: one safetensors file for each clip, named by a hash of all that made it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Clip, ClipError, Error, Event, Example, Format, Source, Video, write_atomically};

/// Raise this when the entries' layout, or the pixels that decoding gives, change.
const VERSION: u32 = 1;
const TENSOR: &str = "latent";

/// Turns a video into the latent that the cache keeps.
pub trait Encoder: Sync {
    /// Differs between any two encoders that give different latents.
    fn id(&self) -> String;
    /// `[channels, frames, height, width]` of each latent.
    fn shape(&self) -> [usize; 4];
    /// The latent's values, in row-major order.
    fn encode(&self, video: &Video) -> Result<Vec<f32>, String>;
}

/// A folder of latents, which any number of runs and processes can share.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// The folder is made when the first entry is written.
    pub fn new(folder: &Path) -> Self {
        Self {
            root: folder.join(format!("latents-v{VERSION}")),
        }
    }

    /// Encodes the clips that the cache lacks, and returns an example for each usable clip.
    pub fn prepare(
        &self,
        source: &Source,
        format: Format,
        encoder: &dyn Encoder,
        report: &mut dyn FnMut(Event),
    ) -> Result<Vec<Example>, Error> {
        let entries = source.process(|clip| self.entry(clip, format, encoder), report)?;
        let example = |(clip, entry): (Clip, _)| Example {
            id: clip.id,
            caption: clip.caption,
            entry,
        };
        Ok(entries.into_iter().map(example).collect())
    }

    fn entry(
        &self,
        clip: &Clip,
        format: Format,
        encoder: &dyn Encoder,
    ) -> Result<PathBuf, ClipError> {
        let content = clip.content_hash(format.size)?;
        let recipe = format!("{content} {} {} {}", format.size, format.fps, encoder.id());
        let key = blake3::hash(recipe.as_bytes()).to_hex();
        let path = self
            .root
            .join(&key[..2])
            .join(format!("{}.safetensors", &key[2..32]));
        if !is_whole(&path, encoder.shape()).unwrap_or(false) {
            let latent = encoder
                .encode(&clip.decode(format)?)
                .map_err(Error::Encoder)?;
            write_atomically(&path, |partial| write(partial, &latent, encoder))?;
        }
        Ok(path)
    }
}

/// Whether the file is as long as its header and its values together.
fn is_whole(path: &Path, shape: [usize; 4]) -> io::Result<bool> {
    let (mut file, mut header) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut header)?;
    let rest = header.len() + size_of::<f16>() * shape.iter().product::<usize>();
    Ok(u64::from_le_bytes(header).checked_add(rest as u64) == Some(file.metadata()?.len()))
}

fn write(path: &Path, latent: &[f32], encoder: &dyn Encoder) -> io::Result<()> {
    let values: Vec<u8> = latent
        .iter()
        .flat_map(|&value| f16::from_f32(value).to_le_bytes())
        .collect();
    let view = TensorView::new(Dtype::F16, encoder.shape().to_vec(), &values);
    let metadata = HashMap::from([
        ("format".to_owned(), "dsv-latent".to_owned()),
        ("version".to_owned(), VERSION.to_string()),
        ("encoder".to_owned(), encoder.id()),
    ]);
    let bytes = view.and_then(|view| safetensors::serialize([(TENSOR, view)], Some(metadata)));
    fs::write(path, bytes.map_err(io::Error::other)?)
}

pub(crate) fn read(path: &Path) -> Result<Vec<f32>, Error> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::file(
            path,
            format!("damaged cache entry ({cause}); delete it and run again"),
        )
    };
    let bytes = fs::read(path).map_err(|error| damaged(&error))?;
    let tensor = SafeTensors::deserialize(&bytes).and_then(|file| file.tensor(TENSOR));
    let tensor = tensor.map_err(|error| damaged(&error))?;
    Ok(tensor
        .data()
        .as_chunks()
        .0
        .iter()
        .map(|&pair| f16::from_le_bytes(pair).to_f32())
        .collect())
}
