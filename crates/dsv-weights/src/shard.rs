//! One file of a model's weights: its values in f32, and errors that name it.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::f16;
use safetensors::tensor::{Dtype, TensorInfo};

use crate::{Container, Error, Flaw};

#[derive(Debug)]
pub(crate) struct Shard {
    pub file: Container,
    pub path: PathBuf,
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

    /// The stored elements in `range`, whose type has the size of `T`.
    pub fn elements<T: Pod>(
        &self,
        tensor: &TensorInfo,
        range: Range<usize>,
    ) -> Result<Vec<T>, Error> {
        let mut elements = vec![T::zeroed(); range.len()];
        let bytes = bytemuck::cast_slice_mut(&mut elements);
        let filled = self.file.fill(tensor, range.start * size_of::<T>(), bytes);
        filled.map_err(Error::io(&self.path))?;
        if cfg!(target_endian = "big") {
            bytes.chunks_mut(size_of::<T>()).for_each(<[u8]>::reverse);
        }
        Ok(elements)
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
            Dtype::F32 => self.elements(tensor, range),
            Dtype::F16 => Ok(convert(&bytes(2)?, |value| {
                f16::from_le_bytes(value).to_f32()
            })),
            Dtype::BF16 => Ok(convert(&bytes(2)?, |[low, high]| {
                f32::from_le_bytes([0, 0, low, high])
            })),
            Dtype::F8_E4M3 => Ok(look_up(&bytes(1)?, |bits| F8E4M3::from_bits(bits).to_f32())),
            Dtype::F8_E5M2 => Ok(look_up(&bytes(1)?, |bits| F8E5M2::from_bits(bits).to_f32())),
            other => Err(Error::malformed(
                &self.path,
                format!("{name} is stored as {other}; use weights in F32, F16, BF16 or FP8"),
            )),
        }
    }

    /// A tensor of one value, which may be an integer.
    pub fn scalar(&self, name: &str, tensor: &TensorInfo) -> Result<f32, Error> {
        if tensor.shape.iter().product::<usize>() != 1 {
            let problem = format!(
                "{name} has shape {:?}, and only one value is supported",
                tensor.shape
            );
            return Err(Error::malformed(&self.path, problem));
        }
        let bytes = || self.bytes(tensor, 0..tensor.dtype.bitsize() / 8);
        Ok(match tensor.dtype {
            Dtype::I64 => convert(&bytes()?, |value| i64::from_le_bytes(value) as f32),
            Dtype::I32 => convert(&bytes()?, |value| i32::from_le_bytes(value) as f32),
            Dtype::F64 => convert(&bytes()?, |value| f64::from_le_bytes(value) as f32),
            _ => self.values(name, tensor, 0..1)?,
        }[0])
    }
}

fn look_up(bytes: &[u8], value: impl Fn(u8) -> f32) -> Vec<f32> {
    let table: [f32; 256] = std::array::from_fn(|bits| value(bits as u8));
    bytes.iter().map(|&bits| table[usize::from(bits)]).collect()
}

fn convert<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| value(bytes))
        .collect()
}
