//! Saving and restoring everything that the next step depends on.

use std::collections::BTreeMap;

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::Error;
use dsv_predictor::Optimizer;
use serde::{Deserialize, Serialize};

use crate::SparseAttention;
use crate::module::Run;
use crate::schedule::Schedule;

pub(crate) const VERSION: u32 = 1;

/// The names of a block's tensors, after `blocks.N.`.
const TENSORS: [&str; 3] = ["weights", "first_moment", "second_moment"];

/// The step, the stage, the profile, the calibration and the guard, to be stored through `serde`.
/// The budgets, the group size and the dispatcher's decisions follow from them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    schedule: Schedule,
    optimizer_steps: Vec<u64>,
}

/// The whole of a [`SparseAttention`] between two steps, apart from its config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// What is not a tensor.
    pub state: State,
    /// Each block's predictor and its optimiser's moments, in f32. Only the learned selector has any.
    pub tensors: BTreeMap<String, TensorData>,
}

impl Snapshot {
    /// Joins the two parts again after they were stored.
    pub fn new(state: State, tensors: BTreeMap<String, TensorData>) -> Self {
        Self { state, tensors }
    }
}

impl SparseAttention {
    /// Reads everything back from the device.
    pub fn snapshot(&self) -> Snapshot {
        let mut tensors = BTreeMap::new();
        let mut optimizer_steps = Vec::new();
        for (block, (predictor, optimizer)) in
            self.predictors.iter().zip(&self.run.optimizers).enumerate()
        {
            let ([first, second], steps) = optimizer.state();
            let named = TENSORS
                .into_iter()
                .zip([predictor.weights(), first, second]);
            tensors.extend(
                named.map(|(name, tensor)| (format!("blocks.{block}.{name}"), tensor.into_data())),
            );
            optimizer_steps.push(steps);
        }
        Snapshot::new(
            State {
                version: VERSION,
                schedule: self.run.schedule.clone(),
                optimizer_steps,
            },
            tensors,
        )
    }

    /// Goes on from `snapshot`. If it does not fit this module, nothing changes. Predictors are
    /// restored where both have them, so a snapshot of one selector serves another.
    pub fn restore(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let Snapshot { state, mut tensors } = snapshot;
        let blocks = self.run.plan.len();
        check_version(state.version)?;
        if !state.optimizer_steps.is_empty() {
            check_blocks(state.optimizer_steps.len(), blocks)?;
        }
        check_blocks(state.schedule.profile.blocks().len(), blocks)?;
        let mut predictors = self.predictors.clone();
        let mut optimizers = self.run.optimizers.clone();
        for (block, (predictor, steps)) in
            predictors.iter_mut().zip(state.optimizer_steps).enumerate()
        {
            let device = predictor.weights().device();
            let [weights, first, second] = TENSORS.map(|name| {
                let name = format!("blocks.{block}.{name}");
                let data = tensors.remove(&name).filter(|data| data.rank() == 4);
                let data = data.ok_or_else(|| {
                    Error::Shape(format!(
                        "the saved attention has no four-axis tensor {name}"
                    ))
                })?;
                Ok::<_, Error>(Tensor::from_data(data, (&device, DType::F32)))
            });
            predictor.set_weights(weights?)?;
            optimizers[block] = Optimizer::resume(predictor, [first?, second?], steps)?;
        }
        (self.predictors, self.run.optimizers) = (predictors, optimizers);
        self.run.adopt(state.schedule);
        Ok(())
    }
}

impl Run {
    /// Goes on from a saved schedule of as many blocks.
    pub fn adopt(&mut self, schedule: Schedule) {
        (self.schedule, self.refusal) = (schedule, None);
        self.forget_tensors();
        self.replan();
    }
}

pub(crate) fn check_version(version: u32) -> Result<(), Error> {
    if version != VERSION {
        return Err(Error::Setting(format!(
            "the saved attention state has version {version}, and this release reads version {VERSION}; use a newer release"
        )));
    }
    Ok(())
}

pub(crate) fn check_blocks(saved: usize, blocks: usize) -> Result<(), Error> {
    if saved != blocks {
        return Err(Error::Shape(format!(
            "the saved attention has {saved} blocks, not {blocks}"
        )));
    }
    Ok(())
}
