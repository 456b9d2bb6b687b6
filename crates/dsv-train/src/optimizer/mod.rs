//! AdamW, or Muon for the blocks' matrices and AdamW for the rest. Both clip by the norm of all
//! gradients together, and keep a running average of the weights.

mod muon;
#[cfg(test)]
mod tests;

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use dsv_comm::Group;
use dsv_dit::Weight;
use dsv_layers::{AdamWState, AdamWStep, MuonStep};

use crate::Error;
use crate::config::{OptimizerKind, Train};
use crate::parameters::{Hollow, values, with_values};
use crate::schedule::ema_decay;

/// Each list has an entry for every parameter that trains, in the order of [`values`]. Tensors are flat.
pub(crate) struct Optimizer {
    /// AdamW's mean, or Muon's momentum.
    pub mean: Vec<Tensor<1>>,
    /// `None` under Muon.
    pub square: Vec<Option<Tensor<1>>>,
    /// The EMA weights.
    pub average: Option<Vec<Tensor<1>>>,
    /// The shape of each that Muon updates.
    pub matrices: Vec<Option<[usize; 2]>>,
}

/// A step's gradients and what is to be done with them.
pub(crate) struct Update<'a> {
    pub gradients: Vec<Tensor<1>>,
    /// The loss and the gradients' squared norm. Unless both are finite, nothing changes.
    pub totals: Tensor<1>,
    pub rate: f32,
    /// Counts the updates from 1, which leaves out skipped steps.
    pub number: u64,
    /// What Muon orthogonalises in.
    pub dtype: DType,
    /// The ranks among which parameters and gradients are shared out, if they are.
    pub shards: Option<&'a Group>,
}

impl OptimizerKind {
    /// The parameter's shape, if Muon updates it.
    pub fn matrix(self, weight: &Weight) -> Option<[usize; 2]> {
        muon::matrix(weight).filter(|_| self == Self::Muon)
    }

    /// The [`Optimizer::matrices`] for the parameters that train.
    pub fn matrices(self, trained: &[Weight]) -> Vec<Option<[usize; 2]>> {
        trained.iter().map(|weight| self.matrix(weight)).collect()
    }
}

/// Tensors in the order of [`values`], which are taken out for their update and put back.
struct Slots(Vec<Option<Tensor<1>>>);

impl Slots {
    fn of(list: Vec<Tensor<1>>) -> Self {
        Self(list.into_iter().map(Some).collect())
    }

    /// Gives nothing from an empty list.
    fn take(&mut self, indices: &[usize]) -> Vec<Tensor<1>> {
        let take = |&at: &usize| self.0.get_mut(at)?.take();
        indices.iter().filter_map(take).collect()
    }

    fn put(&mut self, indices: &[usize], tensors: Vec<Tensor<1>>) {
        for (&at, tensor) in indices.iter().zip(tensors) {
            self.0[at] = Some(tensor);
        }
    }

    fn all(self) -> Vec<Tensor<1>> {
        self.0.into_iter().flatten().collect()
    }
}

/// What the gradients are multiplied by, or -1 where the step is skipped.
fn clip(totals: Tensor<1>, limit: f32) -> Tensor<1> {
    let [loss, norm] = [0, 1].map(|at| totals.clone().narrow(0, at, 1));
    let norm = norm.sqrt();
    let is_finite = (loss + norm.clone()).abs().lower_equal_elem(f32::MAX);
    let factor = (norm.full_like(limit) / norm).clamp_max(1.0);
    factor.full_like(-1.0).mask_where(is_finite, factor)
}

impl Optimizer {
    pub fn new(model: &impl Module, matrices: Vec<Option<[usize; 2]>>, averaging: bool) -> Self {
        let values = values(model);
        let square =
            |(value, shape): (&Tensor<1>, &Option<_>)| shape.is_none().then(|| value.zeros_like());
        // Multiplying by 1 copies the weights, so the average has its own buffers.
        let copies = || values.iter().map(|value| value.clone() * 1.0).collect();
        Self {
            mean: values.iter().map(Tensor::zeros_like).collect(),
            square: values.iter().zip(&matrices).map(square).collect(),
            average: averaging.then(copies),
            matrices,
        }
    }

    /// Takes the model's values and the gradients, so that a GPU can update every tensor in place.
    /// Only matrices decay.
    pub fn step<M: Module>(
        &mut self,
        (hollow, values): (Hollow<M>, Vec<Tensor<1>>),
        step: Update,
        config: &Train,
    ) -> Result<M, Error> {
        let mut adamw = AdamWStep::new(step.number, step.rate);
        let mut muon = MuonStep::new(step.rate);
        adamw.clip = Some(clip(step.totals, config.clip_norm));
        adamw.average_decay = ema_decay(config, step.number);
        muon.clip = adamw.clip.clone();
        muon.average_decay = adamw.average_decay;
        muon.weight_decay = config.weight_decay;

        let device = step.gradients[0].device();
        let mut gradients = Slots::of(step.gradients);
        let mut means = Slots::of(std::mem::take(&mut self.mean));
        let mut values = Slots::of(values);
        let mut averages = Slots::of(self.average.take().unwrap_or_default());
        let ranks = step.shards.map_or(1, Group::ranks);
        for (shape, batch) in muon::batches(&self.matrices, &device, ranks) {
            let (momenta, directions) =
                muon.accumulate(means.take(&batch), gradients.take(&batch), step.dtype);
            means.put(&batch, momenta);
            let mut waiting = batch.iter().copied();
            for updates in muon::updates(directions, batch.len(), shape, step.shards)? {
                let run = Vec::from_iter(waiting.by_ref().take(updates.dims()[0]));
                let old = [values.take(&run), averages.take(&run)];
                let [new_values, new_averages] = muon.descend(old, updates.reshape([-1]), shape);
                values.put(&run, new_values);
                averages.put(&run, new_averages);
            }
        }
        let mut squares = Slots(std::mem::take(&mut self.square));
        for decays in [true, false] {
            let own = |&at: &usize| self.matrices[at].is_none() && (hollow.rank(at) == 2) == decays;
            let batch = Vec::from_iter((0..self.matrices.len()).filter(own));
            let state = AdamWState {
                values: values.take(&batch),
                means: means.take(&batch),
                squares: squares.take(&batch),
                averages: averages.take(&batch),
            };
            adamw.weight_decay = if decays { config.weight_decay } else { 0.0 };
            let state = adamw.apply(state, gradients.take(&batch));
            values.put(&batch, state.values);
            means.put(&batch, state.means);
            squares.put(&batch, state.squares);
            averages.put(&batch, state.averages);
        }
        self.mean = means.all();
        self.square = squares.0;
        self.average = Some(averages.all()).filter(|list| !list.is_empty());
        Ok(hollow.fill(values.all()))
    }

    /// `model` with the EMA weights, or as it is when none are kept.
    pub fn averaged<M: Module>(&self, model: &M) -> M {
        match &self.average {
            Some(average) => with_values(model, average),
            None => model.clone(),
        }
    }
}
