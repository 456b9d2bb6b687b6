//! A file of JSON objects, one to a line, each with its `step`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use dsv_report::records::{Stepped, whole_lines};
use serde::Serialize;

use crate::{Error, Event, Report};

pub(super) struct Lines {
    path: PathBuf,
    file: File,
}

impl Lines {
    /// Keeps the whole lines up to `step`. Any after them were lost with their weights and will come
    /// again. Damage is reported, and with `every_step` so are missing lines.
    pub fn open<T: Stepped>(
        path: PathBuf,
        step: u64,
        every_step: bool,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let open = || {
            File::options()
                .create(true)
                .append(true)
                .open(&path)
                .map_err(Error::io(&path))
        };
        open()?;
        let bytes = fs::read(&path).map_err(Error::io(&path))?;
        let mut kept = Vec::new();
        let mut count = 0;
        let damage = whole_lines(&bytes, |line: T, text| {
            if line.step() <= step {
                kept.extend_from_slice(text.trim_ascii_end());
                kept.push(b'\n');
                count += 1;
            }
        });
        let missing = (every_step && count < step)
            .then(|| format!("it has {count} of the {step} steps so far"));
        let problems = Vec::from_iter(damage.into_iter().chain(missing));
        if !problems.is_empty() {
            let problems = problems.join(", and ");
            report(Event::Note(format!(
                "{} is damaged: {problems}; going on without those",
                path.display()
            )));
        }
        if kept != bytes {
            dsv_common::write_atomically(&path, |partial| fs::write(partial, kept))
                .map_err(Error::io(&path))?;
        }
        Ok(Self {
            file: open()?,
            path,
        })
    }

    pub fn append(&mut self, object: &impl Serialize) -> Result<(), Error> {
        let line = serde_json::to_string(object).map_err(|error| Error::file(&self.path, error))?;
        self.file
            .write_all((line + "\n").as_bytes())
            .map_err(Error::io(&self.path))
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.file.sync_data().map_err(Error::io(&self.path))
    }
}
