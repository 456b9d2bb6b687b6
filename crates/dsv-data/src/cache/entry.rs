//! One file of the cache: a single tensor in safetensors.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::Error;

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
        let folder = root.join(format!("{}s-v{}", self.name, self.version));
        folder
            .join(&key[..2])
            .join(format!("{}.safetensors", &key[2..32]))
    }

    /// Whether the file is as long as its header and `count` values together.
    pub fn is_whole(&self, path: &Path, count: usize) -> bool {
        let lengths = || {
            let (mut file, mut header) = (File::open(path)?, [0; 8]);
            file.read_exact(&mut header)?;
            io::Result::Ok((u64::from_le_bytes(header), file.metadata()?.len()))
        };
        let rest = 8 + self.dtype.bitsize() / 8 * count;
        lengths().is_ok_and(|(header, all)| header.checked_add(rest as u64) == Some(all))
    }

    pub fn write(
        &self,
        path: &Path,
        values: &[f32],
        shape: &[usize],
        encoder: String,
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
        let metadata = HashMap::from([
            ("format".to_owned(), format!("dsv-{}", self.name)),
            ("version".to_owned(), self.version.to_string()),
            ("encoder".to_owned(), encoder),
        ]);
        let file = TensorView::new(self.dtype, shape.to_vec(), &bytes)
            .and_then(|view| safetensors::serialize([(self.name, view)], Some(metadata)))
            .map_err(|error| Error::Encoder(error.to_string()))?;
        dsv_common::write_atomically(path, |partial| fs::write(partial, file))
            .map_err(|error| Error::file(path, error.to_string()))
    }

    pub fn read(&self, path: &Path) -> Result<Vec<f32>, Error> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::file(
                path,
                format!("damaged cache entry ({cause}); delete it and run again"),
            )
        };
        let bytes = fs::read(path).map_err(|error| damaged(&error))?;
        let tensor = SafeTensors::deserialize(&bytes).and_then(|file| file.tensor(self.name));
        let data = tensor.map_err(|error| damaged(&error))?.data();
        Ok(match self.dtype {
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
        })
    }
}
