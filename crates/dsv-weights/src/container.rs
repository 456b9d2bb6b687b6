//! The layout of a safetensors file. It is read, not mapped: a file that shrinks is then an error and
//! no crash.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::thread;

use safetensors::tensor::{Metadata, TensorInfo};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
/// A long range is read by several threads, each of which gets at least so many bytes.
const READERS: usize = 8;
const SHORTEST_PART: usize = 2 << 20;

/// Why a file is no [`Container`]. The caller knows its name, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// A checkout without Git LFS has a line of text in its place.
    #[error("this is a Git LFS pointer, not the weights; run `git lfs pull`")]
    Pointer,
    /// Its header is unreadable, or disagrees with its length.
    #[error("{0}")]
    Damaged(String),
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An open file that was as long as its header says.
#[derive(Debug)]
pub struct Container {
    /// Each tensor's type, shape and place, and the text fields.
    pub header: Metadata,
    file: File,
    data_start: u64,
}

impl Container {
    /// Reads the header alone, from a `file` that is at its start.
    pub fn open(mut file: File) -> Result<Self, Flaw> {
        let size = file.metadata()?.len();
        let truncated = |needed: String| {
            Flaw::Damaged(format!(
                "the file is truncated: it has {size} bytes of {needed}"
            ))
        };
        if size < 8 {
            return Err(truncated("at least 8".into()));
        }
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        if &length == b"version " {
            return Err(Flaw::Pointer);
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER {
            return Err(Flaw::Damaged("this is not a safetensors file".into()));
        }
        let data_start = 8 + length;
        if data_start > size {
            return Err(truncated(format!("at least {data_start}")));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| {
            Flaw::Damaged(format!("the safetensors header is damaged ({error})"))
        })?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(truncated(needed.to_string()));
        }
        if size > needed {
            return Err(Flaw::Damaged(format!(
                "the file has {size} bytes, but its header says {needed}"
            )));
        }
        Ok(Self {
            header,
            file,
            data_start,
        })
    }

    /// The stored bytes in `range`, counted from the tensor's start.
    pub fn bytes(&self, tensor: &TensorInfo, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.fill(tensor, range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// The tensor's bytes, counted from the file's start.
    pub(crate) fn place(&self, tensor: &TensorInfo) -> Range<u64> {
        let (start, end) = tensor.data_offsets;
        self.data_start + start as u64..self.data_start + end as u64
    }

    /// Fills `bytes` with the tensor's, from its `first` on. The threads are not Rayon's, whose
    /// workers may all be waiting for the caller.
    pub(crate) fn fill(
        &self,
        tensor: &TensorInfo,
        first: usize,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let start = self.place(tensor).start + first as u64;
        let part = bytes.len().div_ceil(READERS).max(SHORTEST_PART);
        if bytes.len() <= part {
            return read_at(&self.file, bytes, start);
        }
        thread::scope(|scope| {
            let parts = bytes.chunks_mut(part).zip((start..).step_by(part));
            let readers = parts.map(|(bytes, at)| {
                thread::Builder::new().spawn_scoped(scope, move || read_at(&self.file, bytes, at))
            });
            let mut readers = Vec::from_iter(readers).into_iter();
            readers.try_for_each(|reader| reader?.join().expect("reading does not panic"))
        })
    }
}

#[cfg(unix)]
fn read_at(file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, start)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(start))?;
    file.read_exact(bytes)
}
