//! Puts the runs' numbers, the style and the scripts into one file.

use std::path::Path;

use crate::Error;

/// Writes one HTML page for these run folders.
pub fn write_page(runs: &[impl AsRef<Path>], out: &Path) -> Result<Vec<String>, Error> {
    for run in runs {
        let path = run.as_ref().join("metrics.jsonl");
        path.metadata()
            .map_err(|error| Error::unreadable(&path, error))?;
    }
    let page = format!(
        "<!doctype html><title>dsv report</title>{} runs",
        runs.len()
    );
    std::fs::write(out, page).map_err(|error| Error::unwritable(out, error))?;
    Ok(Vec::new())
}
