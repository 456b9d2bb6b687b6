//! A model's tensors by name, in one safetensors file or several.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::bf16;
use half::vec::HalfBitsVecExt;
use safetensors::tensor::{Dtype, TensorInfo};
use serde::Deserialize;

use crate::place::{is_plain, read_json};
use crate::shard::Shard;
use crate::{Error, Place, Precision, names};

/// ComfyUI's two names for what a layer's FP8 weight is multiplied by.
const SCALES: [&str; 2] = ["scale_weight", "weight_scale"];
/// Its other tensors about FP8, which matter only to products in FP8.
const FP8_NOTES: [&str; 4] = ["scaled_fp8", "scale_input", "input_scale", "comfy_quant"];
/// The fingerprint reads this many runs of this many bytes from each tensor.
const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 1024;

/// A tensor on the host, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// As many as the shape holds.
    pub values: Vec<f32>,
}

/// Open safetensors files. No values are held: each is read when it is asked for.
#[derive(Clone, Debug)]
pub struct Weights {
    model: String,
    tensors: BTreeMap<String, (Arc<Shard>, TensorInfo)>,
    /// What the stored values of some of them are multiplied by.
    scales: BTreeMap<String, f32>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// Opens one safetensors file of any name.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let shard = Arc::new(Shard::open(path)?);
        let tensors = shard.file.header.tensors().into_iter();
        Ok(Self {
            model: path.display().to_string(),
            tensors: tensors
                .map(|(name, info)| (name, (shard.clone(), info.clone())))
                .collect(),
            scales: BTreeMap::new(),
        })
    }

    pub(crate) fn in_place(place: &Place) -> Result<Self, Error> {
        let path = names::find(place)?;
        let model = place.to_string();
        if path.extension().is_none_or(|it| it != "json") {
            return Ok(Self {
                model,
                ..Self::open(&path)?
            });
        }
        let index = read_json::<Index>(&path)?.weight_map;
        let mut tensors = BTreeMap::new();
        for file in index.values().collect::<BTreeSet<_>>() {
            if !is_plain(file) {
                return Err(Error::malformed(
                    &path,
                    format!("the shard {file} is not a plain file name"),
                ));
            }
            tensors.append(&mut Self::open(&place.file(file)?)?.tensors);
        }
        match index.iter().find(|(name, _)| !tensors.contains_key(*name)) {
            Some((name, file)) => Err(Error::malformed(
                &path,
                format!("it puts {name} in {file}, which lacks it"),
            )),
            None => Ok(Self {
                model,
                tensors,
                scales: BTreeMap::new(),
            }),
        }
    }

    /// The same tensors under other names. The scales of ComfyUI's FP8 files are applied from now
    /// on, and are no longer listed.
    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Result<Self, Error> {
        let mut tensors = BTreeMap::new();
        let mut scales = BTreeMap::new();
        for (name, entry) in &self.tensors {
            let (layer, last) = name.rsplit_once('.').unwrap_or(("", name));
            if SCALES.contains(&last) {
                scales.insert(rename(&format!("{layer}.weight")), self.scalar(name)?);
            } else if !FP8_NOTES.contains(&last)
                && tensors.insert(rename(name), entry.clone()).is_some()
            {
                return Err(self.mismatch(format!("{name} is there under two names")));
            }
        }
        Ok(Self {
            tensors,
            scales,
            ..self
        })
    }

    /// A text field of the file's header; with several files, of the first tensor's.
    pub fn field(&self, name: &str) -> Option<&String> {
        let (shard, _) = self.tensors.values().next()?;
        shard.file.header.metadata().as_ref()?.get(name)
    }

    /// A tensor of one value, which may be an integer.
    pub fn scalar(&self, name: &str) -> Result<f32, Error> {
        let (shard, info) = self.entry(name)?;
        shard.scalar(name, info)
    }

    fn values(&self, name: &str, range: Range<usize>) -> Result<Vec<f32>, Error> {
        let (shard, info) = self.entry(name)?;
        let mut values = shard.values(name, info, range)?;
        if let Some(scale) = self.scales.get(name) {
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(values)
    }

    /// Every tensor's name, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Whether there is such a tensor.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A tensor's shape.
    pub fn shape(&self, name: &str) -> Result<&[usize], Error> {
        Ok(&self.entry(name)?.1.shape)
    }

    /// Fails unless the tensor exists, has this shape and is of a type that can be read.
    pub fn require(&self, name: &str, shape: &[usize]) -> Result<(), Error> {
        let (shard, info) = self.entry(name)?;
        if info.shape != shape {
            let found = &info.shape;
            return Err(self.mismatch(format!(
                "{name} has shape {found:?}, but should have {shape:?}"
            )));
        }
        shard.values(name, info, 0..0).map(drop)
    }

    /// Fails if there is a tensor that `known` does not accept.
    pub fn refuse_extra(&self, known: impl Fn(&str) -> bool) -> Result<(), Error> {
        let extra: Vec<_> = self.names().filter(|name| !known(name)).collect();
        match &extra[..] {
            [] => Ok(()),
            [name] => Err(self.mismatch(format!("{name} is left over"))),
            [name, rest @ ..] => {
                Err(self.mismatch(format!("{name} and {} more are left over", rest.len())))
            }
        }
    }

    /// A whole tensor, in f32.
    pub fn read(&self, name: &str) -> Result<Array, Error> {
        let shape = self.shape(name)?.to_vec();
        let values = self.values(name, 0..shape.iter().product())?;
        Ok(Array { shape, values })
    }

    /// A whole tensor as it is stored, if that is in bf16.
    pub fn read_bf16(&self, name: &str) -> Result<Option<Vec<bf16>>, Error> {
        let (shard, info) = self.entry(name)?;
        let Some((Precision::Bf16, ..)) = self.locate(name) else {
            return Ok(None);
        };
        let bits = shard.elements::<u16>(info, 0..info.shape.iter().product())?;
        Ok(Some(bits.reinterpret_into()))
    }

    /// The type, the file and the bytes of a tensor that is stored in f32 or bf16, for a caller that
    /// reads it straight into memory of its own.
    pub fn locate(&self, name: &str) -> Option<(Precision, &Path, Range<u64>)> {
        let (shard, info) = self.tensors.get(name)?;
        let precision = match info.dtype {
            _ if self.scales.contains_key(name) => return None,
            Dtype::F32 => Precision::F32,
            Dtype::BF16 => Precision::Bf16,
            _ => return None,
        };
        Some((precision, &shard.path, shard.file.place(info)))
    }

    /// Some rows of a matrix, so that a large embedding table never has to be in memory.
    pub fn read_rows(&self, name: &str, rows: &[usize]) -> Result<Array, Error> {
        let [height, width] = *self.shape(name)? else {
            return Err(self.mismatch(format!("{name} is not a matrix")));
        };
        let mut values = Vec::new();
        for &row in rows {
            if row >= height {
                return Err(
                    self.mismatch(format!("{name} has {height} rows, so none numbered {row}"))
                );
            }
            values.extend(self.values(name, row * width..(row + 1) * width)?);
        }
        Ok(Array {
            shape: vec![rows.len(), width],
            values,
        })
    }

    /// A digest of the tensors that `wanted` accepts, for cache keys: their names, types and shapes,
    /// and 16 KiB spread evenly over each. It does not depend on paths or sharding. Training changes
    /// it, but an edit to a few values of a large tensor may not.
    pub fn fingerprint(&self, wanted: impl Fn(&str) -> bool) -> Result<String, Error> {
        let mut digest = blake3::Hasher::new();
        for (name, (shard, info)) in self.tensors.iter().filter(|(name, _)| wanted(name)) {
            digest.update(format!("{name} {} {:?}\n", info.dtype, info.shape).as_bytes());
            if let Some(scale) = self.scales.get(name) {
                digest.update(&scale.to_le_bytes());
            }
            let size = info.data_offsets.1 - info.data_offsets.0;
            if size <= SAMPLES * SAMPLE_BYTES {
                digest.update(&shard.bytes(info, 0..size)?);
                continue;
            }
            for sample in 0..SAMPLES {
                let start = (size - SAMPLE_BYTES) * sample / (SAMPLES - 1);
                digest.update(&shard.bytes(info, start..start + SAMPLE_BYTES)?);
            }
        }
        Ok(digest.finalize().to_hex()[..32].to_owned())
    }

    fn entry(&self, name: &str) -> Result<&(Arc<Shard>, TensorInfo), Error> {
        self.tensors
            .get(name)
            .ok_or_else(|| self.mismatch(format!("{name} is missing")))
    }

    fn mismatch(&self, problem: String) -> Error {
        Error::Mismatch {
            model: self.model.clone(),
            problem,
        }
    }
}
