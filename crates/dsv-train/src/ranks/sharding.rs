//! How a rank holds the model: whole, or a shard of each parameter.
//!
//! A sharded model is still a [`Dit`], whose every parameter is one row of this rank's values. The
//! optimiser works on it as it is. To compute, a part is gathered, used and dropped.

use std::vec::IntoIter;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Device, Tensor, TensorData};
use dsv_comm::Group;
use dsv_dit::{Dit, DitConfig, Rope, SelfAttention, Weight};

use crate::Error;
use crate::parameters::values;

pub(crate) struct WeightSharding {
    dit: DitConfig,
    pub device: Device,
    /// The ranks that share the parameters out, and a model that has only their shapes.
    shards: Option<(Group, Dit)>,
}

/// Gives each parameter of a skeleton its shard.
struct AsRows(IntoIter<Tensor<1>>);

impl ModuleMapper for AsRows {
    fn map_float<const D: usize>(&mut self, _: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let shard = self.0.next().expect("one for each parameter");
        let mut shape = [1; D];
        shape[D - 1] = shard.dims()[0];
        Param::from_tensor(shard.reshape(shape))
    }
}

/// Gives each parameter of a skeleton the values of all ranks, which travel when it is first read.
struct Gathered<'a>(&'a Group, IntoIter<Tensor<1>>);

impl ModuleMapper for Gathered<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (group, shard) = (
            self.0.clone(),
            self.1.next().expect("one for each parameter"),
        );
        let (shape, device) = (param.lazy_shape(), shard.device());
        let whole = shape.clone();
        let gather = move |device: &Device, _| match group.all_gather(shard, whole.num_elements()) {
            Ok(values) => values.reshape(whole),
            // The failure shows again at the next exchange, where it can be returned.
            Err(error) => {
                group.abort(error);
                Tensor::zeros(whole, device)
            }
        };
        Param::uninitialized(ParamId::new(), gather, device, true, shape)
    }
}

impl WeightSharding {
    /// The parameters that train, in the optimiser's order and with their whole shapes.
    pub fn trained(&self, model: &Dit) -> Result<Vec<Weight>, Error> {
        let all = self.whole(model, |all| all).lazy_weights()?;
        Ok(all.into_iter().filter(Weight::trains).collect())
    }

    pub fn new(dit: DitConfig, device: &Device, shards: Option<&Group>) -> Result<Self, Error> {
        let skeleton = Dit::skeleton(&dit, device)?;
        Ok(Self {
            dit,
            device: device.clone(),
            shards: shards.map(|group| (group.clone(), skeleton)),
        })
    }

    /// The ranks among which the parameters are shared out, if they are.
    pub fn sharers(&self) -> Option<&Group> {
        self.shards.as_ref().map(|(group, _)| group)
    }

    pub fn random(&self, seed: u64) -> Result<Dit, dsv_dit::Error> {
        let shards = self.shards(|weight| Ok(weight.initial_values(&self.dit, seed)));
        shards.unwrap_or_else(|| Dit::random(&self.dit, seed, &self.device))
    }

    /// As [`Dit::load`].
    pub fn load(
        &self,
        mut read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Dit, dsv_dit::Error> {
        let shards = self.shards(|weight| weight.values_from(read(weight.name())));
        shards.unwrap_or_else(|| Dit::load(&self.dit, &self.device, read))
    }

    /// As [`Dit::reload`].
    pub fn reload(
        &self,
        model: &Dit,
        read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<Dit, dsv_dit::Error> {
        match self.shards {
            Some(_) => self.load(read),
            None => model.clone().reload(read),
        }
    }

    /// One parameter at a time is whole, and only on the host.
    fn shards(
        &self,
        mut whole: impl FnMut(&Weight) -> Result<Vec<f32>, dsv_dit::Error>,
    ) -> Option<Result<Dit, dsv_dit::Error>> {
        let (group, skeleton) = self.shards.as_ref()?;
        let shard = |weight: &Weight| {
            let values = whole(weight)?;
            let each = values.len().div_ceil(group.ranks());
            let mut own: Vec<_> = values
                .into_iter()
                .skip(group.rank() * each)
                .take(each)
                .collect();
            own.resize(each, 0.0);
            Ok(Tensor::from_data(
                TensorData::new(own, [each]),
                &self.device,
            ))
        };
        let shards = skeleton.lazy_weights();
        let shards = shards.and_then(|all| all.iter().map(shard).collect::<Result<Vec<_>, _>>());
        Some(shards.map(|shards| skeleton.clone().map(&mut AsRows(shards.into_iter()))))
    }

    /// One part of `held`, ready to compute. All ranks must use its parameters in the same order.
    pub fn whole<M: Module>(&self, held: &Dit, part: impl Fn(&Dit) -> &M) -> M {
        let Some((group, skeleton)) = &self.shards else {
            return part(held).clone();
        };
        let shards = values(part(held)).into_iter();
        part(skeleton).clone().map(&mut Gathered(group, shards))
    }

    /// As [`Dit::forward`], with one part whole at a time.
    pub fn forward(
        &self,
        held: &Dit,
        (tokens, times, text): (Tensor<3>, &[f32], Tensor<3>),
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, dsv_dit::Error> {
        let (mut x, conditioning) = self
            .whole(held, Dit::embedding)
            .forward(tokens, times, text);
        for index in 0..held.blocks().len() {
            let block = self.whole(held, |model| &model.blocks()[index]);
            x = block.forward(x, &conditioning, rope, attention)?;
        }
        Ok(self.whole(held, Dit::head).forward(x, &conditioning))
    }

    /// What this rank keeps of a part's gradients: with shards, its own of their sum over all ranks.
    pub fn keep(&self, gradients: Vec<Tensor<1>>) -> Result<Vec<Tensor<1>>, Error> {
        let Some(group) = self.sharers() else {
            return Ok(gradients);
        };
        let shards = gradients.into_iter().map(|it| group.reduce_scatter(it));
        Ok(shards.collect::<Result<_, _>>()?)
    }
}
