//! Why a job stopped.

use std::path::{Path, PathBuf};

/// Each message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is unknown, out of range or at odds with another.
    #[error("{0}")]
    Config(String),
    /// The device is absent, too small or not working.
    #[error("{0}")]
    Device(String),
    /// A run's folder or one of its files cannot be used.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The cause and the fix.
        problem: String,
    },
    /// A checkpoint is not as it was written.
    #[error("{}: damaged checkpoint ({cause})", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// How that shows.
        cause: String,
    },
    /// The metrics or a checkpoint could not be written. What was saved before is whole.
    #[error("{cause}; the run is safe at step {step}, and --resume goes on from there")]
    Unsaved {
        /// The file and the system's reason.
        cause: String,
        /// The step that the run would resume from.
        step: u64,
    },
    /// Several steps in a row had a loss or a gradient that is not finite. None was applied.
    #[error(
        "the {count} steps up to {step} gave a loss or gradient that is not finite, and the run is \
         saved without them; check their clips, or resume an older checkpoint with a lower \
         train.learning_rate"
    )]
    Diverged {
        /// The last of them.
        step: u64,
        /// How many.
        count: u64,
    },
    /// Reading clips or writing a video failed.
    #[error(transparent)]
    Data(#[from] dsv_data::Error),
    /// An encoder refused its settings or input.
    #[error(transparent)]
    Encoder(#[from] dsv_encoders::Error),
    /// A pretrained model's files are missing, damaged or do not fit its config.
    #[error(transparent)]
    Weights(#[from] dsv_weights::Error),
    /// The ranks could not meet, or one of them failed.
    #[error(transparent)]
    Ranks(#[from] dsv_comm::Error),
    /// No plan could be made for the cluster.
    #[error(transparent)]
    Plan(#[from] dsv_planner::Error),
    /// A record for TensorBoard or a distance could not be made.
    #[error(transparent)]
    Report(#[from] dsv_report::Error),
    /// The model refused its settings, weights or input.
    #[error(transparent)]
    Model(#[from] dsv_dit::Error),
    /// Attention refused its settings or input.
    #[error(transparent)]
    Attention(#[from] dsv_attention::Error),
}

impl From<dsv_pipeline::Error> for Error {
    fn from(error: dsv_pipeline::Error) -> Self {
        use dsv_pipeline::Error as Theirs;
        match error {
            Theirs::Unsupported { path, problem } => Self::File { path, problem },
            Theirs::Data(error) => error.into(),
            Theirs::Encoder(error) => error.into(),
            Theirs::Weights(error) => error.into(),
            Theirs::Ranks(error) => error.into(),
            Theirs::Model(error) => error.into(),
            Theirs::Attention(error) => error.into(),
            other => Self::Config(other.to_string()),
        }
    }
}

impl Error {
    /// The rank that died or fell silent, if that is why the job stopped.
    pub fn vanished_rank(&self) -> Option<usize> {
        match self {
            Self::Ranks(error) => error.vanished_rank(),
            _ => None,
        }
    }

    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }

    /// For `map_err`: names the path that an I/O call failed on.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::file(path, error)
    }
}
