//! One file of a model's weights: its values in f32, and errors that name it.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::tensor::{Dtype, TensorInfo};

use crate::{Container, Error, Flaw};

#[derive(Debug)]
pub(crate) struct Shard {
    pub file: Container,
    path: PathBuf,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::io(path))?;
        let file = Container::open(file).map_err(|flaw| match flaw {
            Flaw::Pointer => Error::malformed(path, flaw),
            Flaw::Damaged(problem) => Error::malformed(
                path,
                format!("{problem}; delete it, and download or copy it again"),
            ),
            Flaw::Io(cause) => Error::io(path)(cause),
        })?;
        Ok(Self {
            file,
            path: path.to_owned(),
        })
    }

    /// The stored bytes in `range`, counted from the tensor's start.
    pub fn bytes(&self, tensor: &TensorInfo, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let bytes = self.file.bytes(tensor, range);
        bytes.map_err(Error::io(&self.path))
    }

    /// The tensor's values in `range`.
    pub fn values(
        &self,
        name: &str,
        tensor: &TensorInfo,
        range: Range<usize>,
    ) -> Result<Vec<f32>, Error> {
        let bytes = |width: usize| self.bytes(tensor, range.start * width..range.end * width);
        match tensor.dtype {
            Dtype::F32 => Ok(convert(&bytes(4)?, f32::from_le_bytes)),
            Dtype::F16 => Ok(convert(&bytes(2)?, |value| {
                f16::from_le_bytes(value).to_f32()
            })),
            Dtype::BF16 => Ok(convert(&bytes(2)?, |value| {
                bf16::from_le_bytes(value).to_f32()
            })),
            other => Err(Error::malformed(
                &self.path,
                format!("{name} is stored as {other}; use weights in F32, F16 or BF16"),
            )),
        }
    }
}

fn convert<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| value(bytes))
        .collect()
}
