//! How sparse each head is, and how much of its attention the selection finds at each density.

use burn::tensor::Tensor;
use dsv_kernels::{Density, Error, Summary};
use serde::{Deserialize, Serialize};

use crate::predictor::scoring_type;
use crate::sample::rows_at;
use crate::shards::count_critical_keys;
use crate::{OneRank, PredictorLoss, Sample, Shards};

/// The densities at which recall is kept; between them it is interpolated.
pub(crate) const GRID: [f32; 12] = [
    0.0, 0.015625, 0.03125, 0.0625, 0.09375, 0.125, 0.1875, 0.25, 0.375, 0.5, 0.75, 1.0,
];

/// A query's critical keys are the fewest that hold this share of its attention.
pub(crate) const CRITICAL_MASS: f32 = 0.9;

/// Sampled queries whose critical keys are counted. Each costs a pass over all keys.
const CRITICAL_QUERIES: usize = 16;

/// The weight of the past in the moving average.
const SMOOTHING: f32 = 0.9;

/// One layer's measurements on one batch, still on the device.
#[derive(Clone, Debug)]
pub struct Observation {
    /// `[batch, heads, groups, units]`
    mass: Tensor<4>,
    predicted: Tensor<4>,
    /// For each group, or for none, the units that are taken first whatever their scores.
    first: Vec<Vec<usize>>,
    /// `[batch, heads, queries]`
    critical: Tensor<3>,
    keys: usize,
    unit: usize,
}

impl Observation {
    /// Sets a loss's prediction beside its sample's truth, and counts critical keys.
    pub fn new(sample: &Sample, loss: &PredictorLoss, k: &Tensor<4>) -> Result<Self, Error> {
        Self::of_scores(sample, loss.predicted.clone(), k, &OneRank)
    }

    /// Sets a selection beside its sample's truth. Each sampled group takes the units that `first`
    /// lists, then the others by the products of this rank's `summaries` of queries and keys. Every
    /// rank gets the same observation.
    #[doc(hidden)]
    pub fn of_selection(
        sample: &Sample,
        first: Vec<Vec<usize>>,
        summaries: Option<[Summary; 2]>,
        k: &Tensor<4>,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        let scores = match summaries {
            Some([queries, keys]) => {
                let rows = sample.rows(&queries, shards)?.cast(scoring_type(k));
                let each = rows.dims()[2] / sample.groups.len();
                let keys = shards.join_summaries(keys)?;
                keys.scores(&rows, each, sample.pattern.unit())?
            }
            None => sample.mass.zeros_like(),
        };
        Ok(Self {
            first,
            ..Self::of_scores(sample, scores, k, shards)?
        })
    }

    fn of_scores(
        sample: &Sample,
        predicted: Tensor<4>,
        k: &Tensor<4>,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        let count = sample.queries.dims()[2];
        let queries = rows_at(
            sample.queries.clone(),
            (0..count).step_by(count.div_ceil(CRITICAL_QUERIES)),
        );
        Ok(Self {
            mass: sample.mass.clone(),
            predicted,
            first: Vec::new(),
            critical: count_critical_keys(&queries, k, CRITICAL_MASS, shards)?,
            keys: shards.tokens(k.dims()[2]),
            unit: sample.pattern.unit().keys(),
        })
    }

    /// The same truth beside other scores, laid out as the mass is.
    pub(crate) fn ranked_by(&self, predicted: Tensor<4>) -> Self {
        Self {
            predicted,
            first: Vec::new(),
            ..self.clone()
        }
    }

    /// Reads the measurements back, and averages them for each head.
    pub fn read(&self) -> Vec<HeadProfile> {
        let [batch, heads, groups, units] = self.mass.dims();
        let queries = self.critical.dims()[2];
        let [mass, mut predicted] =
            [&self.mass, &self.predicted].map(|x| x.to_data().iter().collect::<Vec<f32>>());
        let mut profiles = vec![
            HeadProfile {
                sparsity: 1.0,
                recall: [0.0; GRID.len()],
                best: [0.0; GRID.len()]
            };
            heads
        ];
        let lines = mass.chunks(units).zip(predicted.chunks_mut(units));
        for (line, (mass, predicted)) in lines.enumerate() {
            // Scores are at most 1, so values from 2 up put the required units first.
            let first = self.first.get(line % groups).into_iter().flatten();
            for (place, &unit) in first.rev().enumerate() {
                predicted[unit] = 2.0 + place as f32;
            }
            let head = &mut profiles[line / groups % heads];
            for (total, ranking) in [(&mut head.recall, &*predicted), (&mut head.best, mass)] {
                let curve = self.recall_curve(mass, ranking);
                total
                    .iter_mut()
                    .zip(curve)
                    .for_each(|(total, recall)| *total += recall / (batch * groups) as f32);
            }
        }
        for (index, count) in self.critical.to_data().iter::<f32>().enumerate() {
            profiles[index / queries % heads].sparsity -=
                count / (self.keys * batch * queries) as f32;
        }
        profiles
    }

