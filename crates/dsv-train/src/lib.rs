//! Trains a video diffusion transformer with sparse attention, from its first step or after a dense
//! stage, and evaluates and samples the result. Each function here is one command of `dsv`.
//!
//! ```
//! use std::sync::atomic::AtomicBool;
//!
//! use dsv_train::{Ranks, Settings, train};
//!
//! let folder = tempfile::tempdir()?;
//! let mut settings = Settings::default();
//! settings.set("device", "cpu")?;
//! settings.set("out", folder.path().join("run"))?;
//! settings.set("data.cache", folder.path().join("cache"))?;
//! settings.set("data.size", "2x16x16")?;
//! settings.set("train.steps", 2)?;
//! let (ranks, stop) = (Ranks::default(), AtomicBool::new(false));
//! let outcome = train(&settings, false, &ranks, &stop, &mut |_| {})?;
//! assert!(outcome.run.join("sample.gif").is_file());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backward;
mod base;
mod batch;
mod checkpoint;
mod checkpointer;
mod config;
mod crop;
mod data;
mod device;
mod doctor;
mod encoders;
mod error;
mod eval;
mod export;
mod hub;
mod loader;
mod memory;
mod metrics;
mod network;
mod optimizer;
mod parameters;
mod plan;
mod pretrained;
mod ranks;
mod record;
mod resume;
mod run;
mod sample;
mod schedule;
mod start;
mod step;
mod stopwatch;
mod tensor_file;
mod trainer;
mod view;

pub use config::Settings;
pub use data::{check, prepare};
pub use device::DeviceChoice;
pub use doctor::{Checks, doctor};
pub use error::Error;
pub use eval::{
    AttentionEvaluation, BlockEvaluation, Evaluation, SampleEvaluation, SampleQuality, evaluate,
    evaluate_model,
};
pub use export::export;
pub use metrics::{Metrics, Parts};
pub use plan::plan;
pub use ranks::Ranks;
pub use sample::{Takes, sample, sample_model, sample_prompts};
pub use start::{Outcome, effective_config, train, train_model};

/// News from a job that is under way.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A line for the log.
    Note(String),
    /// Progress in reading clips, or a skipped one.
    Data(dsv_data::Event),
    /// Part of a pretrained model has arrived from the hub.
    #[non_exhaustive]
    Download {
        /// The file's name.
        file: String,
        /// Bytes so far.
        done: u64,
        /// Bytes in all, if the hub says.
        total: Option<u64>,
    },
    /// Everything is loaded and the steps begin. From here on the stop flag is watched.
    #[non_exhaustive]
    Training {
        /// The run's folder.
        run: std::path::PathBuf,
        /// Steps already done.
        step: u64,
    },
    /// A training step has ended.
    #[non_exhaustive]
    Step {
        /// What the step adds to `metrics.jsonl`.
        metrics: Metrics,
        /// The run's last step.
        total: u64,
    },
    /// A sampling step has ended, or in a job of many samples a whole one.
    #[non_exhaustive]
    Sampling {
        /// How many have.
        done: usize,
        /// How many there are.
        total: usize,
    },
}

/// Receives the [`Event`]s of a job.
pub type Report<'a> = dyn FnMut(Event) + 'a;
