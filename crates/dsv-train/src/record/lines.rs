//! A file of JSON objects, one to a line, each with its `step`.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Error;

pub(super) struct Lines {
    path: PathBuf,
    file: File,
}

#[derive(Deserialize)]
struct Stepped {
    step: u64,
}

impl Lines {
    /// Keeps the lines up to `step`. Any after them were lost with their weights and will come again.
    pub fn open(path: PathBuf, step: u64) -> Result<Self, Error> {
        let open = || {
            let file = OpenOptions::new()
                .read(true)
                .append(true)
                .create(true)
                .open(&path)?;
            let mut reader = BufReader::new(&file);
            let mut line = Vec::new();
            let (mut read, mut end) = (0, 0);
            // A line without its end was cut short.
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                read += line.len() as u64;
                if serde_json::from_slice(&line).is_ok_and(|it: Stepped| it.step <= step) {
                    end = read;
                }
                line.clear();
            }
            file.set_len(end)?;
            io::Result::Ok(file)
        };
        Ok(Self {
            file: open().map_err(Error::io(&path))?,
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
