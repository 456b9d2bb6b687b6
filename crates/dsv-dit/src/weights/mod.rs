//! Fills and reads the model's parameters, under diffusers' names and in its layouts.

mod init;
mod lora;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, Tensor, TensorData};
use rayon::prelude::*;
use std::collections::BTreeMap;

use crate::{Dit, DitConfig, Error, PATCH};
use init::initial_values;

/// Parts of a path through the modules, and what diffusers calls them.
const RENAMES: [(&str, &str); 8] = [
    ("embedding.patch_embedding", "patch_embedding"),
    ("embedding.t", "condition_embedder.t"),
    ("head.", ""),
    ("to_out", "to_out.0"),
    ("ffn.linear_1", "ffn.net.0.proj"),
    ("ffn.linear_2", "ffn.net.2"),
    ("weight.lora.a", "lora_A.weight"),
    ("weight.lora.b", "lora_B.weight"),
];

/// One parameter, as the model holds it and as diffusers stores it.
#[derive(Clone, Debug)]
struct Slot {
    name: String,
    shape: Vec<usize>,
    trains: bool,
}

impl Slot {
    fn stored_shape(&self) -> Vec<usize> {
        match self.shape[..] {
            [inputs, outputs] if self.is_convolution() => {
                vec![outputs, inputs / (PATCH * PATCH), 1, PATCH, PATCH]
            }
            [inputs, outputs] => vec![outputs, inputs],
            _ => self.shape.clone(),
        }
    }

    fn is_convolution(&self) -> bool {
        self.name == "patch_embedding.weight"
    }

    /// For each input of a matrix, its place in the stored row. A token keeps its channels last,
    /// and a PyTorch convolution has them first.
    fn stored_inputs(&self, inputs: usize) -> Vec<usize> {
        let cells = if self.is_convolution() {
            PATCH * PATCH
        } else {
            1
        };
        let channels = inputs / cells;
        (0..inputs)
            .map(|input| input % channels * cells + input / channels)
            .collect()
    }

    /// Burn keeps a matrix as `[inputs, outputs]`, and PyTorch the other way round.
    fn pack(&self, values: Vec<f32>) -> TensorData {
        let [inputs, outputs] = self.shape[..] else {
            return TensorData::new(values, self.stored_shape());
        };
        let (places, mut stored) = (self.stored_inputs(inputs), vec![0.0; values.len()]);
        let rows = stored.par_chunks_mut(inputs).enumerate();
        rows.for_each(|(output, row)| {
            for (input, &place) in places.iter().enumerate() {
                row[place] = values[input * outputs + output];
            }
        });
        TensorData::new(stored, self.stored_shape())
    }

    /// Undoes [`pack`](Self::pack) on what a caller has read.
    fn unpack(&self, data: Result<TensorData, String>) -> Result<Vec<f32>, Error> {
        let fail = |problem| Error::Parameter {
            name: self.name.clone(),
            problem,
        };
        let data = data.map_err(fail)?;
        let (found, needed) = (data.shape().to_vec(), self.stored_shape());
        if found != needed {
            return Err(fail(format!(
                "its shape is {found:?}, but the model needs {needed:?}"
            )));
        }
        let stored: Vec<f32> = data
            .try_into_vec_as()
            .map_err(|error| fail(error.to_string()))?;
        let [inputs, outputs] = self.shape[..] else {
            return Ok(stored);
        };
        let mut values = vec![0.0; stored.len()];
        let rows = values
            .par_chunks_mut(outputs)
            .zip(self.stored_inputs(inputs));
        rows.for_each(|(row, place)| {
            for (output, value) in row.iter_mut().enumerate() {
                *value = stored[output * inputs + place];
            }
        });
        Ok(values)
    }
}

type Reader = Box<dyn FnOnce() -> Result<Vec<f32>, Error>>;

/// A parameter that stays on its device until it is read.
pub struct Weight {
    slot: Slot,
    reader: Reader,
}

impl Weight {
    /// Its name in diffusers; an adapter's is PEFT's.
    pub fn name(&self) -> &str {
        &self.slot.name
    }

    /// Its shape in diffusers.
    pub fn shape(&self) -> Vec<usize> {
        self.slot.stored_shape()
    }

    /// False for a parameter that LoRA has frozen.
    pub fn trains(&self) -> bool {
        self.slot.trains
    }

