//! Puts the runs' numbers, the style and the scripts into one file.

use std::path::Path;
use std::{fs, io};

use serde::Serialize;

use crate::Error;
use crate::compare::{self, Setting};
use crate::gallery::Gallery;
use crate::run::{Point, Run, Warnings};

const TEMPLATE: &str = include_str!("web/page.html");
const STYLE: &str = concat!(
    include_str!("web/page.css"),
    include_str!("web/figures.css")
);
/// The files share one scope, and each uses only those before it.
const SCRIPT: &str = concat!(
    include_str!("web/dom.js"),
    include_str!("web/format.js"),
    include_str!("web/axes.js"),
    include_str!("web/chart.js"),
    include_str!("web/summary.js"),
    include_str!("web/curves.js"),
    include_str!("web/heads.js"),
    include_str!("web/dispatch.js"),
    include_str!("web/keys.js"),
    include_str!("web/time.js"),
    include_str!("web/samples.js"),
    include_str!("web/main.js"),
);

/// All that the scripts draw.
#[derive(Serialize)]
struct Report<'a> {
    runs: &'a [Run],
    /// Each run against the first.
    gaps: Vec<Vec<Point>>,
    settings: Vec<Setting<'a>>,
    gallery: Gallery,
    warnings: &'a [String],
}

/// Writes one HTML page for these run folders. The others are compared with the first.
///
/// `out` must end in `.html` or `.htm`, and its folder must exist. It is replaced whole or not at
/// all. Returns a warning for each optional file that is damaged and was left out.
pub fn write_page(runs: &[impl AsRef<Path>], out: &Path) -> Result<Vec<String>, Error> {
    check_out(out)?;
    let folders: Vec<&Path> = runs.iter().map(AsRef::as_ref).collect();
    if folders.is_empty() {
        return Err(Error::Invalid("a report needs at least one run".into()));
    }
    let mut warnings = Warnings::default();
    let runs = folders.iter().zip(compare::labels(&folders));
    let runs = runs.map(|(folder, label)| Run::read(folder, label, &mut warnings));
    let runs = runs.collect::<Result<Vec<_>, _>>()?;
    let gallery = Gallery::new(&runs, &mut warnings);
    let report = Report {
        runs: &runs,
        gaps: runs
            .iter()
            .map(|run| compare::gaps(&runs[0].metrics, &run.metrics))
            .collect(),
        settings: compare::settings(&runs),
        gallery,
        warnings: &warnings.0,
    };
    dsv_common::write_atomically(out, |partial| fs::write(partial, render(&report)?))
        .map_err(|error| Error::file(out, error))?;
    Ok(warnings.0)
}

fn check_out(out: &Path) -> Result<(), Error> {
    let extension = out.extension().unwrap_or_default().to_ascii_lowercase();
    if extension != "html" && extension != "htm" {
        return Err(Error::file(
            out,
            "a report's name must end in .html or .htm",
        ));
    }
    let parent = out.parent().filter(|parent| !parent.as_os_str().is_empty());
    let folder = parent.unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return Err(Error::file(
            out,
            format!("there is no folder {}; create it first", folder.display()),
        ));
    }
    dsv_common::remove_partial_files(folder);
    if out.is_dir() {
        return Err(Error::file(out, "is a folder; name a file"));
    }
    Ok(())
}

fn render(report: &Report) -> io::Result<String> {
    // Escaping `<` keeps a caption from closing the script element.
    let data = serde_json::to_string(report)?.replace('<', "\\u003c");
    // The data goes in last, so that no caption is taken for a placeholder.
    Ok(TEMPLATE
        .replace("/* style */", STYLE)
        .replace("/* script */", SCRIPT)
        .replace("/* data */", &data))
}
