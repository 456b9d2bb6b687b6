//! Hands tensors to a model's constructor. The same constructor checks the files and loads them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};
use dsv_weights::{Place, Precision, Weights};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{on_gpu, rounded_dtype, upload};
use crate::Error;

pub(crate) fn unsupported(place: &Place, problem: impl Display) -> Error {
    Error::Invalid(format!("cannot use {place}: {problem}"))
}

pub(crate) fn parse_config<T: DeserializeOwned>(place: &Place, config: &Value) -> Result<T, Error> {
    T::deserialize(config)
        .map_err(|error| unsupported(place, format!("in its config.json, {error}")))
}

/// A model's id, from all that its output depends on. Raise the version when the code changes an output.
pub(crate) fn identify(family: &str, contents: &impl Serialize) -> String {
    let digest = blake3::hash(json!(contents).to_string().as_bytes());
    format!("{family}-v1 {}", &digest.to_hex()[..32])
}

#[derive(Clone, Copy)]
enum Mode<'a> {
    /// Notes each name and gives a placeholder of one value.
    Check(&'a RefCell<BTreeSet<String>>),
    Load(&'a Device),
}

/// The tensors whose names start with a prefix.
pub(crate) struct Loader<'a> {
    weights: &'a Weights,
    mode: Mode<'a>,
    prefix: String,
    /// Whether convolutions compute in bf16 on tensor cores.
    rounds: bool,
}

impl<'a> Loader<'a> {
    pub fn new(weights: &'a Weights, device: &'a Device) -> Self {
        Self {
            weights,
            mode: Mode::Load(device),
            prefix: String::new(),
            rounds: false,
        }
    }

    /// Makes sure, from the headers alone, that `build` finds all that it asks for and leaves only
    /// what is `ignored`. Returns the fingerprint of the tensors it uses.
    pub fn check<M>(
        weights: &Weights,
        ignored: impl Fn(&str) -> bool,
        build: impl FnOnce(&Loader) -> Result<M, Error>,
    ) -> Result<String, Error> {
        let used = RefCell::default();
        build(&Loader {
            weights,
            mode: Mode::Check(&used),
            prefix: String::new(),
            rounds: false,
        })?;
        let used = used.into_inner();
        weights.refuse_extra(|name| used.contains(name) || ignored(name))?;
        Ok(weights.fingerprint(|name| used.contains(name))?)
    }

    pub fn at(&self, part: impl Display) -> Self {
        Self {
            prefix: format!("{}{part}.", self.prefix),
            ..*self
        }
    }

    /// The same tensors, for convolutions that may compute in bf16.
    pub fn rounded(&self) -> Self {
        Self {
            prefix: self.prefix.clone(),
            rounds: true,
            ..*self
        }
    }

    /// The GPU that is loaded onto, if it is one, and the type of convolutions there.
    pub fn gpu(&self) -> Option<(&Device, DType)> {
        match self.mode {
            Mode::Load(device) if self.rounds && on_gpu(device) => {
                Some((device, rounded_dtype(device)))
            }
            Mode::Load(device) if on_gpu(device) => Some((device, DType::F32)),
            _ => None,
        }
    }

    /// The files, for a model that reads its parts later, as it needs them. `None` in a check.
    pub fn files(&self) -> Option<&Weights> {
        matches!(self.mode, Mode::Load(_)).then_some(self.weights)
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.contains(&self.full(name))
    }

    /// The tensor stored with the shape `stored`, reshaped.
    pub fn tensor<const D: usize>(
        &self,
        name: &str,
        stored: &[usize],
        shape: [usize; D],
    ) -> Result<Tensor<D>, Error> {
        let name = self.claim(name, stored)?;
        let Mode::Load(device) = self.mode else {
            return Ok(Tensor::zeros([1; D], &Device::flex()));
        };
        Ok(match self.upload_as_stored(&name, device) {
            Some(stored) => stored.cast(DType::F32).reshape(shape),
            None => upload(self.weights.read(&name)?.values, shape, device),
        })
    }

    /// From the file straight into the pinned memory that a GPU reads, if that has the stored type.
    fn upload_as_stored(&self, name: &str, device: &Device) -> Option<Tensor<1>> {
        let (precision, path, place) = self.weights.locate(name)?;
        let dtype = match precision {
            Precision::F32 if on_gpu(device) => DType::F32,
            Precision::Bf16 if rounded_dtype(device) == DType::BF16 => DType::BF16,
            _ => return None,
        };
        let bytes = Bytes::from_file(path, place.end - place.start, place.start);
        let count = bytes.len() / dtype.size();
        let mut data = TensorData::from_bytes(bytes, [count], dtype);
        device.staging([&mut data].into_iter());
        Some(Tensor::from_data(data, (device, dtype)))
    }

    /// The values of the tensor stored with the shape `stored`.
    #[cfg(feature = "kernels")]
    pub fn values(&self, name: &str, stored: &[usize]) -> Result<Vec<f32>, Error> {
        Ok(self.weights.read(&self.claim(name, stored)?)?.values)
    }

    /// An embedding table, which stays on disk.
    pub fn table(&self, name: &str, shape: [usize; 2]) -> Result<Table, Error> {
        Ok(Table {
            name: self.claim(name, &shape)?,
            weights: self.weights.clone(),
        })
    }

    fn claim(&self, name: &str, shape: &[usize]) -> Result<String, Error> {
        let name = self.full(name);
        self.weights.require(&name, shape)?;
        if let Mode::Check(used) = self.mode {
            used.borrow_mut().insert(name.clone());
        }
        Ok(name)
    }

    fn full(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

pub(crate) struct Table {
    weights: Weights,
    name: String,
}

impl Table {
    /// `[1, rows, width]`.
    pub fn look_up(&self, rows: &[usize], device: &Device) -> Result<Tensor<3>, Error> {
        let array = self.weights.read_rows(&self.name, rows)?;
        Ok(upload(
            array.values,
            [1, rows.len(), array.shape[1]],
            device,
        ))
    }
}
