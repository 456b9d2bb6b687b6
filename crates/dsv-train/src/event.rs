//! What a job tells its caller.

use crate::Metrics;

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
