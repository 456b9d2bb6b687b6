//! Reads a run's folder.

mod attention;
mod files;
mod keys;
mod metrics;
mod parts;
mod samples;
mod settings;

use std::path::Path;

use serde::Serialize;

use crate::{Error, records};
use attention::Attention;
use keys::Keys;
pub use metrics::{MOST_POINTS, Metrics, Point};
pub use samples::Sample;
pub use settings::Settings;

/// What the page shows of one run.
#[derive(Serialize)]
pub struct Run {
    pub label: String,
    #[serde(skip)]
    pub settings: Settings,
    #[serde(flatten)]
    pub metrics: Metrics,
    attention: Option<Attention>,
    keys: Option<Keys>,
    #[serde(skip)]
    pub samples: Vec<Sample>,
}

impl Run {
    /// An optional file that is damaged adds to `warnings`, and is left out.
    pub fn read(folder: &Path, label: String, warnings: &mut Warnings) -> Result<Self, Error> {
        if !folder.join(records::SETTINGS).exists() {
            let cause = format!("is not a run's folder: it has no {}", records::SETTINGS);
            return Err(Error::file(folder, cause));
        }
        let settings = settings::read(&folder.join(records::SETTINGS))?;
        let metrics = Metrics::read(&folder.join(records::METRICS), warnings)?;
        Ok(Self {
            label,
            attention: warnings
                .optional(&folder.join(records::ATTENTION), Attention::read)?
                .flatten(),
            keys: warnings.optional(&folder.join(records::KEYS), Keys::read)?,
            samples: samples::list(folder, &settings, metrics.steps, warnings)?,
            settings,
            metrics,
        })
    }
}

/// The files that were left out, and why.
#[derive(Default)]
pub struct Warnings(pub Vec<String>);

impl Warnings {
    pub fn leave_out(&mut self, error: Error) {
        self.0.push(format!("left out {error}"));
    }

    /// Reads a file that may be absent or damaged. Only a newer version is an error.
    fn optional<T>(
        &mut self,
        path: &Path,
        read: impl FnOnce(&Path) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        if let Ok(false) = path.try_exists() {
            return Ok(None);
        }
        match read(path) {
            Ok(content) => Ok(Some(content)),
            Err(error @ Error::Newer { .. }) => Err(error),
            Err(error) => {
                self.leave_out(error);
                Ok(None)
            }
        }
    }
}
