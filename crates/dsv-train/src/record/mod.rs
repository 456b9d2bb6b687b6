//! What a run writes about itself, for `dsv report` and TensorBoard. Only rank 0 writes.

mod lines;

use std::fs;
use std::path::Path;

use dsv_attention::{BlockStatus, SparseAttention};
use dsv_report::Board;
use dsv_report::records::Step;
use dsv_report::records::{
    ATTENTION, AttentionLine, BOARD, METRICS, SAMPLE_INDEX, SAMPLES, VERSION, step_of,
};
use serde::Serialize;
use serde_json::Value;

use crate::config::Config;
use crate::run::Run;
use crate::{Error, Metrics, Report};
use lines::Lines;

/// Steps between two lines of `attention.jsonl`, or more if that keeps the run to `MOST_LINES`.
const LEAST_PERIOD: u64 = 10;
const MOST_LINES: u64 = 500;

pub(crate) struct Records {
    metrics: Lines,
    /// A dense run has nothing to say there.
    attention: Option<Lines>,
    pub board: Board,
    period: u64,
    last_step: u64,
    /// Whether each block is sparse, as last written.
    decisions: Vec<bool>,
}

fn decisions(blocks: &[BlockStatus]) -> Vec<bool> {
    blocks.iter().map(|block| block.sparse).collect()
}

impl Records {
    /// Forgets all that was written after step `done`.
    pub fn open(
        run: &Run,
        done: u64,
        config: &Config,
        attention: &SparseAttention,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let path = run.file(ATTENTION);
        let selects = config.attention.selector_in_use().is_some() || path.exists();
        forget_samples_after(run, done)?;
        Ok(Self {
            metrics: Lines::open::<Step<Value, Value>>(run.file(METRICS), done, true, report)?,
            attention: selects
                .then(|| Lines::open::<AttentionLine<Value>>(path, done, false, report))
                .transpose()?,
            board: Board::open(&run.file(BOARD), done + 1)?,
            period: LEAST_PERIOD.max(config.train.steps / MOST_LINES),
            last_step: config.train.steps,
            decisions: decisions(&attention.status()),
        })
    }

    pub fn append(&mut self, metrics: &Metrics, attention: &SparseAttention) -> Result<(), Error> {
        let step = metrics.step;
        let blocks = attention.status();
        self.metrics.append(metrics)?;
        let before = std::mem::replace(&mut self.decisions, decisions(&blocks));
        let due = step == 1 || step == self.last_step || step.is_multiple_of(self.period);
        if let Some(lines) = &mut self.attention
            && (due || before != self.decisions)
        {
            lines.append(&AttentionLine {
                version: VERSION,
                step,
                sparse_below: attention.sparse_below().map(|limit| limit.get()),
                blocks,
            })?;
        }
        let scalars = scalars("", &serde_json::json!(metrics));
        let scalars = scalars.iter().filter(|(tag, _)| tag != "step");
        let scalars = Vec::from_iter(scalars.map(|(tag, value)| (tag.as_str(), *value)));
        Ok(self.board.scalars(step, &scalars)?)
    }

    /// Call before a checkpoint, so that the disk never holds weights without their lines.
    pub fn sync(&self) -> Result<(), Error> {
        self.metrics.sync()?;
        self.attention.iter().try_for_each(Lines::sync)
    }
}

/// Every number in `value`, under a tag such as `guard/gap`.
fn scalars(tag: &str, value: &Value) -> Vec<(String, f32)> {
    let Value::Object(fields) = value else {
        return Vec::from_iter(value.as_f64().map(|number| (tag.to_owned(), number as f32)));
    };
    let within = |(name, value)| scalars(format!("{tag}/{name}").trim_start_matches('/'), value);
    fields.iter().flat_map(within).collect()
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let write = |partial: &_| fs::write(partial, serde_json::to_vec(value)?);
    dsv_common::write_atomically(path, write).map_err(Error::io(path))
}

/// Removes the samples of weights that were lost, and those that were not finished.
fn forget_samples_after(run: &Run, done: u64) -> Result<(), Error> {
    let folders = fs::read_dir(run.file(SAMPLES)).into_iter().flatten();
    for folder in folders.flatten() {
        let step = folder.file_name().to_str().and_then(step_of);
        if step.is_some_and(|step| step > done || !folder.path().join(SAMPLE_INDEX).exists()) {
            fs::remove_dir_all(folder.path()).map_err(Error::io(&folder.path()))?;
        }
    }
    Ok(())
}
