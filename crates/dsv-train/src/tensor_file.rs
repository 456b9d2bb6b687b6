//! A safetensors file that is written a tensor at a time, and ends in a checksum of all before it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use burn::tensor::{DType, TensorData};
use crc32c::{Crc32cReader, Crc32cWriter};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The last tensor: one u32, a CRC-32C.
const CHECKSUM: &str = "checksum";
/// The limit of the safetensors format.
const MAX_HEADER: u64 = 100_000_000;
const BUFFER: usize = 1 << 20;

/// An f32 tensor that is fetched when its turn comes.
pub(crate) struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub fetch: Box<dyn FnOnce() -> io::Result<TensorData>>,
}

impl Entry {
    /// For a tensor that is on the host already.
    pub fn of(name: String, data: TensorData) -> Self {
        Self {
            name,
            shape: data.shape().to_vec(),
            fetch: Box::new(|| Ok(data)),
        }
    }
}

pub(crate) fn write(
    path: &Path,
    fields: HashMap<String, String>,
    entries: Vec<Entry>,
) -> io::Result<()> {
    let mut end = 0;
    let mut place = |name: &str, dtype, shape: &[usize]| {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        let info = TensorInfo {
            dtype,
            shape: shape.to_vec(),
            data_offsets: (start, end),
        };
        (name.to_owned(), info)
    };
    let mut places: Vec<_> = entries
        .iter()
        .map(|entry| place(&entry.name, Dtype::F32, &entry.shape))
        .collect();
    places.push(place(CHECKSUM, Dtype::U32, &[1]));
    let header = Metadata::new(Some(fields), places).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = Crc32cWriter::new(BufWriter::with_capacity(BUFFER, File::create(path)?));
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for entry in entries {
        file.write_all((entry.fetch)()?.as_bytes())?;
    }
    file.write_all(&file.crc32c().to_le_bytes())?;
    file.flush()
}

/// A file that was whole when it was opened. Tensors are read as they are asked for.
pub(crate) struct TensorFile {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    /// Reads all of `file`. An error says how it is damaged.
    pub fn verify(mut file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        let (mut header_len, mut text) = ([0; 8], Vec::new());
        let unreadable = || io::Error::other("its header is unreadable");
        file.read_exact(&mut header_len).map_err(|_| unreadable())?;
        let header_len = u64::from_le_bytes(header_len).min(MAX_HEADER);
        (&file).take(header_len).read_to_end(&mut text)?;
        let header: Metadata = serde_json::from_slice(&text).map_err(|_| unreadable())?;
        let data_start = 8 + header_len;
        if data_start.checked_add(header.data_len() as u64) != Some(len) {
            return Err(io::Error::other("it is not as long as its header says"));
        }

        file.rewind()?;
        let mut body = BufReader::with_capacity(BUFFER, Crc32cReader::new((&file).take(len - 4)));
        io::copy(&mut body, &mut io::sink())?;
        let (computed, mut stored) = (body.get_ref().crc32c(), [0; 4]);
        file.read_exact(&mut stored)?;
        if computed != u32::from_le_bytes(stored) {
            return Err(io::Error::other("its checksum does not match"));
        }
        Ok(Self {
            file,
            header,
            data_start,
        })
    }

    pub fn field(&self, name: &str) -> Option<&String> {
        self.header.metadata().as_ref()?.get(name)
    }

    /// The names that start with `prefix`, without it.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        let names = self.header.offset_keys().into_iter();
        names
            .filter_map(|name| Some(name.strip_prefix(prefix)?.to_owned()))
            .collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    pub fn tensor(&self, name: &str) -> io::Result<TensorData> {
        let info = self
            .header
            .info(name)
            .filter(|info| info.dtype == Dtype::F32);
        let info = info.ok_or_else(|| io::Error::other("there is no such f32 tensor"))?;
        let ((start, end), mut file) = (info.data_offsets, &self.file);
        let mut bytes = vec![0; end - start];
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        file.read_exact(&mut bytes)?;
        TensorData::try_from_bytes_vec(bytes, info.shape.clone(), DType::F32)
            .map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let entry = Entry {
            name: "x".into(),
            shape: vec![2, 1],
            fetch: Box::new(|| Ok(TensorData::from([[1.5_f32], [-2.0]]))),
        };
        write(&path, [("a".into(), "1".into())].into(), vec![entry]).unwrap();
        let whole = fs::read(&path).unwrap();
        let theirs = safetensors::SafeTensors::deserialize(&whole).unwrap();
        let expected = [1.5_f32, -2.0].map(f32::to_le_bytes).concat();
        assert_eq!(theirs.tensor("x").unwrap().data(), expected);

        let open = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            TensorFile::verify(File::open(&path).unwrap())
        };
        let ours = open(&whole).unwrap().tensor("x").unwrap();
        assert_eq!(ours.as_bytes(), expected);
        for at in 0..whole.len() {
            assert!(open(&whole[..at]).is_err(), "cut at {at}");
            for bit in 0..8 {
                let mut flipped = whole.clone();
                flipped[at] ^= 1 << bit;
                assert!(open(&flipped).is_err(), "bit {bit} of byte {at}");
            }
        }
    }
}
