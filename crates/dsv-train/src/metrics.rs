//! `metrics.jsonl`: one JSON object for each step.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use serde::Serialize;

use crate::Error;

/// What one training step measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// Counts from 1.
    pub step: u64,
    /// 1 while attention is dense and the predictors learn, then 2.
    pub stage: u8,
    /// The flow-matching loss of the step's batch.
    pub loss: f32,
    /// The share of keys attended to, averaged over blocks.
    pub density: f32,
    /// How many blocks ran sparse attention.
    pub sparse_blocks: usize,
    /// The step's time, without evaluation and saving.
    pub seconds: f32,
    /// After warm-up and decay.
    pub learning_rate: f32,
    /// The norm of all gradients, before clipping.
    pub gradient_norm: f32,
    /// Whether the step changed nothing, because its loss or gradient was not finite.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// How many steps of the run have been skipped.
    pub skipped_steps: u64,
    /// The predictors' own loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predictor_loss: Option<f32>,
    /// The share of the true attention mass that the predicted keys hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recall: Option<f32>,
    /// That recall, from 0 for keys picked at random to 1 for the best possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skill: Option<f32>,
    /// The loss on held-out clips at fixed noise, after the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out_loss: Option<f32>,
}

pub(crate) struct MetricsLog {
    path: PathBuf,
    file: File,
}

impl MetricsLog {
    /// Keeps the first `steps` lines. Any after them were lost with their weights and will come again.
    pub fn open(path: PathBuf, steps: u64) -> Result<Self, Error> {
        let open = || {
            let file = OpenOptions::new()
                .read(true)
                .append(true)
                .create(true)
                .open(&path)?;
            let mut end = 0;
            let len = file.metadata()?.len();
            for line in BufReader::new(&file).split(b'\n').take(steps as usize) {
                // A line without its end was cut short.
                let next = end + line?.len() as u64 + 1;
                end = if next <= len { next } else { end };
            }
            file.set_len(end)?;
            io::Result::Ok(file)
        };
        Ok(Self {
            file: open().map_err(Error::io(&path))?,
            path,
        })
    }

    pub fn append(&mut self, metrics: &Metrics) -> Result<(), Error> {
        let line =
            serde_json::to_string(metrics).map_err(|error| Error::file(&self.path, error))?;
        self.file
            .write_all((line + "\n").as_bytes())
            .map_err(Error::io(&self.path))
    }

    /// Call before a checkpoint, so that the disk never holds weights without their lines.
    pub fn sync(&self) -> Result<(), Error> {
        self.file.sync_data().map_err(Error::io(&self.path))
    }
}
