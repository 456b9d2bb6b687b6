//! Writing a file so that a reader, or a crash, sees all of it or none.

use std::fs::{self, OpenOptions};
use std::path::Path;

use crate::Error;

/// Has `write` create the file at a temporary path, then flushes it and moves it to `path`.
/// Missing parent folders are made. If `write` fails, `path` is untouched.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&Path) -> std::io::Result<()>,
) -> Result<(), Error> {
    let attempt = || {
        let path = std::path::absolute(path)?;
        let parent = path.parent().unwrap_or(&path);
        fs::create_dir_all(parent)?;
        // A folder rather than a file, so that the result gets the user's usual permissions.
        let scratch = tempfile::Builder::new()
            .prefix(".partial-")
            .tempdir_in(parent)?;
        let partial = scratch.path().join("file");
        write(&partial)?;
        OpenOptions::new().write(true).open(&partial)?.sync_all()?;
        fs::rename(&partial, &path)
    };
    attempt().map_err(|error| Error::file(path, format!("cannot be written: {error}")))
}
