//! Writing a file so that a reader, or a crash, sees all of it or none.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::Path;

const PARTIAL: &str = ".partial-";

/// Has `write` create the file at a temporary path, then flushes it and moves it to `path`.
/// Missing parent folders are made. If `write` fails, `path` is untouched.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let attempt = || {
        let path = std::path::absolute(path)?;
        let parent = path.parent().unwrap_or(&path);
        fs::create_dir_all(parent)?;
        // A folder rather than a file, so that the result gets the user's usual permissions.
        let scratch = tempfile::Builder::new()
            .prefix(PARTIAL)
            .tempdir_in(parent)?;
        let partial = scratch.path().join("file");
        write(&partial)?;
        OpenOptions::new().write(true).open(&partial)?.sync_all()?;
        fs::rename(&partial, &path)
    };
    attempt().map_err(|error| io::Error::new(error.kind(), format!("cannot be written: {error}")))
}

/// Removes what killed calls of [`write_atomically`] left in `folder`. None may be under way there.
pub fn remove_partial_files(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            // What stays only takes space.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
