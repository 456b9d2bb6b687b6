//! From the settings that were given to a complete config.

use dsv_report::records::CONFIG_VERSION;
use toml::Value;

use super::{Config, Settings, defaults, mistakes, recipe};
use crate::Error;

impl Settings {
    pub(crate) fn resolve(&self) -> Result<Config, Error> {
        let config = self.complete()?;
        config.validate()?;
        Ok(config)
    }

    /// Fills in the defaults of the version that is named, and checks keys and types but not ranges.
    pub(crate) fn complete(&self) -> Result<Config, Error> {
        let mut defaults = defaults::of_version_1(self)?;
        if self.get("version")?.unwrap_or(CONFIG_VERSION) > 1 {
            recipe::update(&mut defaults, self)?;
        }
        // A config goes through text, where an f32 keeps its short spelling.
        let known = Self::parse(&toml::to_string(&defaults).map_err(invalid)?)?;
        serde_path_to_error::deserialize(Value::Table(self.over(&known).0))
            .map_err(|error| mistakes::explain(&error, &known.0))
    }

    /// The settings as a run would keep them.
    pub(super) fn of(config: &Config) -> Result<Self, Error> {
        Self::parse(&config.to_toml()?)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        text.parse().map(Self).map_err(invalid)
    }
}

fn invalid(error: impl ToString) -> Error {
    Error::Config(error.to_string())
}
