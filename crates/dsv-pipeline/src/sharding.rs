//! How a rank holds the model: whole, or a shard of each parameter.
//!
//! A sharded model keeps its type, and each of its parameters is one row of this rank's values.
//! To compute, a part is gathered, used and dropped.

use std::sync::Arc;
use std::vec::IntoIter;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_comm::Group;
use dsv_dit::{BlockModel, Dit, DitConfig, Parameters, Rope, SelfAttention, Weight};

use crate::Error;
use crate::flat::{self, Shard};
use crate::frozen::{Frozen, Storage};

/// A model as this rank holds it.
#[derive(Clone)]
#[non_exhaustive]
pub struct ShardedModel<M> {
    /// This rank's shards, or without sharding the whole model.
    pub local: M,
    /// How they make up the whole.
    pub sharding: WeightSharding<M>,
    /// The blocks' matrices, if `local` has only stand-ins for them.
    frozen: Option<Arc<Frozen>>,
}

/// Loads a model whole, or as one rank's shards.
#[derive(Clone)]
pub struct WeightSharding<M> {
    pub(crate) dit: DitConfig,
    pub(crate) device: Device,
    /// The ranks that share the parameters out, and a model that has only their shapes.
    shards: Option<(Group, M)>,
    /// The type of the activations, in which a block's matrices travel. At first f32.
    pub dtype: DType,
}

/// Waits for a part of the model that is on its way.
type Fetch<'a, P> = Box<dyn FnOnce() -> Result<P, dsv_comm::Error> + 'a>;

/// Lists a module's shards.
fn rows(module: &impl Module) -> IntoIter<Tensor<1>> {
    struct Rows(Vec<Tensor<1>>);

    impl ModuleVisitor for Rows {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.val().reshape([-1]));
        }
    }
    let mut rows = Rows(Vec::new());
    module.visit(&mut rows);
    rows.0.into_iter()
}

/// Gives each parameter of a skeleton all its values.
struct Filled(IntoIter<Tensor<1>>);

impl ModuleMapper for Filled {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let values = self.0.next().expect("one for each parameter");
        Param::from_tensor(values.reshape(param.lazy_shape()))
    }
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
        let group = self.0.clone();
        let shard = self.1.next().expect("one for each parameter");
        let shape = param.lazy_shape();
        let device = shard.device();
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

impl<M: BlockModel> WeightSharding<M> {
    /// With `shards`, each of those ranks holds an equal part of every parameter.
    pub fn new(dit: DitConfig, device: &Device, shards: Option<&Group>) -> Result<Self, Error> {
        let skeleton = M::skeleton(&dit, device)?;
        let blocks = skeleton.parts().1.len();
        if blocks != dit.layers {
            return Err(dsv_dit::Error::Invalid(format!(
                "model.layers is {}, but the model {} has {blocks} blocks",
                dit.layers,
                M::NAME
            ))
            .into());
        }
        Ok(Self {
            dit,
            device: device.clone(),
            shards: shards.map(|group| (group.clone(), skeleton)),
            dtype: DType::F32,
        })
    }

    /// The ranks among which the parameters are shared out, if they are.
    pub fn sharers(&self) -> Option<&Group> {
        self.shards.as_ref().map(|(group, _)| group)
    }

    /// A model with the initial weights of `seed`.
    pub fn random(&self, seed: u64) -> Result<M, dsv_dit::Error> {
        let shards = self.shards(|weight| Ok(weight.initial_values(&self.dit, seed)));
        shards.unwrap_or_else(|| M::skeleton(&self.dit, &self.device)?.initialised(&self.dit, seed))
    }

