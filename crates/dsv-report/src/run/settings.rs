//! A run's settings, as text.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use toml::{Table, Value};

use super::files::check_version;
use crate::Error;
use crate::records::CONFIG_VERSION;

/// Each value under its dotted key, such as `data.size`.
pub type Settings = BTreeMap<String, String>;

pub fn read(path: &Path) -> Result<Settings, Error> {
    let text = fs::read_to_string(path).map_err(|error| Error::unreadable(path, error))?;
    let table: Table = text.parse().map_err(|error| Error::file(path, error))?;
    let version = table.get("version").and_then(Value::as_integer);
    check_version(
        path,
        version.and_then(|version| version.try_into().ok()),
        CONFIG_VERSION,
    )?;
    Ok(flatten("", table))
}

fn flatten(prefix: &str, table: Table) -> Settings {
    let mut settings = Settings::new();
    for (key, value) in table {
        let key = format!("{prefix}{key}");
        match value {
            Value::Table(inner) => settings.extend(flatten(&format!("{key}."), inner)),
            Value::String(text) => settings.extend([(key, text)]),
            other => settings.extend([(key, other.to_string())]),
        }
    }
    settings
}
