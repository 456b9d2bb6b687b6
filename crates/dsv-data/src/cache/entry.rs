//! One file of the cache: a single tensor in safetensors.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::Error;
use crate::decoding::Facts;

const CHECKSUM: &str = "checksum";
const FACTS: &str = "clip";

/// A CRC-32C of the values and of the facts about their clip.
fn checksum(bytes: &[u8], facts: Option<&String>) -> String {
    let facts = facts.map_or(&[][..], |facts| facts.as_bytes());
    crc32c::crc32c_append(crc32c::crc32c(bytes), facts).to_string()
}

/// What an entry holds.
pub(crate) struct Kind {
    name: &'static str,
    /// Raise this when the layout, or for latents the pixels that decoding gives, change.
    version: u32,
    dtype: Dtype,
}

pub(crate) const LATENT: Kind = Kind {
    name: "latent",
    version: 1,
    dtype: Dtype::F16,
};
pub(crate) const TEXT: Kind = Kind {
    name: "text",
    version: 1,
    dtype: Dtype::F32,
};

impl Kind {
    /// `recipe` names all that the values depend on.
    pub fn path(&self, root: &Path, recipe: &str) -> PathBuf {
        let key = blake3::hash(recipe.as_bytes()).to_hex();
        self.folder(root)
            .join(&key[..2])
            .join(format!("{}.safetensors", &key[2..32]))
    }

    pub fn write(
        &self,
        path: &Path,
        values: &[f32],
        shape: &[usize],
        encoder: String,
        facts: Option<Facts>,
    ) -> Result<(), Error> {
        let bytes: Vec<u8> = match self.dtype {
            Dtype::F16 => values
                .iter()
                .flat_map(|&value| f16::from_f32(value).to_le_bytes())
                .collect(),
            _ => values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect(),
        };
        let mut metadata = HashMap::from([
            ("format".to_owned(), format!("dsv-{}", self.name)),
            ("version".to_owned(), self.version.to_string()),
            ("encoder".to_owned(), encoder),
        ]);
        let facts = facts.map(|facts| serde_json::json!(facts).to_string());
        metadata.insert(CHECKSUM.to_owned(), checksum(&bytes, facts.as_ref()));
        metadata.extend(facts.map(|facts| (FACTS.to_owned(), facts)));
        let file = TensorView::new(self.dtype, shape.to_vec(), &bytes)
            .and_then(|view| safetensors::serialize([(self.name, view)], Some(metadata)))
            .map_err(|error| Error::Encoder(error.to_string()))?;
        dsv_common::write_atomically(path, |partial| fs::write(partial, file))
            .map_err(|error| Error::file(path, error.to_string()))
    }

    /// The folder of all entries of this kind.
    pub fn folder(&self, root: &Path) -> PathBuf {
        root.join(format!("{}s-v{}", self.name, self.version))
    }

    pub fn read(&self, path: &Path) -> Result<Entry, Error> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::file(
                path,
                format!("damaged cache entry ({cause}); the next start makes it again"),
            )
        };
        let bytes = fs::read(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::file(
                path,
                "the cache entry has been deleted; the next start makes it again",
            ),
            _ => Error::file(path, error),
        })?;
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|error| damaged(&error))?;
        let field = |name| header.metadata().as_ref()?.get(name);
        let tensor = SafeTensors::deserialize(&bytes).and_then(|file| file.tensor(self.name));
        let data = tensor.map_err(|error| damaged(&error))?.data();
        // The first entries had no checksum.
        if field(CHECKSUM).is_some_and(|stored| *stored != checksum(data, field(FACTS))) {
            return Err(damaged(&"its checksum does not match"));
        }
        let facts = field(FACTS).and_then(|facts| serde_json::from_str(facts).ok());
        let start = data.as_ptr().addr() - bytes.as_ptr().addr();
        Ok(Entry {
            data: start..start + data.len(),
            file: bytes,
            dtype: self.dtype,
            facts,
        })
    }
}

/// An entry whose checksum holds. Every start reads all of them, and needs the values of none.
pub(crate) struct Entry {
    file: Vec<u8>,
    data: Range<usize>,
    dtype: Dtype,
    /// Those of its clip, if decoding was checked for damage.
    pub facts: Option<Facts>,
}

impl Entry {
    /// The number of values.
    pub fn count(&self) -> usize {
        8 * self.data.len() / self.dtype.bitsize()
    }

    pub fn values(&self) -> Vec<f32> {
        let data = &self.file[self.data.clone()];
        match self.dtype {
            Dtype::F16 => {
                let halves = data.as_chunks().0.iter().copied();
                // A whole slice is converted with vector instructions.
                Vec::from_iter(halves.map(f16::from_le_bytes)).to_f32_vec()
            }
            _ => data
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(f32::from_le_bytes)
                .collect(),
        }
    }
}
