/// Why ranks could not work together.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The run is over because of one rank. Every later call gives the same error.
    #[error("rank {rank} {reason}")]
    #[non_exhaustive]
    Lost {
        /// The rank at fault, among all of the run's.
        rank: usize,
        /// What it did.
        reason: String,
    },
    /// The ranks could not meet, or do not agree on what to run.
    #[error("{0}")]
    Start(String),
    /// The arguments do not fit together.
    #[error("{0}")]
    Invalid(String),
    /// The device, or a library that drives it, failed.
    #[error("the device failed: {0}")]
    Device(String),
    /// Attention refused its input.
    #[error(transparent)]
    Attention(#[from] dsv_kernels::Error),
    /// No plan or placement could be made.
    #[error(transparent)]
    Plan(#[from] dsv_planner::Error),
}

impl Error {
    /// The rank that died or fell silent, so that it could not give a reason of its own.
    pub fn vanished_rank(&self) -> Option<usize> {
        match self {
            Self::Lost { rank, reason } if !reason.starts_with("failed: ") => Some(*rank),
            _ => None,
        }
    }
}

/// For the seams that carry only attention's errors. [`Group::check`](crate::Group::check) gives
/// a lost rank's error back as it was.
impl From<Error> for dsv_kernels::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Attention(error) => error,
            Error::Device(problem) => Self::Device(problem),
            other => Self::Setting(other.to_string()),
        }
    }
}
