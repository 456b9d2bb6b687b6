//! Trains a video diffusion transformer in two stages, first with dense attention and then with
//! sparse, and evaluates and samples the result. Each function here is one command of `dsv`.
//!
//! ```
//! use dsv_train::{Settings, train};
//!
//! let folder = tempfile::tempdir()?;
//! let mut settings = Settings::default();
//! settings.set("device", "cpu")?;
//! settings.set("out", folder.path().join("run"))?;
//! settings.set("data.cache", folder.path().join("cache"))?;
//! settings.set("data.size", "2x16x16")?;
//! settings.set("train.steps", 2)?;
//! let run = train(&settings, false, &mut |_| {})?;
//! assert!(run.join("sample.gif").is_file());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backward;
mod batch;
mod checkpoint;
mod config;
mod data;
mod device;
mod doctor;
mod error;
mod eval;
mod memory;
mod metrics;
mod network;
mod optimizer;
mod parameters;
mod run;
mod sample;
mod trainer;

pub use config::Settings;
pub use data::{check, prepare};
pub use device::DeviceChoice;
pub use doctor::{Checks, doctor};
pub use error::Error;
pub use eval::{BlockEvaluation, Evaluation, evaluate};
pub use metrics::Metrics;
pub use sample::sample;
pub use trainer::train;

/// News from a job that is under way.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A line for the log.
    Note(String),
    /// Progress in reading clips, or a skipped one.
    Data(dsv_data::Event),
    /// A training step has ended.
    Step {
        /// What the step adds to `metrics.jsonl`.
        metrics: Metrics,
        /// The run's last step.
        total: u64,
    },
    /// A sampling step has ended.
    Sampling {
        /// Steps done.
        done: usize,
        /// Steps in all.
        total: usize,
    },
}

/// Receives the [`Event`]s of a job.
pub type Report<'a> = dyn FnMut(Event) + 'a;
