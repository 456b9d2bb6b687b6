//! Converts one parameter between Burn's layout and PyTorch's.

use burn::tensor::{Element, TensorData, bf16};
use rayon::prelude::*;

use crate::{Error, PATCH};

/// Rows that are transposed together, so that each line of the cache is read once.
const BAND: usize = 32;

/// One parameter, as the model holds it and as diffusers stores it.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    pub name: String,
    pub shape: Vec<usize>,
    pub trains: bool,
}

impl Slot {
    pub fn stored_shape(&self) -> Vec<usize> {
        match self.shape[..] {
            [inputs, outputs] if self.is_convolution() => {
                vec![outputs, inputs / (PATCH * PATCH), 1, PATCH, PATCH]
            }
            [inputs, outputs] => vec![outputs, inputs],
            _ => self.shape.clone(),
        }
    }

    fn is_convolution(&self) -> bool {
        self.name == "patch_embedding.weight"
    }

    /// For each input of a matrix, its place in the stored row. A token keeps its channels last,
    /// and a PyTorch convolution has them first.
    fn stored_inputs(&self, inputs: usize) -> Vec<usize> {
        let cells = if self.is_convolution() {
            PATCH * PATCH
        } else {
            1
        };
        let channels = inputs / cells;
        (0..inputs)
            .map(|input| input % channels * cells + input / channels)
            .collect()
    }

    /// Burn keeps a matrix as `[inputs, outputs]`, and PyTorch the other way round.
    pub fn pack(&self, values: Vec<f32>) -> TensorData {
        let [inputs, outputs] = self.shape[..] else {
            return TensorData::new(values, self.stored_shape());
        };
        let (places, mut stored) = (self.stored_inputs(inputs), vec![0.0; values.len()]);
        let bands = stored.par_chunks_mut(BAND * inputs).enumerate();
        bands.for_each(|(band, rows)| {
            for (input, &place) in places.iter().enumerate() {
                let column = rows[place..].iter_mut().step_by(inputs);
                let row = &values[input * outputs + band * BAND..];
                column.zip(row).for_each(|(to, from)| *to = *from);
            }
        });
        TensorData::new(stored, self.stored_shape())
    }

    /// Undoes [`pack`](Self::pack) on what a caller has read.
    pub fn unpack<E: Element>(&self, data: Result<TensorData, String>) -> Result<Vec<E>, Error> {
        let fail = |problem| Error::Parameter {
            name: self.name.clone(),
            problem,
        };
        let data = data.map_err(fail)?;
        let found = data.shape().to_vec();
        let needed = self.stored_shape();
        if found != needed {
            return Err(fail(format!(
                "its shape is {found:?}, but the model needs {needed:?}"
            )));
        }
        if let Ok(stored) = data.as_slice::<bf16>() {
            return Ok(self.transposed(stored));
        }
        let stored = data.try_into_vec_as::<f32>();
        Ok(self.transposed(&stored.map_err(|error| fail(error.to_string()))?))
    }

    /// Converts the values in the same pass.
    fn transposed<S: Element, E: Element>(&self, stored: &[S]) -> Vec<E> {
        let [inputs, outputs] = self.shape[..] else {
            return stored.iter().map(|value| value.elem()).collect();
        };
        let mut values = bytemuck::zeroed_vec::<E>(stored.len());
        let places = self.stored_inputs(inputs);
        let bands = values
            .par_chunks_mut(BAND * outputs)
            .zip(places.par_chunks(BAND));
        bands.for_each(|(rows, places)| {
            // In squares, since whole columns would evict one another from the cache.
            for (band, sources) in stored.chunks(BAND * inputs).enumerate() {
                for (row, &place) in rows.chunks_mut(outputs).zip(places) {
                    let column = sources[place..].iter().step_by(inputs);
                    row[band * BAND..]
                        .iter_mut()
                        .zip(column)
                        .for_each(|(to, from)| *to = from.elem());
                }
            }
        });
        values
    }
}