    /// The mass held at each density of the grid, when units are taken in the order of `ranking`.
    /// Part of a unit holds that part of its mass.
    fn recall_curve(&self, mass: &[f32], ranking: &[f32]) -> [f32; GRID.len()] {
        let mut order: Vec<usize> = (0..mass.len()).collect();
        order.sort_by(|&a, &b| ranking[b].total_cmp(&ranking[a]));
        let mut order = order.into_iter().peekable();
        let mut taken = 0.0;
        let mut held = 0.0;
        GRID.map(|density| {
            let wanted = f64::from(density) * self.keys as f64;
            while let Some(&unit) = order.peek() {
                let size = self.unit.min(self.keys - unit * self.unit) as f64;
                let mass = f64::from(mass[unit]);
                if taken + size > wanted {
                    return (held + mass * (wanted - taken) / size) as f32;
                }
                (taken, held) = (taken + size, held + mass);
                order.next();
            }
            held as f32
        })
    }
}

/// What is known of one head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadProfile {
    sparsity: f32,
    pub(crate) recall: [f32; GRID.len()],
    best: [f32; GRID.len()],
}

impl HeadProfile {
    /// The mean share of keys outside the fewest that hold 90% of a query's attention.
    pub fn sparsity(&self) -> f32 {
        self.sparsity
    }

    /// The share of attention that the predictor's selection holds at `density`.
    pub fn recall(&self, density: Density) -> f32 {
        interpolate(&GRID, &self.recall, density.get())
    }

    /// The same for the best possible selection of the same unit.
    pub(crate) fn best_recall(&self, density: Density) -> f32 {
        interpolate(&GRID, &self.best, density.get())
    }

    /// The density at which the predictor's selection holds `mass` of the attention. At 0.9 this is
    /// the DSV paper's budget.
    pub fn density_for(&self, mass: f32) -> Density {
        Density::saturating(interpolate(&self.recall, &GRID, mass))
    }

    /// Every measured number. The mean of each over batches is the profile of them all.
    #[doc(hidden)]
    pub fn values(&mut self) -> impl Iterator<Item = &mut f32> {
        self.recall
            .iter_mut()
            .chain(&mut self.best)
            .chain([&mut self.sparsity])
    }

    #[cfg(test)]
    pub(crate) fn from_curve(curve: impl Fn(f32) -> f32) -> Self {
        Self {
            sparsity: 0.0,
            recall: GRID.map(&curve),
            best: GRID.map(&curve),
        }
    }
}

fn all_values(heads: &mut [HeadProfile]) -> impl Iterator<Item = &mut f32> {
    heads.iter_mut().flat_map(HeadProfile::values)
}

/// The broken line through (`xs`, `ys`) at `x`; `xs` ascends.
fn interpolate(xs: &[f32], ys: &[f32], x: f32) -> f32 {
    match xs.iter().position(|&end| end >= x) {
        Some(0) => ys[0],
        Some(i) => ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1]),
        None => ys[ys.len() - 1],
    }
}

/// The moving average of every block's observations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    blocks: Vec<Vec<HeadProfile>>,
}

impl Profile {
    /// For `blocks` layers, none of them observed yet.
    pub fn new(blocks: usize) -> Self {
        Self {
            blocks: vec![Vec::new(); blocks],
        }
    }

    /// Averages in what [`Observation::read`] returned for `block`, unless any of it is not finite.
    pub fn update(&mut self, block: usize, mut heads: Vec<HeadProfile>) {
        if all_values(&mut heads).any(|value| !value.is_finite()) {
            return;
        }
        let past = all_values(&mut self.blocks[block]);
        for (new, old) in all_values(&mut heads).zip(past) {
            *new = SMOOTHING * *old + (1.0 - SMOOTHING) * *new;
        }
        self.blocks[block] = heads;
    }

    /// One [`update`](Self::update) with the mean of a step's `batches`, of those that are finite.
    #[doc(hidden)]
    pub fn update_with_mean(&mut self, block: usize, mut batches: Vec<Vec<HeadProfile>>) {
        batches.retain_mut(|heads| all_values(heads).all(|value| value.is_finite()));
        let count = batches.len() as f32;
        let sum = batches.into_iter().reduce(|mut sum, mut heads| {
            all_values(&mut sum)
                .zip(all_values(&mut heads))
                .for_each(|(sum, value)| *sum += *value);
            sum
        });
        if let Some(mut heads) = sum {
            all_values(&mut heads).for_each(|sum| *sum /= count);
            self.update(block, heads);
        }
    }

    /// Each block's heads; none for a block that has not been observed.
    pub fn blocks(&self) -> &[Vec<HeadProfile>] {
        &self.blocks
    }

    /// (recall - density) / (best recall - density) over all observed heads: 0 for predictors no
    /// better than chance, 1 for perfect ones or when there is nothing to choose.
    pub fn skill(&self, density: Density) -> Option<f32> {
        let gains = self.blocks.iter().flatten().map(|head| {
            [head.recall(density), head.best_recall(density)].map(|recall| recall - density.get())
        });
        let [gained, possible] = gains.reduce(|a, b| [a[0] + b[0], a[1] + b[1]])?;
        Some(if possible > 1e-4 {
            gained / possible
        } else {
            1.0
        })
    }
}
