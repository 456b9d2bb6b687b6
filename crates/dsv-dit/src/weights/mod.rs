//! Fills and reads the model's parameters, under diffusers' names and in its layouts.

mod init;
mod lora;
mod slot;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Tensor, TensorData, bf16};
use std::collections::BTreeMap;
use std::slice::from_ref;

use crate::{BlockModel, Dit, DitConfig, Error};
pub(crate) use init::{initial_values, scaled_normal};
use slot::Slot;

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

pub(crate) fn diffusers_name(path: String) -> String {
    RENAMES
        .iter()
        .fold(path, |name, (from, to)| name.replace(from, to))
}

type Reader = Box<dyn FnOnce() -> Result<Vec<f32>, Error>>;

/// A parameter that stays on its device until it is read.
pub struct Weight {
    slot: Slot,
    reader: Reader,
    in_block: bool,
    initialiser: fn(&str, &[usize], &DitConfig, u64) -> Vec<f32>,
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

    /// Whether it belongs to a block, and not to the embedding or the head.
    pub fn in_block(&self) -> bool {
        self.in_block
    }

    /// What [`Dit::random`] would fill it with, in the model's own layout.
    pub fn initial_values(&self, config: &DitConfig, seed: u64) -> Vec<f32> {
        (self.initialiser)(&self.slot.name, &self.slot.shape, config, seed)
    }

    /// What [`Dit::load`] would fill it with, in the model's own layout, had it read `stored`.
    pub fn values_from(&self, stored: Result<TensorData, String>) -> Result<Vec<f32>, Error> {
        self.slot.unpack(stored)
    }

    /// As [`values_from`](Self::values_from), rounded.
    pub fn rounded_from(&self, stored: Result<TensorData, String>) -> Result<Vec<bf16>, Error> {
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
    name: fn(String) -> String,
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
        let slot = Slot {
            name: (self.name)(self.path.join(".")),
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

fn walk<M: BlockModel>(
    model: M,
    visit: impl FnMut(&Slot, Reader) -> Result<Option<Vec<f32>>, Error>,
) -> Result<M, Error> {
    let mut walk = Walk {
        path: Vec::new(),
        name: M::stored_name,
        visit,
        failure: None,
    };
    let model = model.map(&mut walk);
    walk.failure.map_or(Ok(model), Err)
}

/// The ids of the modules' float parameters, in order. None is read.
fn ids<M: Module>(modules: &[M]) -> Vec<ParamId> {
    struct Ids(Vec<ParamId>);
    impl ModuleVisitor for Ids {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.id);
        }
    }
    let mut ids = Ids(Vec::new());
    modules.iter().for_each(|module| module.visit(&mut ids));
    ids.0
}

/// Fills and lists the parameters of any [`BlockModel`], by their stored names. Matrices are stored
/// as in PyTorch, `[outputs, inputs]`.
pub trait Parameters: BlockModel {
    /// Gives each parameter its [`initial_values`](BlockModel::initial_values).
    fn initialised(self, config: &DitConfig, seed: u64) -> Result<Self, Error> {
        walk(self, |slot, _| {
            Ok(Some(Self::initial_values(
                &slot.name,
                &slot.shape,
                config,
                seed,
            )))
        })
    }

    /// Replaces the parameters that train, which with LoRA are the adapters, by what `read` gives.
    fn reload(
        self,
        mut read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Self, Error> {
        walk(self, |slot, _| {
            let values = slot.trains.then(|| slot.unpack(read(&slot.name)));
            values.transpose()
        })
    }

    /// Every parameter, for a caller that wants only one on the host at a time. Fails unless they
    /// are those of the model's [`parts`](BlockModel::parts), in order.
    fn lazy_weights(&self) -> Result<Vec<Weight>, Error> {
        let (embedding, blocks, head) = self.parts();
        let parts = [ids(from_ref(embedding)), ids(blocks), ids(from_ref(head))];
        if parts.concat() != ids(from_ref(self)) {
            return Err(Error::Invalid(format!(
                "the fields of the model {} must be its embedding, its blocks and its head, in that \
                 order, with no other parameter",
                Self::NAME
            )));
        }
        let in_blocks = parts[0].len()..parts[0].len() + parts[1].len();
        let mut weights = Vec::new();
        walk(self.clone(), |slot, reader| {
            weights.push(Weight {
                slot: slot.clone(),
                reader,
                in_block: in_blocks.contains(&weights.len()),
                initialiser: Self::initial_values,
            });
            Ok(None)
        })?;
        Ok(weights)
    }
}

impl<M: BlockModel> Parameters for M {}

impl Dit {
    /// A model to train from scratch. Each parameter depends on the seed and its own name alone.
    pub fn random(config: &DitConfig, seed: u64, device: &Device) -> Result<Self, Error> {
        Self::skeleton(config, device)?.initialised(config, seed)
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
        read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Self, Error> {
        Parameters::reload(self, read)
    }

    /// Every parameter, for a caller that wants only one on the host at a time.
    pub fn lazy_weights(&self) -> Result<Vec<Weight>, Error> {
        Parameters::lazy_weights(self)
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
