//! Fills and reads the model's parameters, under diffusers' names and in its layouts.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, Tensor, TensorData};
use rayon::prelude::*;

use crate::init::initial_values;
use crate::{Dit, DitConfig, Error, PATCH};

/// Parts of a path through the modules, and what diffusers calls them.
const RENAMES: [(&str, &str); 6] = [
    ("embedding.patch_embedding", "patch_embedding"),
    ("embedding.t", "condition_embedder.t"),
    ("head.", ""),
    ("to_out", "to_out.0"),
    ("ffn.linear_1", "ffn.net.0.proj"),
    ("ffn.linear_2", "ffn.net.2"),
];

/// One parameter, as the model holds it and as diffusers stores it.
struct Slot {
    name: String,
    shape: Vec<usize>,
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

    /// Where the model's value `at` lies in the stored array. Burn keeps a matrix as `[inputs,
    /// outputs]`, and a token keeps its channels last; PyTorch has both the other way round.
    fn stored_index(&self, convolution: bool, at: usize) -> usize {
        let [inputs, outputs] = self.shape[..] else {
            return at;
        };
        let (input, channels) = (at / outputs, inputs / (PATCH * PATCH));
        let input = if convolution {
            input % channels * PATCH * PATCH + input / channels
        } else {
            input
        };
        at % outputs * inputs + input
    }
}

/// Visits each parameter with a way to read it. Values that `visit` returns replace it.
struct Walk<F> {
    path: Vec<String>,
    visit: F,
    failure: Option<Error>,
}

type Current<'a> = &'a dyn Fn() -> Result<Vec<f32>, Error>;

impl<F: FnMut(&Slot, Current) -> Result<Option<Vec<f32>>, Error>> ModuleMapper for Walk<F> {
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
        };
        let current = || {
            param
                .val()
                .try_into_vec_as()
                .map_err(|error| Error::Device(error.to_string()))
        };
        match (self.visit)(&slot, &current) {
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
        visit: impl FnMut(&Slot, Current) -> Result<Option<Vec<f32>>, Error>,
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
        mut read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Self, Error> {
        Self::skeleton(config, device)?.walk(|slot, _| {
            let fail = |problem| Error::Parameter {
                name: slot.name.clone(),
                problem,
            };
            let data = read(&slot.name).map_err(fail)?;
            let (found, needed) = (data.shape().to_vec(), slot.stored_shape());
            if found != needed {
                return Err(fail(format!(
                    "its shape is {found:?}, but the model needs {needed:?}"
                )));
            }
            let stored: Vec<f32> = data
                .try_into_vec_as()
                .map_err(|error| fail(error.to_string()))?;
            let (indices, convolution) = ((0..stored.len()).into_par_iter(), slot.is_convolution());
            Ok(Some(
                indices
                    .map(|at| stored[slot.stored_index(convolution, at)])
                    .collect(),
            ))
        })
    }

    /// Every parameter in f32, as [`load`](Self::load) takes it.
    pub fn weights(&self) -> Result<Vec<(String, TensorData)>, Error> {
        let mut weights = Vec::new();
        self.clone().walk(|slot, current| {
            let (values, convolution) = (current()?, slot.is_convolution());
            let mut stored = vec![0.0; values.len()];
            for (at, value) in values.into_iter().enumerate() {
                stored[slot.stored_index(convolution, at)] = value;
            }
            weights.push((
                slot.name.clone(),
                TensorData::new(stored, slot.stored_shape()),
            ));
            Ok(None)
        })?;
        Ok(weights)
    }
}
