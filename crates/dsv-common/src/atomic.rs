//! Writing a file so that a reader, or a crash, sees all of it or none.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

/// Exports used the second name before they shared this code.
const PREFIXES: [&str; 2] = [".partial-", ".unfinished-"];
/// Where a lock cannot be tried, a scratch folder counts as abandoned after this long.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// A hidden folder for work in progress, which is removed when this is dropped. It is locked, so
/// [`remove_partial_files`] can tell it from one whose process was killed.
#[derive(Debug)]
pub struct Scratch {
    folder: TempDir,
    _lock: Option<File>,
}

impl Scratch {
    /// A new one in `parent`, which is made if it is missing.
    pub fn new(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        loop {
            let folder = TempDir::with_prefix_in(PREFIXES[0], parent)?;
            let _lock = File::open(&folder)
                .ok()
                .filter(|it| it.lock_shared().is_ok());
            // A sweep may have come before the lock.
            if folder.path().exists() {
                return Ok(Self { folder, _lock });
            }
        }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// Has `write` create the file at a temporary path, then flushes it and moves it to `path`.
/// Missing parent folders are made. If `write` fails, `path` is untouched.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let attempt = || {
        let path = std::path::absolute(path)?;
        let parent = path.parent().unwrap_or(&path);
        // A folder rather than a file, so that the result gets the user's usual permissions.
        let scratch = Scratch::new(parent)?;
        let partial = scratch.path().join("file");
        write(&partial)?;
        OpenOptions::new().write(true).open(&partial)?.sync_all()?;
        fs::rename(&partial, &path)
    };
    attempt().map_err(|error| io::Error::new(error.kind(), format!("cannot be written: {error}")))
}

/// Removes each [`Scratch`] in `folder` that no live process owns.
pub fn remove_partial_files(folder: &Path) {
    for entry in fs::read_dir(Path::new(".").join(folder))
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = entry.file_name();
        if !PREFIXES
            .iter()
            .any(|it| name.to_string_lossy().starts_with(it))
        {
            continue;
        }
        let held = File::open(entry.path());
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_abandoned = match held.as_ref().map(File::try_lock) {
            Ok(Ok(())) => true,
            Ok(Err(TryLockError::WouldBlock)) => false,
            _ => age() > Some(ABANDONED),
        };
        if is_abandoned {
            // A failure only wastes space.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