    /// A model whose parameters `read` gives, by their stored names.
    pub fn load(
        &self,
        mut read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<M, dsv_dit::Error> {
        let shards = self.shards(|weight| weight.values_from(read(weight.name())));
        shards.unwrap_or_else(|| M::skeleton(&self.dit, &self.device)?.reload(read))
    }

    /// As [`Parameters::reload`].
    pub fn reload(
        &self,
        model: &M,
        read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<M, dsv_dit::Error> {
        match self.shards {
            Some(_) => self.load(read),
            None => model.clone().reload(read),
        }
    }

    /// One parameter at a time is whole, and only on the host.
    fn shards(
        &self,
        mut whole: impl FnMut(&Weight) -> Result<Vec<f32>, dsv_dit::Error>,
    ) -> Option<Result<M, dsv_dit::Error>> {
        let (group, skeleton) = self.shards.as_ref()?;
        let shard = |weight: &Weight| {
            let own = flat::own_part(&whole(weight)?, group);
            Ok(Tensor::from_floats(&own[..], &self.device))
        };
        let shards = skeleton.lazy_weights();
        let shards = shards.and_then(|all| all.iter().map(shard).collect::<Result<Vec<_>, _>>());
        Some(shards.map(|shards| skeleton.clone().map(&mut AsRows(shards.into_iter()))))
    }

    /// Begins to make one part of `held` whole, with its matrices rounded to `dtype`.
    fn fetch<'a, P: Module + 'a>(
        &'a self,
        held: &'a M,
        part: impl Fn(&'a M) -> &'a P,
        dtype: DType,
    ) -> Result<Fetch<'a, P>, dsv_comm::Error> {
        let held = part(held);
        let Some((group, skeleton)) = &self.shards else {
            return Ok(Box::new(|| Ok(held.clone())));
        };
        let skeleton = part(skeleton);
        let shard = |(values, (len, rounded))| Shard {
            values,
            len,
            rounded,
        };
        let shards = rows(held).zip(flat::sizes(skeleton)).map(shard);
        let gathered = flat::gather(group, shards.collect(), dtype)?;
        Ok(Box::new(|| {
            let mut values = gathered()?;
            // Only the built-in model takes rounded matrices.
            if M::NAME != Dit::NAME {
                values = values.into_iter().map(|it| it.cast(DType::F32)).collect();
            }
            Ok(skeleton.clone().map(&mut Filled(values.into_iter())))
        }))
    }

    /// The model of which this rank holds `local`.
    pub fn hold(&self, local: M) -> ShardedModel<M> {
        let sharding = self.clone();
        ShardedModel {
            local,
            sharding,
            frozen: None,
        }
    }

    /// As [`load`](Self::load), for a model whose blocks' matrices never train. They are held as
    /// `storage` says, and those of the first `streamed` blocks on the host. Only they are sharded.
    pub fn load_frozen(
        &self,
        read: impl FnMut(&str) -> Result<TensorData, String>,
        storage: Storage,
        streamed: usize,
    ) -> Result<ShardedModel<M>, dsv_dit::Error> {
        if self.shards.is_none() && (storage, streamed) == (Storage::F32, 0) {
            return Ok(self.hold(self.load(read)?));
        }
        let skeleton = M::skeleton(&self.dit, &self.device)?;
        let held = (storage, streamed);
        let shards = self.sharers().cloned();
        let (local, frozen) = Frozen::load(skeleton, read, held, shards, self.dtype, &self.device)?;
        Ok(ShardedModel {
            local,
            sharding: Self {
                shards: None,
                ..self.clone()
            },
            frozen: Some(Arc::new(frozen)),
        })
    }
}

impl<M: BlockModel> ShardedModel<M> {
    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.sharding.device
    }

    /// The number of blocks.
    pub fn layers(&self) -> usize {
        self.local.parts().1.len()
    }

    /// The embedding, whole.
    pub fn embedding(&self) -> Result<M::Embedding, dsv_comm::Error> {
        self.sharding
            .fetch(&self.local, |model| model.parts().0, DType::F32)?()
    }

    /// The blocks in this `order`, whole. Each is gathered while the one before it is in use, so all
    /// ranks must go through to the end.
    pub fn blocks(
        &self,
        order: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Result<M::Block, dsv_comm::Error>> {
        let mut fetches = order.map(|index| self.fetch_block(index));
        let mut next = fetches.next();
        std::iter::from_fn(move || {
            let block = next.take()?.and_then(|fetch| fetch());
            next = fetches.next();
            Some(block)
        })
    }

    fn fetch_block(&self, index: usize) -> Result<Fetch<'_, M::Block>, dsv_comm::Error> {
        let Some(frozen) = &self.frozen else {
            return self.sharding.fetch(
                &self.local,
                |model| &model.parts().1[index],
                self.sharding.dtype,
            );
        };
        Ok(Box::new(
            frozen.fetch(index, self.local.parts().1[index].clone())?,
        ))
    }

    /// The head, whole.
    pub fn head(&self) -> Result<M::Head, dsv_comm::Error> {
        self.sharding
            .fetch(&self.local, |model| model.parts().2, DType::F32)?()
    }

    /// Every parameter with its whole shape. Each is gathered when it is read; a frozen matrix
    /// that is held apart reads as zeros.
    pub fn weights(&self) -> Result<Vec<Weight>, Error> {
        let Some((group, skeleton)) = &self.sharding.shards else {
            return Ok(self.local.lazy_weights()?);
        };
        let whole = skeleton
            .clone()
            .map(&mut Gathered(group, rows(&self.local)));
        Ok(whole.lazy_weights()?)
    }

    /// The parameters that train, in the same order.
    pub fn trained(&self) -> Result<Vec<Weight>, Error> {
        Ok(self.weights()?.into_iter().filter(Weight::trains).collect())
    }

    /// The velocity of `tokens`, with one part whole at a time.
    pub fn forward(
        &self,
        (tokens, times, text): (Tensor<3>, &[f32], Tensor<3>),
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, dsv_dit::Error> {
        let lost = dsv_attention::Error::from;
        let embedding = self.embedding().map_err(lost)?;
        let (mut x, conditioning) = M::forward_embedding(&embedding, tokens, times, text);
        for block in self.blocks(0..self.layers()) {
            x = M::forward_block(&block.map_err(lost)?, x, &conditioning, rope, attention)?;
        }
        Ok(M::forward_head(
            &self.head().map_err(lost)?,
            x,
            &conditioning,
        ))
    }
}
