//! What one owner sends to one consumer. Both derive it from the same mask, so no offsets travel.
//!
//! With the tail, each run of 64 that has keys left at home also gets a *stand-in*: the mean of
//! those keys. The consumer puts it in their places, so the kernels find the run's true mean and
//! need not know of ranks. Each of those places then gets the same gradient, and one goes back.

use burn::tensor::{DType, Device, Int, Tensor};
use dsv_common::TAIL_RUN;
use dsv_kernels::{Pattern, Summary};

use super::packing::Lists;
use crate::Error;
use crate::tensors::{Form, concatenate, divide, resized};

/// The rows that were asked for, and the stand-ins: each `[rows, 2 * head_dim]`.
pub(super) type Parcel = [Option<Tensor<2>>; 2];

pub(super) struct Route {
    /// The owner's keys and values: `[batch, heads, tokens, 2 * head_dim]`.
    shape: [usize; 4],
    /// `None` when attention is dense, and all rows go.
    rows: Option<Lists>,
}

impl Route {
    pub fn whole(shape: [usize; 4]) -> Self {
        Self { shape, rows: None }
    }

    /// `wanted` has a flag for each of the owner's units, for each head of each batch item.
    pub fn new(shape: [usize; 4], wanted: &[&[bool]], pattern: Pattern, device: &Device) -> Self {
        let rows = Some(Lists::new(wanted, shape[2], pattern, device));
        Self { shape, rows }
    }

    /// The shapes of a parcel's two parts.
    pub fn shapes(&self) -> [[usize; 2]; 2] {
        let [batch, heads, tokens, width] = self.shape;
        let len = |it: &Option<Tensor<1, Int>>| it.as_ref().map_or(0, |it| it.dims()[0]);
        let counts = self.rows.as_ref().map(|it| [len(&it.asked), len(&it.runs)]);
        let counts = counts.unwrap_or([batch * heads * tokens, 0]);
        counts.map(|count| [count, width])
    }

    /// The owner's side. `means` keeps the means of whole runs from one consumer to the next.
    pub fn pack_keys(
        &self,
        keys: &Tensor<4>,
        means: &mut Option<Tensor<4>>,
    ) -> Result<Parcel, Error> {
        let Some(rows) = &self.rows else {
            return Ok([Some(flat(keys.clone())), None]);
        };
        let means = match (&rows.runs, &rows.weights, means) {
            (None, ..) => None,
            (_, Some(weights), _) => {
                let weights = weights.clone().reshape(resized(self.shape, 3, 1));
                Some(run_means(keys.clone().cast(DType::F32) * weights)?)
            }
            (_, None, Some(means)) => Some(means.clone()),
            (_, None, means) => Some(means.insert(run_means(keys.clone())?).clone()),
        };
        let stand_ins = means.and_then(|means| take(&means.cast(keys.dtype()), &rows.runs));
        Ok([take(keys, &rows.asked), stand_ins])
    }

    /// The consumer's side, in the backward pass.
    pub fn pack_gradient(&self, gradient: &Tensor<4>) -> Parcel {
        match &self.rows {
            None => [Some(flat(gradient.clone())), None],
            Some(rows) => [take(gradient, &rows.asked), take(gradient, &rows.replaced)],
        }
    }

    /// Gives a parcel of keys, or of their gradients, the owner's shape. Rows that it says nothing
    /// of are zero.
    pub fn unpack(&self, [asked, stand_ins]: Parcel, form: &Form) -> Tensor<4> {
        let zeros = (self.rows.as_ref()).map(|_| Tensor::zeros([1, self.shape[3]], form.options()));
        let parcel = concatenate(vec![asked, stand_ins, zeros], 0).expect("rows, or else zeros");
        match &self.rows {
            None => parcel.reshape(self.shape),
            Some(rows) => parcel.select(0, rows.source.clone()).reshape(self.shape),
        }
    }
}

fn flat(x: Tensor<4>) -> Tensor<2> {
    let [batch, heads, tokens, width] = x.dims();
    x.reshape([batch * heads * tokens, width])
}

fn take(x: &Tensor<4>, rows: &Option<Tensor<1, Int>>) -> Option<Tensor<2>> {
    rows.clone().map(|rows| flat(x.clone()).select(0, rows))
}

fn run_means(keys: Tensor<4>) -> Result<Tensor<4>, Error> {
    let [k, v] = divide(keys, 3).map(|x| Summary::means(&x, TAIL_RUN));
    Ok(Tensor::cat(vec![k?.rows(), v?.rows()], 3))
}
