//! Learns which keys matter to each group of queries, and decides how many each head gets.
//!
//! - A [`Predictor`] projects Q and K to a few columns and selects keys from those. Its
//!   [`Optimizer`] trains it on a [`Sample`] of the true attention.
//! - A [`Profile`] keeps each head's sparsity and the recall that its predictor reaches.
//! - [`share_density`] and [`HeadProfile::density_for`] turn profiles into budgets.
//! - A [`Calibration`] tells the dispatcher when sparse attention is the faster kind.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use dsv_predictor::{Density, Key, Optimizer, Pattern, PredictorConfig, Sample};
//!
//! let (device, pattern) = (Device::flex(), Pattern::default());
//! let random = || Tensor::<4>::random([1, 2, 1024, 32], Distribution::Normal(0.0, 1.0), &device);
//! let (q, k) = (random(), random());
//!
//! let mut predictor = PredictorConfig::default().init(2, 32, Key::new(0, "weights"), &device)?;
//! let mut optimizer = Optimizer::new(&predictor);
//! let sample = Sample::for_learning(&q, &k, pattern, Key::new(0, "sample"))?;
//! let loss = predictor.study(&q, &k, &sample)?;
//! optimizer.step(&mut predictor, loss.gradient, 0.003);
//!
//! let selection = predictor.select(&q, &k, pattern, &[Density::new(0.25)?; 2])?;
//! assert_eq!(selection.density().get(), 0.25);
//! # Ok::<(), dsv_predictor::Error>(())
//! ```
//!
//! Items that these pages do not show are there for the other `dsv` crates, and may change in any
//! release.

mod audit;
mod budget;
mod dispatch;
mod loss;
mod optimizer;
mod overlap;
mod predictor;
mod profile;
mod sample;
mod shards;
#[cfg(test)]
mod tests;

pub use audit::Audit;
pub use budget::share_density;
pub use dispatch::Calibration;
pub use dsv_kernels::{Density, Error, Pattern, Selection, Summary, Unit};
pub use dsv_random::Key;
pub use loss::{Lesson, Loss, PredictorLoss};
pub use optimizer::Optimizer;
pub use overlap::critical_overlap;
pub use predictor::{Predictor, PredictorConfig, pooled};
pub use profile::{HeadProfile, Observation, Profile};
pub use sample::Sample;
pub use shards::{OneRank, Shards};
