//! What tells the runs apart: their labels, their settings and their held-out losses.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::run::{MOST_POINTS, Metrics, Point, Run};
use crate::thin::spread;

/// Shown even where the runs agree.
const MAIN_SETTINGS: [&str; 4] = ["model.preset", "data.size", "attention.mode", "seed"];

/// Each folder's name, with as many of its parents as make it unique. A folder that is given
/// twice gets a number.
pub fn labels(folders: &[&Path]) -> Vec<String> {
    let resolve = |folder: &&Path| folder.canonicalize().unwrap_or_else(|_| folder.into());
    let paths: Vec<PathBuf> = folders.iter().map(resolve).collect();
    let mut labels = Vec::new();
    for path in &paths {
        let parts: Vec<_> = path.iter().collect();
        let is_unique = |end: &PathBuf| {
            paths
                .iter()
                .all(|other| other == path || !other.ends_with(end))
        };
        let mut ends = (0..parts.len())
            .rev()
            .map(|start| parts[start..].iter().collect());
        let name = ends.find(is_unique).unwrap_or_else(|| path.clone());
        let mut label = name.display().to_string();
        for copy in 2.. {
            if !labels.contains(&label) {
                break;
            }
            label = format!("{} ({copy})", name.display());
        }
        labels.push(label);
    }
    labels
}

/// One setting's value in each run.
#[derive(Serialize)]
pub struct Setting<'a> {
    key: &'a str,
    values: Vec<Option<&'a String>>,
}

/// The main settings, then those that differ.
pub fn settings(runs: &[Run]) -> Vec<Setting<'_>> {
    let setting = |key| Setting {
        key,
        values: runs.iter().map(|run| run.settings.get(key)).collect(),
    };
    let main = MAIN_SETTINGS.into_iter().map(setting);
    let main = main.filter(|setting| setting.values.iter().any(Option::is_some));
    let keys = runs
        .iter()
        .flat_map(|run| run.settings.keys().map(String::as_str));
    let others: BTreeSet<&str> = keys.filter(|key| !MAIN_SETTINGS.contains(key)).collect();
    let differs = |setting: &Setting| {
        setting
            .values
            .iter()
            .any(|value| *value != setting.values[0])
    };
    main.chain(others.into_iter().map(setting).filter(differs))
        .collect()
}

/// The run's held-out loss over the baseline's, less 1, at the steps at which both measured it.
pub fn gaps(baseline: &Metrics, run: &Metrics) -> Vec<Point> {
    let gap = |point: &Point| {
        let found = baseline
            .held_out
            .binary_search_by(|other| other.step.total_cmp(&point.step));
        let value = point.value / baseline.held_out[found.ok()?].value - 1.0;
        value.is_finite().then_some(Point { value, ..*point })
    };
    let gaps: Vec<Point> = run.held_out.iter().filter_map(gap).collect();
    spread(&gaps, MOST_POINTS)
}
