//! The blocks' matrices when they do not train: in fewer bytes, and sharded or on the host if the device
//! has no room for them. The model holds a stand-in of each one's shape, which takes no memory.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Element, Int, Shape, Tensor, TensorData};
use dsv_comm::Group;
use dsv_compute::ExactSizes;
use dsv_dit::{BlockModel, Error, Parameters, Weight};
use float8::F8E4M3;
use rayon::prelude::*;

use crate::flat::{self, Shard};

/// The largest value of E4M3.
const FP8_LARGEST: f32 = 448.0;

/// How frozen matrices are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// As they are.
    F32,
    /// Rounded, as tensor cores would round them anyway.
    Bf16,
    /// In E4M3, with a scale for each matrix.
    Fp8,
}

impl Storage {
    /// The type of a value on the device.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::Fp8 => DType::U8,
        }
    }
}

/// One matrix, on the host or on the device.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a model has a few hundred")]
enum Matrix {
    Host(TensorData, f32),
    Plain(Tensor<1>),
    /// FP8 codes, and the value of each code.
    Coded(Tensor<1, Int>, Tensor<1>),
}

impl Matrix {
    /// With `shards`, this rank's part of it.
    fn new(
        weight: &Weight,
        stored: Result<TensorData, String>,
        storage: Storage,
        shards: Option<&Group>,
    ) -> Result<Self, Error> {
        Ok(match storage {
            Storage::F32 => Self::host(weight.values_from(stored)?, 1.0, shards),
            Storage::Bf16 => Self::host(weight.rounded_from(stored)?, 1.0, shards),
            Storage::Fp8 => {
                let values = weight.values_from(stored)?;
                // The scale is the whole matrix's, so shards hold the same codes as one rank would.
                let sizes = values.par_iter().map(|it| it.abs());
                let largest = sizes.reduce(|| f32::MIN_POSITIVE, f32::max);
                let code = |value: f32| F8E4M3::from_f32(value / largest * FP8_LARGEST).to_bits();
                let codes = values.into_par_iter().map(code).collect();
                Self::host(codes, largest / FP8_LARGEST, shards)
            }
        })
    }

    fn host<E: Element>(mut values: Vec<E>, scale: f32, shards: Option<&Group>) -> Self {
        if let Some(group) = shards {
            values = flat::own_part(&values, group);
        }
        let shape = [values.len()];
        Self::Host(TensorData::new(values, shape), scale)
    }

    /// For many uploads: in memory that the device reads directly, and that a clone shares.
    fn pinned(self, device: &Device) -> Self {
        let Self::Host(mut data, scale) = self else {
            return self;
        };
        device.staging([&mut data].into_iter());
        let (bytes, shape, dtype) = data.into_parts();
        Self::Host(TensorData::from_bytes(bytes.shared(), shape, dtype), scale)
    }

    fn on(self, device: &Device) -> Self {
        let Self::Host(data, scale) = self else {
            return self;
        };
        let place = (device, data.dtype());
        if place.1 != DType::U8 {
            return Self::Plain(Tensor::from_data(data, place));
        }
        let table = (0..=u8::MAX).map(|bits| F8E4M3::from_bits(bits).to_f32() * scale);
        let table = Tensor::from_data(TensorData::new(table.collect(), [256]), device);
        Self::Coded(Tensor::from_data(data, place), table)
    }

    /// Codes are decoded to `dtype`.
    fn values(self, device: &Device, dtype: DType) -> Tensor<1> {
        match self {
            Self::Host(..) => self.on(device).values(device, dtype),
            Self::Plain(values) => values,
            Self::Coded(codes, table) => table.cast(dtype).select(0, codes.cast(DType::I32)),
        }
    }
}

/// Those of one block, each with its parameter and that one's number of values.
type Matrices = Vec<(ParamId, usize, Matrix)>;

/// Uploads blocks on a thread, and so on a stream, of its own.
struct Uploader {
    requests: Sender<usize>,
    uploads: Receiver<Matrices>,
    /// The block that is on its way, and the one that was used last.
    pending: Option<usize>,
    last: usize,
}

pub(crate) struct Frozen {
    blocks: Arc<Vec<Matrices>>,
    device: Device,
    /// The first so many blocks stay on the host.
    streamed: usize,
    uploader: Mutex<Uploader>,
    /// The ranks that share the matrices out.
    shards: Option<Group>,
    /// The type in which the matrices travel and are used.
    dtype: DType,
}

/// Takes a matrix as it is stored, with its stand-in's id.
type Freeze<'a> = dyn FnMut(ParamId, &Weight, Result<TensorData, String>) -> Result<(), Error> + 'a;

/// Gives each parameter of a skeleton its values, or a stand-in.
struct Fill<'a, F> {
    weights: std::vec::IntoIter<Weight>,
    read: F,
    device: &'a Device,
    frozen: &'a mut Freeze<'a>,
    failure: Option<Error>,
}

