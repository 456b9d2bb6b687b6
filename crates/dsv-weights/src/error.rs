//! What can go wrong between a model's name and its values.

use std::io;
use std::path::{Path, PathBuf};

/// Each message is complete: it names the model or file, the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder, the model or one of its files does not exist, or the hub withholds it.
    #[error("{0}")]
    Missing(String),
    /// A file is not in the cache, and the hub does not answer or may not be asked.
    #[error("{0}")]
    Unreachable(String),
    /// A file is damaged, or is not what its name says.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Malformed {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A tensor is missing, left over or of the wrong shape.
    #[error("the weights of {model} do not fit its config: {problem}")]
    #[non_exhaustive]
    Mismatch {
        /// The folder or hub id.
        model: String,
        /// The first tensor that does not fit.
        problem: String,
    },
    /// The system refused a read or a write.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    pub(crate) fn malformed(path: &Path, problem: impl ToString) -> Self {
        Self::Malformed {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}
