//! A safetensors file that is written a tensor at a time, and ends in a checksum of all before it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::thread;

use burn::tensor::{DType, TensorData};
use crc32c::{Crc32cReader, Crc32cWriter};
use dsv_weights::Container;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The last tensor: one u32, a CRC-32C.
const CHECKSUM: &str = "checksum";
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
    // One tensor is written while the next is fetched.
    thread::scope(|scope| {
        let (sender, receiver) = sync_channel::<TensorData>(1);
        let write = |data: TensorData| file.write_all(data.as_bytes());
        let writer = scope.spawn(|| receiver.into_iter().try_for_each(write));
        for entry in entries {
            if sender.send((entry.fetch)()?).is_err() {
                break;
            }
        }
        drop(sender);
        writer.join().expect("writing does not panic")
    })?;
    file.write_all(&file.crc32c().to_le_bytes())?;
    file.flush()
}

/// A file that was whole when it was opened. Tensors are read as they are asked for.
pub(crate) struct TensorFile(Container);

impl TensorFile {
    /// Reads all of `file`. An error says how it is damaged.
    pub fn verify(mut file: File) -> io::Result<Self> {
        let container = Container::open(file.try_clone()?).map_err(io::Error::other)?;
        let len = file.metadata()?.len().saturating_sub(4);
        file.rewind()?;
        let mut body = BufReader::with_capacity(BUFFER, Crc32cReader::new((&file).take(len)));
        io::copy(&mut body, &mut io::sink())?;
        let (computed, mut stored) = (body.get_ref().crc32c(), [0; 4]);
        file.read_exact(&mut stored)?;
        if computed != u32::from_le_bytes(stored) {
            return Err(io::Error::other("its checksum does not match"));
        }
        Ok(Self(container))
    }

    pub fn field(&self, name: &str) -> Option<&String> {
        self.0.header.metadata().as_ref()?.get(name)
    }

    /// The names that start with `prefix`, without it.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        let names = self.0.header.offset_keys().into_iter();
        names
            .filter_map(|name| Some(name.strip_prefix(prefix)?.to_owned()))
            .collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.header.info(name).is_some()
    }

    pub fn tensor(&self, name: &str) -> io::Result<TensorData> {
        let info = self
            .0
            .header
            .info(name)
            .filter(|info| info.dtype == Dtype::F32);
        let info = info.ok_or_else(|| io::Error::other("there is no such f32 tensor"))?;
        let (start, end) = info.data_offsets;
        let bytes = self.0.bytes(info, 0..end - start)?;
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
