//! Words serde's complaints about a config for the person who wrote it.

use toml::{Table, Value};

use crate::Error;

/// The least share of letters that a suggested key has in common with an unknown one.
const NEAR: f64 = 0.6;

pub(super) fn bad_value(key: &str, message: &str) -> Error {
    let message = message.trim().replace("unknown variant", "unknown value");
    let kinds = [
        ("u64", "a whole number"),
        ("u32", "a whole number"),
        ("usize", "a whole number"),
        ("f32", "a number"),
        ("f64", "a number"),
    ];
    let plain = |text: String, (kind, words)| {
        text.replace(&format!("expected {kind}"), &format!("expected {words}"))
    };
    Error::Config(format!("{key}: {}", kinds.into_iter().fold(message, plain)))
}

/// `known` holds the keys that have defaults, so that one in the wrong table can be placed.
pub(super) fn explain(error: &serde_path_to_error::Error<toml::de::Error>, known: &Table) -> Error {
    let key = error.path().to_string();
    let message = error.inner().message();
    let Some(names) = message.strip_prefix("unknown field ") else {
        return bad_value(&key, message);
    };
    // "`stepz`, expected one of `steps`, `batch`"
    let mut names = names.split('`').skip(1).step_by(2);
    let unknown = names.next().unwrap_or_default();
    let table = key.strip_suffix(unknown).unwrap_or_default();
    let mut candidates: Vec<String> = names.map(|name| format!("{table}{name}")).collect();
    collect_keys("", known, &mut candidates);
    let unknown = unknown.to_lowercase();
    let likeness = |key: &String| {
        let name = key.rsplit('.').next().unwrap_or_default();
        // A key that is cut short, or has an ending added, is as near as one with a slip.
        let is_part = unknown.len().min(name.len()) > 2
            && (name.starts_with(&unknown) || unknown.starts_with(name));
        strsim::normalized_damerau_levenshtein(&unknown, name).max(if is_part { NEAR } else { 0.0 })
    };
    let nearest = candidates
        .iter()
        .min_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    Error::Config(match nearest.filter(|key| likeness(key) >= NEAR) {
        Some(nearest) => format!("unknown config key `{key}`; did you mean `{nearest}`?"),
        None => format!("unknown config key `{key}`; `dsv config` prints those that there are"),
    })
}

fn join(table: &str, name: &str) -> String {
    if table.is_empty() {
        name.to_owned()
    } else {
        format!("{table}.{name}")
    }
}

fn collect_keys(place: &str, table: &Table, keys: &mut Vec<String>) {
    // `steps` is likelier meant for training than for sampling, and the first of equals wins.
    for (name, value) in table.iter().rev() {
        match value {
            Value::Table(inner) => collect_keys(&join(place, name), inner, keys),
            _ => keys.push(join(place, name)),
        }
    }
}
