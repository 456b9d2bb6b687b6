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
mod base_weights;
mod batch;
mod checkpoint;
mod checkpointer;
mod cluster;
mod config;
mod crop;
mod data;
mod device;
#[cfg(test)]
mod devices;
mod distill;
mod doctor;
mod encoders;
mod error;
mod eval;
mod event;
mod export;
mod gallery;
mod generate;
mod hub;
mod latent_file;
mod load;
mod loader;
mod memory;
mod metrics;
mod optimizer;
mod parameters;
mod plan;
mod precheck;
mod pretrained;
mod ranks;
mod record;
mod resume;
mod run;
mod sample;
mod sample_folder;
mod schedule;
mod sparsify;
mod start;
mod step;
mod stopwatch;
mod stored;
mod tensor_file;
mod trained;
mod trainer;

pub use cluster::measure_cluster;
pub use config::Settings;
pub use data::{check, prepare};
pub use device::DeviceChoice;
pub use doctor::{Checks, doctor};
pub use error::Error;
pub use eval::{
    AttentionEvaluation, BlockEvaluation, Evaluation, SampleEvaluation, SampleQuality, evaluate,
    evaluate_model,
};
pub use event::{Event, Report};
pub use export::export;
pub use metrics::{Metrics, Parts};
pub use plan::{Fit, clip_tokens, fit, plan};
pub use precheck::check_ranks;
pub use ranks::Ranks;
pub use sample::{sample, sample_model};
pub use sample_folder::{Takes, sample_prompts};
pub use sparsify::{Fidelity, Nearness, sparsify};
pub use start::{Outcome, effective_config, train, train_model};
