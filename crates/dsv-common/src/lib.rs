//! What the crates of `dsv` share, whether they use Burn or not.
//!
//! ```
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("new/note.txt");
//! dsv_common::write_atomically(&path, |partial| std::fs::write(partial, "whole"))?;
//! assert_eq!(std::fs::read_to_string(path)?, "whole");
//! # Ok::<(), std::io::Error>(())
//! ```

mod atomic;

pub use atomic::{Scratch, remove_partial_files, write_atomically};

/// With the tail, each run of this many keys also enters the softmax as its mean.
pub const TAIL_RUN: usize = 64;
