//! Shows what training runs did.
//!
//! - [`write_page`] turns run folders into one HTML page that needs no network.
//! - A [`Board`] writes the event files that TensorBoard reads.
//! - [`frechet_distance`] compares the features of samples with those of real clips.
//!
//! ```
//! use dsv_report::{Board, write_page};
//!
//! let folder = tempfile::tempdir()?;
//! let run = folder.path();
//! let step = r#"{"step": 1, "stage": 1, "loss": 0.9, "density": 1, "seconds": 0.2}"#;
//! std::fs::write(run.join("run.toml"), "version = 1")?;
//! std::fs::write(run.join("metrics.jsonl"), step)?;
//!
//! Board::open(&run.join("tensorboard"), 1)?.scalars(1, &[("loss", 0.9)])?;
//! let warnings = write_page(&[run], &run.join("report.html"))?;
//! assert!(warnings.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt::Display;
use std::path::{Path, PathBuf};

mod board;
mod compare;
mod frechet;
mod gallery;
mod lines;
mod page;
mod picture;
#[doc(hidden)]
pub mod records;
mod run;
mod thin;

pub use board::Board;
pub use frechet::frechet_distance;
pub use page::write_page;

/// Why a page, an event or a distance could not be made.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read, understood or written.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A later release wrote this file.
    #[error("{}: its version, {version}, is newer than this release reads; update dsv", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// The version that it states.
        version: u64,
    },
    /// The arguments are out of range or do not fit together.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    fn file(path: &Path, cause: impl Display) -> Self {
        Self::File {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }

    fn unreadable(path: &Path, cause: impl Display) -> Self {
        Self::file(path, format!("cannot be read: {cause}"))
    }

    fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::file(path, format!("cannot be written: {cause}"))
    }
}
