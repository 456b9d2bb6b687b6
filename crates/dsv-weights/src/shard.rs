//! One safetensors file. It is read, not mapped: a file that shrinks is then an error and no crash.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use half::{bf16, f16};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::Error;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

#[derive(Debug)]
pub(crate) struct Shard {
    pub header: Metadata,
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let failed = Error::io(path);
        let damaged = |problem: String| {
            Error::malformed(
                path,
                format!("{problem}; delete it, and download or copy it again"),
            )
        };
        let mut file = File::open(path).map_err(&failed)?;
        let size = file.metadata().map_err(&failed)?.len();
        let truncated = |needed: String| {
            damaged(format!(
                "the file is truncated: it has {size} bytes of {needed}"
            ))
        };
        if size < 8 {
            return Err(truncated("at least 8".into()));
        }
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(&failed)?;
        if &length == b"version " {
            let problem = "this is a Git LFS pointer, not the weights; run `git lfs pull`";
            return Err(Error::malformed(path, problem));
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER {
            return Err(damaged("this is not a safetensors file".into()));
        }
        let data_start = 8 + length;
        if data_start > size {
            return Err(truncated(format!("at least {data_start}")));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).map_err(&failed)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(format!("the safetensors header is damaged ({error})")))?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(truncated(needed.to_string()));
        }
        if size > needed {
            return Err(damaged(format!(
                "the file has {size} bytes, but its header says {needed}"
            )));
        }
        Ok(Self {
            header,
            path: path.to_owned(),
            file: Mutex::new(file),
            data_start,
        })
    }

    /// The stored bytes in `range`, counted from the tensor's start.
    pub fn bytes(&self, tensor: &TensorInfo, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; range.len()];
        let start = self.data_start + (tensor.data_offsets.0 + range.start) as u64;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(Error::io(&self.path))?;
        Ok(bytes)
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
