//! The module on one of several ranks. Each has its own copy, and the copies stay equal.

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_kernels::{Density, Error, Pattern};
use dsv_predictor::PredictorLoss;

use crate::{SparseAttention, StepReport};

impl SparseAttention {
    /// The grain of the selections.
    pub fn pattern(&self) -> Pattern {
        self.run.pattern
    }

    /// Each head's share of selected keys on the next step, without the tail; `None` for a block
    /// that runs dense.
    pub fn budgets(&self, block: usize) -> Option<&[Density]> {
        self.run.plan.get(block)?.as_deref()
    }

    /// [`end_step`](Self::end_step) on every rank of a run, those with other batches too. `mean`
    /// averages a tensor over them, and each must have observed the same blocks equally often.
    pub fn end_step_across(
        &mut self,
        mean: &dyn Fn(Tensor<1>) -> Result<Tensor<1>, Error>,
    ) -> Result<StepReport, Error> {
        self.check_block(0)?;
        let device = self.run.device.clone();
        self.end_step_with(Some(&Ranks { mean, device }))
    }
}

/// All ranks of a run.
pub(crate) struct Ranks<'a> {
    mean: &'a dyn Fn(Tensor<1>) -> Result<Tensor<1>, Error>,
    device: Device,
}

impl Ranks<'_> {
    pub fn average(&self, values: Vec<&mut f32>) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        let own = TensorData::new(values.iter().map(|it| **it).collect(), [values.len()]);
        let means = (self.mean)(Tensor::from_data(own, (&self.device, DType::F32)))?.into_data();
        for (value, mean) in values.into_iter().zip(means.iter()) {
            *value = mean;
        }
        Ok(())
    }

    /// One exchange serves all blocks.
    pub fn average_predictor_losses(
        &self,
        predictor_losses: Vec<&mut PredictorLoss>,
    ) -> Result<(), Error> {
        let Some(shape) = predictor_losses.first().map(|loss| loss.gradient.shape()) else {
            return Ok(());
        };
        let len = shape.num_elements();
        let parts = predictor_losses.iter();
        let parts = parts.flat_map(|it| [it.loss.clone(), it.gradient.clone().reshape([len])]);
        let means = (self.mean)(Tensor::cat(parts.collect(), 0))?;
        for (loss, mean) in predictor_losses.into_iter().zip(means.split(1 + len, 0)) {
            loss.loss = mean.clone().narrow(0, 0, 1);
            loss.gradient = mean.narrow(0, 1, len).reshape(shape.clone());
        }
        Ok(())
    }
}
