//! AdamW, or Muon for the blocks' matrices and AdamW for the rest. Both clip by the norm of all
//! gradients together, and keep a running average of the weights.

mod muon;
#[cfg(test)]
mod tests;

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use dsv_comm::Group;
use dsv_dit::Weight;
use dsv_kernels::layers::{AdamWState, AdamWStep, MuonStep};

use crate::Error;
use crate::config::{OptimizerKind, Train};
use crate::parameters::{update, values, with_values};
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
    pub norm: f32,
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

/// Each tensor of `list`, to be taken out once.
fn slots(list: &mut Vec<Tensor<1>>) -> Vec<Option<Tensor<1>>> {
    list.drain(..).map(Some).collect()
}

fn take(slot: &mut Option<Tensor<1>>) -> Tensor<1> {
    slot.take().expect("one for each parameter")
}

impl Optimizer {
    pub fn new(model: &impl Module, matrices: Vec<Option<[usize; 2]>>, averaging: bool) -> Self {
        let values = values(model);
        let square =
            |(value, shape): (&Tensor<1>, &Option<_>)| shape.is_none().then(|| value.zeros_like());
        // The product gives the average buffers of its own.
        let copies = || values.iter().map(|value| value.clone() * 1.0).collect();
        Self {
            mean: values.iter().map(Tensor::zeros_like).collect(),
            square: values.iter().zip(&matrices).map(square).collect(),
            average: averaging.then(copies),
            matrices,
        }
    }

    /// Takes the model and the gradients, so that each old tensor is gone before the next is
    /// updated. Only matrices decay.
    pub fn step<M: Module>(
        &mut self,
        model: M,
        mut step: Update,
        config: &Train,
    ) -> Result<M, Error> {
        let (mut adamw, mut muon) = (
            AdamWStep::new(step.number, step.rate),
            MuonStep::new(step.rate),
        );
        adamw.gradient_scale = (config.clip_norm / step.norm).min(1.0);
        adamw.average_decay = ema_decay(config, step.number);
        muon.gradient_scale = adamw.gradient_scale;
        muon.average_decay = adamw.average_decay;
        muon.weight_decay = config.weight_decay;

        let device = step.gradients[0].device();
        let (mut gradients, mut means) = (slots(&mut step.gradients), slots(&mut self.mean));
        let mut updates = muon::updates(&self.matrices, &device, step.shards, |at| {
            let (mean, gradient) = (take(&mut means[at]), take(&mut gradients[at]));
            let [mean, direction] = muon.accumulate(mean, gradient, step.dtype);
            means[at] = Some(mean);
            direction
        })?;
        let mut averages = self.average.as_mut().map(slots).into_iter().flatten();
        Ok(update(model, |at, rank, value| {
            let (mean, average) = (take(&mut means[at]), averages.next().flatten());
            let (mean, (value, average)) = match self.matrices[at].zip(updates.remove(&at)) {
                Some((shape, update)) => (mean, muon.descend(value, average, update, shape)),
                None => {
                    adamw.weight_decay = if rank == 2 { config.weight_decay } else { 0.0 };
                    let state = AdamWState {
                        value,
                        mean,
                        square: take(&mut self.square[at]),
                        average,
                    };
                    let state = adamw.apply(state, take(&mut gradients[at]));
                    self.square[at] = Some(state.square);
                    (state.mean, (state.value, state.average))
                }
            };
            self.mean.push(mean);
            if let Some(list) = &mut self.average {
                list.extend(average);
            }
            value
        }))
    }

    /// `model` with the EMA weights, or as it is when none are kept.
    pub fn averaged<M: Module>(&self, model: &M) -> M {
        match &self.average {
            Some(average) => with_values(model, average),
            None => model.clone(),
        }
    }
}
