//! The blocks' matrices when they do not train: in fewer bytes, and sharded or on the host if the device
//! has no room for them. The model holds a stand-in of each one's shape, which takes no memory.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Element, Int, Shape, Tensor, TensorData};
use dsv_comm::Group;
use dsv_compute::stream::Failure;
use dsv_compute::{ExactSizes, HostTensor};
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

/// One matrix, on the host or on the device. FP8 codes come with the value of each code.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a model has a few hundred")]
enum Matrix {
    Host(HostTensor, Option<Tensor<1>>),
    Plain(Tensor<1>),
    Coded(Tensor<1, Int>, Tensor<1>),
}

/// The flat values of a matrix, and the scale of any codes. With `shards`, this rank's part of it.
fn encode(
    weight: &Weight,
    stored: Result<TensorData, String>,
    storage: Storage,
    shards: Option<&Group>,
) -> Result<(TensorData, Option<f32>), Error> {
    fn own<E: Element>(mut values: Vec<E>, shards: Option<&Group>) -> TensorData {
        if let Some(group) = shards {
            values = flat::own_part(&values, group);
        }
        let shape = [values.len()];
        TensorData::new(values, shape)
    }
    Ok(match storage {
        Storage::F32 => (own(weight.values_from(stored)?, shards), None),
        Storage::Bf16 => (own(weight.rounded_from(stored)?, shards), None),
        Storage::Fp8 => {
            let values = weight.values_from(stored)?;
            // The scale is the whole matrix's, so shards hold the same codes as one rank would.
            let sizes = values.par_iter().map(|it| it.abs());
            let largest = sizes.reduce(|| f32::MIN_POSITIVE, f32::max);
            let code = |value: f32| F8E4M3::from_f32(value / largest * FP8_LARGEST).to_bits();
            let codes: Vec<_> = values.into_par_iter().map(code).collect();
            (own(codes, shards), Some(largest / FP8_LARGEST))
        }
    })
}

impl Matrix {
    /// Codes will be decoded to `dtype`.
    fn new(
        (data, scale): (TensorData, Option<f32>),
        on_host: bool,
        (device, dtype): (&Device, DType),
    ) -> Result<Self, Failure> {
        let table = scale.map(|scale| {
            let table = (0..=u8::MAX).map(|bits| F8E4M3::from_bits(bits).to_f32() * scale);
            Tensor::<1>::from_data(TensorData::new(table.collect(), [256]), device).cast(dtype)
        });
        let place = (device, data.dtype());
        Ok(match table {
            table if on_host => Self::Host(HostTensor::new(data, device)?, table),
            Some(table) => Self::Coded(Tensor::from_data(data, place), table),
            None => Self::Plain(Tensor::from_data(data, place)),
        })
    }

    fn values(self) -> Result<Tensor<1>, Failure> {
        match self {
            Self::Host(values, None) => values.into_floats(),
            Self::Host(codes, Some(table)) => Self::Coded(codes.into_integers()?, table).values(),
            Self::Plain(values) => Ok(values),
            Self::Coded(codes, table) => Ok(table.select(0, codes.cast(DType::I32))),
        }
    }
}

/// Those of one block, each with its parameter and that one's number of values.
type Matrices = Vec<(ParamId, usize, Matrix)>;

/// The block that was used last, and the one that is on its way to the device.
#[derive(Default)]
struct Turn {
    last: usize,
    next: Option<(usize, Matrices)>,
}

pub(crate) struct Frozen {
    blocks: Vec<Matrices>,
    device: Device,
    /// The first so many blocks stay on the host.
    streamed: usize,
    turn: Mutex<Turn>,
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
                let encoded = encode(weight, stored, storage, shards.as_ref())?;
                let matrix = Matrix::new(encoded, index < streamed, (device, dtype));
                let matrix = matrix.map_err(|error| Error::Invalid(error.to_string()))?;
                blocks[index].push((id, len, matrix));
                Ok(())
            },
            failure: None,
        };
        let model = skeleton.map(&mut fill);
        fill.failure.map_or(Ok(()), Err)?;
        let frozen = Self {
            turn: Mutex::default(),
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
        let gather = |group| flat::gather(group, self.own(index)?, self.dtype);
        let gathered = self.shards.as_ref().map(gather).transpose()?;
        Ok(move || {
            let values = match gathered {
                Some(wait) => wait()?,
                None => self.own(index)?.into_iter().map(|it| it.values).collect(),
            };
            let ids = self.blocks[index].iter().map(|it| it.0);
            Ok(block.map(&mut Thaw(ids.zip(values).collect())))
        })
    }

    /// What this rank holds of block `index`, on the device. Its neighbour in the direction of the
    /// pass sets out, if that is streamed.
    fn own(&self, index: usize) -> Result<Vec<Shard>, dsv_comm::Error> {
        let failed = |error: Failure| dsv_comm::Error::Device(error.to_string());
        let mut turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let matrices = match turn.next.take() {
            Some((next, matrices)) if next == index => matrices,
            _ => self.prefetch(index).map_err(failed)?,
        };
        let backward = index > 0 && index < turn.last;
        let next = if backward { index - 1 } else { index + 1 };
        turn.last = index;
        if next < self.streamed {
            turn.next = Some((next, self.prefetch(next).map_err(failed)?));
        }
        let shard = |(_, len, matrix): (_, _, Matrix)| {
            Ok(Shard {
                values: matrix.values().map_err(failed)?,
                len,
                rounded: true,
            })
        };
        matrices.into_iter().map(shard).collect()
    }

    fn prefetch(&self, index: usize) -> Result<Matrices, Failure> {
        // The usual pool would put a block's small matrices into pages of its largest one's size.
        let _exact = (index < self.streamed).then(|| ExactSizes::begin(&self.device));
        let mut matrices = self.blocks[index].clone();
        for (.., matrix) in &mut matrices {
            if let Matrix::Host(values, _) = matrix {
                values.prefetch()?;
            }
        }
        Ok(matrices)
    }
}
