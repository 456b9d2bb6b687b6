//! One safetensors file with all that a run needs to go on. `docs/formats.md` gives its layout.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device, TensorData};
use dsv_attention::{Snapshot, SparseAttention};
use dsv_dit::{Dit, DitConfig};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::optimizer::AdamW;

const FORMAT: &str = "dsv-checkpoint";
const VERSION: u32 = 1;
/// The limit of the safetensors format.
const MAX_HEADER: u64 = 100_000_000;
const MODEL: &str = "model.";
const MEAN: &str = "optimizer.mean.";
const SQUARE: &str = "optimizer.square.";
const ATTENTION: &str = "attention.";

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Steps done.
    pub step: u64,
    /// A hash of the ids and captions of the training clips.
    pub clips: u64,
}

pub(crate) fn save(
    path: &Path,
    progress: Progress,
    model: &Dit,
    optimizer: &AdamW<Dit>,
    attention: &SparseAttention,
) -> Result<(), Error> {
    let snapshot = attention.snapshot();
    let mut tensors = Vec::new();
    for (prefix, part) in [
        (MODEL, model.weights()?),
        (MEAN, optimizer.mean.weights()?),
        (SQUARE, optimizer.square.weights()?),
        (ATTENTION, snapshot.tensors.into_iter().collect()),
    ] {
        tensors.extend(
            part.into_iter()
                .map(|(name, data)| (format!("{prefix}{name}"), data)),
        );
    }
    let write = |partial: &Path| {
        let metadata = HashMap::from([
            ("format".to_owned(), FORMAT.to_owned()),
            ("version".to_owned(), VERSION.to_string()),
            ("progress".to_owned(), serde_json::to_string(&progress)?),
            (
                "attention".to_owned(),
                serde_json::to_string(&snapshot.state)?,
            ),
        ]);
        let mut views = Vec::new();
        for (name, data) in &tensors {
            let view = TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes());
            views.push((name, view.map_err(io::Error::other)?));
        }
        // The library makes its file private; a checkpoint should be as readable as any other file.
        let permissions = File::create(partial)?.metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(metadata), partial).map_err(io::Error::other)?;
        fs::set_permissions(partial, permissions)
    };
    Ok(dsv_data::write_atomically(path, write)?)
}

/// An open checkpoint. Tensors are read as they are asked for, so sampling skips the optimiser's.
pub(crate) struct Checkpoint {
    pub progress: Progress,
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::file(
        path,
        format!("damaged checkpoint ({cause}); move it away to use the one before it"),
    )
}

fn read_header(mut file: &File) -> io::Result<(Metadata, u64)> {
    let mut len = [0; 8];
    file.read_exact(&mut len)?;
    let mut text = Vec::new();
    file.take(u64::from_le_bytes(len).min(MAX_HEADER))
        .read_to_end(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text)?;
    let data_start = (len.len() + text.len()) as u64;
    if data_start.checked_add(header.data_len() as u64) != Some(file.metadata()?.len()) {
        return Err(io::Error::other("it is not as long as its header says"));
    }
    Ok((header, data_start))
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::io(path))?;
        let (header, data_start) = read_header(&file).map_err(|error| damaged(path, error))?;
        let mut checkpoint = Self {
            progress: Progress::default(),
            path: path.to_owned(),
            file,
            header,
            data_start,
        };
        let version: u32 = checkpoint.field("version")?;
        if version > VERSION {
            return Err(Error::file(
                path,
                format!("written in checkpoint version {version}; use a newer dsv"),
            ));
        }
        checkpoint.progress = checkpoint.field("progress")?;
        Ok(checkpoint)
    }

    fn field<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        let text = self
            .header
            .metadata()
            .as_ref()
            .and_then(|fields| fields.get(name));
        let text = text.ok_or_else(|| damaged(&self.path, format!("it has no `{name}`")))?;
        serde_json::from_str(text)
            .map_err(|error| damaged(&self.path, format!("`{name}`: {error}")))
    }

    fn tensor(&self, name: &str) -> io::Result<TensorData> {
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

    fn weights(&self, prefix: &str, config: &DitConfig, device: &Device) -> Result<Dit, Error> {
        let read = |name: &str| {
            self.tensor(&format!("{prefix}{name}"))
                .map_err(|error| error.to_string())
        };
        Dit::load(config, device, read).map_err(|error| Error::file(&self.path, error))
    }

    pub fn model(&self, config: &DitConfig, device: &Device) -> Result<Dit, Error> {
        self.weights(MODEL, config, device)
    }

    pub fn optimizer(&self, config: &DitConfig, device: &Device) -> Result<AdamW<Dit>, Error> {
        Ok(AdamW {
            mean: self.weights(MEAN, config, device)?,
            square: self.weights(SQUARE, config, device)?,
        })
    }

    pub fn attention(&self) -> Result<Snapshot, Error> {
        let mut tensors = std::collections::BTreeMap::new();
        for name in self.header.offset_keys() {
            if let Some(own) = name.strip_prefix(ATTENTION) {
                tensors.insert(
                    own.to_owned(),
                    self.tensor(&name)
                        .map_err(|error| damaged(&self.path, error))?,
                );
            }
        }
        Ok(Snapshot::new(self.field("attention")?, tensors))
    }
}