    /// What [`Dit::random`] would fill it with, in the model's own layout.
    pub fn initial_values(&self, config: &DitConfig, seed: u64) -> Vec<f32> {
        initial_values(&self.slot.name, &self.slot.shape, config, seed)
    }

    /// What [`Dit::load`] would fill it with, in the model's own layout, had it read `stored`.
    pub fn values_from(&self, stored: Result<TensorData, String>) -> Result<Vec<f32>, Error> {
        self.slot.unpack(stored)
    }

    /// Copies it to the host, in f32 and in diffusers' layout.
    pub fn read(self) -> Result<TensorData, Error> {
        Ok(self.slot.pack((self.reader)()?))
    }
}

/// Visits each parameter. Values that `visit` returns replace it.
struct Walk<F> {
    path: Vec<String>,
    visit: F,
    failure: Option<Error>,
}

impl<F: FnMut(&Slot, Reader) -> Result<Option<Vec<f32>>, Error>> ModuleMapper for Walk<F> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.failure.is_some() {
            return param;
        }
        let name = RENAMES
            .iter()
            .fold(self.path.join("."), |name, (from, to)| {
                name.replace(from, to)
            });
        let slot = Slot {
            name,
            shape: param.lazy_shape().dims::<D>().to_vec(),
            // Burn shows that a parameter is frozen only under autodiff.
            trains: !param.is_initialized() || param.valid().train().is_require_grad(),
        };
        let held = param.clone();
        let reader = move || {
            held.val()
                .try_into_vec_as()
                .map_err(|error| Error::Device(error.to_string()))
        };
        match (self.visit)(&slot, Box::new(reader)) {
            Ok(Some(values)) => {
                return Param::from_data(TensorData::new(values, slot.shape), &param.lazy_device());
            }
            Ok(None) => {}
            Err(error) => self.failure = Some(error),
        }
        param
    }
}

impl Dit {
    fn walk(
        self,
        visit: impl FnMut(&Slot, Reader) -> Result<Option<Vec<f32>>, Error>,
    ) -> Result<Self, Error> {
        let mut walk = Walk {
            path: Vec::new(),
            visit,
            failure: None,
        };
        let model = self.map(&mut walk);
        walk.failure.map_or(Ok(model), Err)
    }

    /// A model to train from scratch. Each parameter depends on the seed and its own name alone.
    pub fn random(config: &DitConfig, seed: u64, device: &Device) -> Result<Self, Error> {
        Self::skeleton(config, device)?
            .walk(|slot, _| Ok(Some(initial_values(&slot.name, &slot.shape, config, seed))))
    }

    /// A model whose parameters `read` gives, by their names in diffusers and in its layouts.
    pub fn load(
        config: &DitConfig,
        device: &Device,
        read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Self, Error> {
        Self::skeleton(config, device)?.reload(read)
    }

    /// Replaces the parameters that train, which with LoRA are the adapters, by what `read` gives.
    pub fn reload(
        self,
        mut read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Self, Error> {
        self.walk(|slot, _| {
            let values = slot.trains.then(|| slot.unpack(read(&slot.name)));
            values.transpose()
        })
    }

    /// Every parameter, for a caller that wants only one on the host at a time.
    pub fn lazy_weights(&self) -> Result<Vec<Weight>, Error> {
        let mut weights = Vec::new();
        self.clone().walk(|slot, reader| {
            let slot = slot.clone();
            weights.push(Weight { slot, reader });
            Ok(None)
        })?;
        Ok(weights)
    }

    /// The name and the shape of each parameter that [`load`](Self::load) asks for.
    pub fn weight_shapes(config: &DitConfig) -> Result<BTreeMap<String, Vec<usize>>, Error> {
        let weights = Self::skeleton(config, &Device::flex())?.lazy_weights()?;
        let shape = |weight: &Weight| (weight.name().to_owned(), weight.shape());
        Ok(weights.iter().map(shape).collect())
    }

    /// Every parameter in f32, as [`load`](Self::load) takes it.
    pub fn weights(&self) -> Result<Vec<(String, TensorData)>, Error> {
        let read = |weight: Weight| Ok((weight.name().to_owned(), weight.read()?));
        self.lazy_weights()?.into_iter().map(read).collect()
    }
}
