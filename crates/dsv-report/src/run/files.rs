//! Reads JSON and JSON Lines, and refuses newer versions of them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::records::VERSION;

pub fn check_version(path: &Path, version: Option<u64>, newest: u32) -> Result<(), Error> {
    match version {
        Some(version) if version > newest.into() => Err(Error::Newer {
            path: path.to_owned(),
            version,
        }),
        _ => Ok(()),
    }
}

pub fn json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = fs::read(path).map_err(|error| Error::unreadable(path, error))?;
    check_version(path, version_of(&bytes), VERSION)?;
    serde_json::from_slice(&bytes).map_err(|error| Error::file(path, error))
}

/// Hands each line to `take`, which may refuse it with a cause. A last line that is cut short is
/// skipped, because the run may be writing it.
pub fn json_lines<T: DeserializeOwned>(
    path: &Path,
    mut take: impl FnMut(T) -> Result<(), String>,
) -> Result<(), Error> {
    let unreadable = |error| Error::unreadable(path, error);
    let mut reader = BufReader::new(File::open(path).map_err(unreadable)?);
    let mut line = Vec::new();
    let mut number = 0;
    loop {
        line.clear();
        number += 1;
        reader.read_until(b'\n', &mut line).map_err(unreadable)?;
        check_version(path, version_of(&line), VERSION)?;
        let whole = line.ends_with(b"\n");
        let taken = match serde_json::from_slice(&line) {
            Ok(value) => take(value),
            Err(_) if !whole || line.trim_ascii().is_empty() => Ok(()),
            Err(error) => Err(without_position(&error)),
        };
        taken.map_err(|cause| Error::file(path, format!("line {number}: {cause}")))?;
        if !whole {
            return Ok(());
        }
    }
}

/// Read apart from the rest, whose shape a newer version may have changed.
fn version_of(json: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u64>,
    }
    serde_json::from_slice::<Versioned>(json).ok()?.version
}

/// The parser saw one line, so its position would mislead.
fn without_position(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().replace(&position, "")
}
