//! What one owner sends to one consumer. Both derive it from the same mask, so no offsets travel.
//!
//! With the tail, each run of 64 that has keys left at home also gets a *stand-in*: the mean of
//! those keys. The consumer puts it in their places, so the kernels find the run's true mean and
//! need not know of ranks. Each of those places then gets the same gradient, and one goes back.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use dsv_common::TAIL_RUN;
use dsv_kernels::{Pattern, Summary};

use crate::Error;
use crate::tensors::{Form, concatenate, divide, indices};

/// The rows that were asked for, and the stand-ins: each `[rows, 2 * head_dim]`.
pub(super) type Parcel = [Option<Tensor<2>>; 2];

pub(super) struct Route {
    /// The owner's keys and values: `[batch, heads, tokens, 2 * head_dim]`.
    shape: [usize; 4],
    /// `None` when attention is dense, and all rows go.
    rows: Option<Rows>,
}

/// Indices count the rows of all batch items and heads together.
struct Rows {
    asked: Option<Tensor<1, Int>>,
    /// For each stand-in, the first row that it stands for.
    replaced: Option<Tensor<1, Int>>,
    /// For each stand-in, its run.
    runs: Option<Tensor<1, Int>>,
    /// Where runs are sent in part, the factor on each row that makes a run's mean its stand-in.
    weights: Option<Tensor<4>>,
    /// For each row, its place in the parcel, or the place after the last.
    source: Tensor<1, Int>,
}

impl Route {
    pub fn whole(shape: [usize; 4]) -> Self {
        Self { shape, rows: None }
    }

    /// `wanted` has a flag for each of the owner's units, for each head of each batch item.
    pub fn new(shape: [usize; 4], wanted: &[&[bool]], pattern: Pattern, device: &Device) -> Self {
        let [batch, heads, tokens, _] = shape;
        let unit = pattern.unit().keys();
        // The rows of a cell are all sent or all left out, so the host lists cells and the device
        // expands them to rows.
        let cell = unit.min(TAIL_RUN);
        let cells = tokens.div_ceil(cell);
        let whole = tokens / cell;
        let row = |line: usize, index: usize| (line * tokens + index * cell) as i32;
        // For each cell: its first row's place in the parcel, and 1 if the others follow that.
        let mut places = vec![[-1, 0]; wanted.len() * cells];
        let mut firsts = Vec::new();
        let mut short_rows = Vec::new();
        let mut next = 0;
        // Whole cells come first in the parcel, then each line's short one.
        for (part, len) in [(0..whole, cell), (whole..cells, tokens % cell)] {
            for (line, wanted) in wanted.iter().enumerate() {
                for index in part.clone().filter(|index| wanted[index * cell / unit]) {
                    places[line * cells + index] = [next, 1];
                    next += len as i32;
                    match len == cell {
                        true => firsts.push([row(line, index), 1]),
                        false => short_rows.extend((row(line, index)..).take(len)),
                    }
                }
            }
        }

        let (mut replaced, mut runs) = (Vec::new(), Vec::new());
        let mut weights = (pattern.tail() && cell == 1).then(|| vec![0.0_f32; places.len()]);
        let lines = places.chunks_mut(cells).filter(|_| pattern.tail());
        for (run, places) in lines
            .flat_map(|it| it.chunks_mut(TAIL_RUN / cell))
            .enumerate()
        {
            let Some(first) = places.iter().position(|place| place[0] < 0) else {
                continue;
            };
            let line = run / tokens.div_ceil(TAIL_RUN);
            let start = run % tokens.div_ceil(TAIL_RUN);
            let start = start * TAIL_RUN / cell;
            let left = places.iter().filter(|it| it[0] < 0);
            let weight = places.len() as f32 / left.count() as f32;
            for (at, place) in places.iter_mut().enumerate().filter(|(_, it)| it[0] < 0) {
                place[0] = next;
                if let Some(weights) = &mut weights {
                    weights[line * cells + start + at] = weight;
                }
            }
            replaced.push(row(line, start + first));
            runs.push(run as i32);
            next += 1;
        }
        let unplaced = places.iter_mut().filter(|place| place[0] < 0);
        unplaced.for_each(|place| place[0] = next);

        let asked = [expand(firsts, cell, device), indices(short_rows, device)];
        let asked: Vec<_> = asked.into_iter().flatten().collect();
        let source = expand(places, cell, device).expect("every rank has tokens");
        let source = source
            .reshape([wanted.len(), cells * cell])
            .narrow(1, 0, tokens);
        let weights = weights.map(|it| TensorData::new(it, [batch, heads, tokens, 1]));
        let rows = Rows {
            asked: (!asked.is_empty()).then(|| Tensor::cat(asked, 0)),
            replaced: indices(replaced, device),
            runs: indices(runs, device),
            weights: weights.map(|it| Tensor::from_data(it, (device, DType::F32))),
            source: source.reshape([wanted.len() * tokens]),
        };
        Self {
            shape,
            rows: Some(rows),
        }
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
                Some(run_means(keys.clone().cast(DType::F32) * weights.clone())?)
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

/// `len` indices for each pair of a start and a step.
fn expand(pairs: Vec<[i32; 2]>, len: usize, device: &Device) -> Option<Tensor<1, Int>> {
    let count = pairs.len();
    let pairs = indices(pairs.into_flattened(), device)?.reshape([count, 2]);
    let offsets = indices((0..len as i32).collect(), device)?.reshape([1, len]);
    let [starts, steps] = [0, 1].map(|column| pairs.clone().narrow(1, column, 1));
    Some((steps * offsets + starts).reshape([count * len]))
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