impl<F: FnMut(&str) -> Result<TensorData, String>> ModuleMapper for Fill<'_, F> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let weight = self.weights.next().expect("one for each parameter");
        if self.failure.is_some() {
            return param;
        }
        let shape: Shape = param.lazy_shape();
        let stored = (self.read)(weight.name());
        let filled = if D == 2 && weight.in_block() {
            let stand_in = Tensor::<D>::zeros([1; D], self.device).expand(shape);
            let stand_in = Param::initialized(ParamId::new(), stand_in);
            (self.frozen)(stand_in.id, &weight, stored).map(|()| stand_in)
        } else {
            let values = weight.values_from(stored);
            values.map(|values| Param::from_data(TensorData::new(values, shape), self.device))
        };
        filled.unwrap_or_else(|error| {
            self.failure = Some(error);
            param
        })
    }
}

struct Thaw(HashMap<ParamId, Tensor<1>>);

impl ModuleMapper for Thaw {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.0.remove(&param.id) {
            Some(values) => param.map(|stand_in| values.reshape(stand_in.shape())),
            None => param,
        }
    }
}

impl Uploader {
    fn new(blocks: Arc<Vec<Matrices>>, device: Device) -> Self {
        let (requests, requested) = channel::<usize>();
        let (uploaded, uploads) = channel();
        thread::spawn(move || {
            // The usual pool would put a block's small matrices into pages of its largest one's size.
            let _exact = ExactSizes::begin(&device);
            requested.iter().try_for_each(|index| {
                let matrices = blocks[index].iter().cloned();
                let upload = |(id, len, matrix): (_, _, Matrix)| (id, len, matrix.on(&device));
                uploaded.send(matrices.map(upload).collect())
            })
        });
        Self {
            requests,
            uploads,
            pending: None,
            last: 0,
        }
    }

    /// Block `index`, if it was on its way. Its neighbour in the direction of the pass sets out, if
    /// that is among the first `streamed`.
    fn take(&mut self, index: usize, streamed: usize) -> Option<Matrices> {
        let pending = self.pending.take();
        let arrived =
            pending.and_then(|pending| self.uploads.recv().ok().filter(|_| pending == index));
        let backward = index > 0 && index < self.last;
        let next = if backward { index - 1 } else { index + 1 };
        self.last = index;
        if next < streamed && self.requests.send(next).is_ok() {
            self.pending = Some(next);
        }
        arrived
    }
}

impl Frozen {
    /// Fills `skeleton` one parameter at a time. `dtype` is that of the activations.
    pub fn load<M: BlockModel>(
        skeleton: M,
        read: impl FnMut(&str) -> Result<TensorData, String>,
        (storage, streamed): (Storage, usize),
        shards: Option<Group>,
        dtype: DType,
        device: &Device,
    ) -> Result<(M, Self), Error> {
        let mut blocks = vec![Matrices::new(); skeleton.parts().1.len()];
        let owners = skeleton
            .parts()
            .1
            .iter()
            .enumerate()
            .flat_map(|(index, block)| {
                flat::sizes(block)
                    .into_iter()
                    .filter(|size| size.1)
                    .map(move |_| index)
            });
        let mut owners = Vec::from_iter(owners).into_iter();
        let mut fill = Fill {
            weights: skeleton.lazy_weights()?.into_iter(),
            read,
            device,
            frozen: &mut |id, weight, stored| {
                let index = owners.next().expect("a block for each matrix");
                let len = weight.shape().iter().product();
                let matrix = Matrix::new(weight, stored, storage, shards.as_ref())?;
                let matrix = if index < streamed {
                    matrix.pinned(device)
                } else {
                    matrix.on(device)
                };
                blocks[index].push((id, len, matrix));
                Ok(())
            },
            failure: None,
        };
        let model = skeleton.map(&mut fill);
        fill.failure.map_or(Ok(()), Err)?;
        let blocks = Arc::new(blocks);
        let frozen = Self {
            uploader: Mutex::new(Uploader::new(blocks.clone(), device.clone())),
            blocks,
            device: device.clone(),
            streamed,
            shards,
            dtype: match storage {
                Storage::Fp8 => dtype,
                _ => storage.dtype(),
            },
        };
        Ok((model, frozen))
    }

    /// Begins to gather the matrices of block `index`. The result gives them to `block`.
    pub fn fetch<B: Module>(
        &self,
        index: usize,
        block: B,
    ) -> Result<impl FnOnce() -> Result<B, dsv_comm::Error>, dsv_comm::Error> {
        let gather = |group| flat::gather(group, self.own(index), self.dtype);
        let gathered = self.shards.as_ref().map(gather).transpose()?;
        Ok(move || {
            let values = match gathered {
                Some(wait) => wait()?,
                None => self.own(index).into_iter().map(|it| it.values).collect(),
            };
            let ids = self.blocks[index].iter().map(|it| it.0);
            Ok(block.map(&mut Thaw(ids.zip(values).collect())))
        })
    }

    /// What this rank holds of block `index`, on the device.
    fn own(&self, index: usize) -> Vec<Shard> {
        let mut uploader = self.uploader.lock().unwrap_or_else(PoisonError::into_inner);
        let arrived = uploader.take(index, self.streamed);
        let matrices = arrived.unwrap_or_else(|| self.blocks[index].clone());
        let shard = |(_, len, matrix): (_, _, Matrix)| Shard {
            values: matrix.values(&self.device, self.dtype),
            len,
            rounded: true,
        };
        matrices.into_iter().map(shard).collect()
    }
}
