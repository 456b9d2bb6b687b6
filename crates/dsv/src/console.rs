//! Shows a job's events: a progress bar on a terminal, and plain lines in a log.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use dsv_data::ClipError;
use dsv_train::{Event, Metrics};
use indicatif::{
    FormattedDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
};
use tracing::level_filters::LevelFilter;

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const MIB: u64 = 1 << 20;
/// Skipped clips that are named; the rest are counted.
const NAMED_SKIPS: u64 = 10;

pub struct Console {
    level: LevelFilter,
    bar: Option<ProgressBar>,
    last_line: Instant,
    stage: Option<u8>,
    skipped: u64,
    /// The summary names the first skipped clip, so its own line waits for a second.
    first_skip: Option<String>,
}

impl Console {
    pub fn new(level: LevelFilter) -> Self {
        Self {
            level,
            bar: None,
            last_line: Instant::now(),
            stage: None,
            skipped: 0,
            first_skip: None,
        }
    }

    pub fn show(&mut self, event: Event) {
        match event {
            Event::Note(text) | Event::Data(dsv_data::Event::Note(text)) => self.line(&text),
            Event::Data(dsv_data::Event::Listing { rows, .. })
                if self.last_line.elapsed() >= LOG_INTERVAL =>
            {
                self.line(&format!("listed {rows} clips so far"));
            }
            Event::Data(dsv_data::Event::Skipped { id, reason, .. }) => self.skip(&id, &reason),
            Event::Data(dsv_data::Event::Warning { id, reason, .. }) if self.is_verbose() => {
                self.line(&format!("warning: {id}: {reason}"));
            }
            Event::Data(dsv_data::Event::Progress { done, total, .. }) => {
                self.advance(
                    "reading clips",
                    done as u64,
                    total as u64,
                    String::new(),
                    false,
                );
            }
            // Configs and tokenizers arrive at once, and need no bar.
            Event::Download {
                file, done, total, ..
            } if total > Some(MIB) => {
                let [done, total] = [done, total.unwrap_or(0)].map(|bytes| bytes / MIB);
                self.advance("MiB", done, total, format!("downloading {file}"), false);
            }
            Event::Training { run, step, .. } => {
                self.line(&format!("run {}, from step {step}", run.display()));
                if let Err(error) = crate::logging::write_to(&run) {
                    self.line(&format!("the run will have no log file: {error}"));
                }
            }
            Event::Step { metrics, total, .. } => self.step(&metrics, total),
            Event::Sampling { done, total, .. } => {
                self.advance("sampling", done as u64, total as u64, String::new(), false)
            }
            _ => {}
        }
    }

    fn is_verbose(&self) -> bool {
        self.level > LevelFilter::INFO
    }

    fn skip(&mut self, id: &str, reason: &ClipError) {
        if self.is_verbose() {
            return self.line(&format!("skipped {id}: {reason}"));
        }
        // Rows without a file and files without a row are common, so only their count is shown.
        if matches!(reason, ClipError::NoFile(_) | ClipError::Unused(_)) {
            return;
        }
        self.skipped += 1;
        if let Some(first) = self.first_skip.take() {
            self.line(&first);
        }
        if self.skipped == 1 && !matches!(reason, ClipError::Duplicate) {
            self.first_skip = Some(format!("skipped {id}: {reason}"));
        } else if self.skipped <= NAMED_SKIPS {
            self.line(&format!("skipped {id}: {reason}"));
        } else if self.skipped == NAMED_SKIPS + 1 {
            self.line("more clips are skipped; `dsv check` lists them all");
        }
    }

    fn step(&mut self, metrics: &Metrics, total: u64) {
        let Metrics {
            step,
            stage,
            loss,
            density,
            sparse_blocks,
            ..
        } = metrics;
        let mut status = format!("stage {stage}, loss {loss:.4}");
        if *sparse_blocks > 0 {
            status += &format!(", density {density:.3}, sparse blocks {sparse_blocks}");
        }
        if let Some(held_out) = metrics.held_out_loss {
            status += &format!(", held-out loss {held_out:.4}");
        }
        let new_stage = self.stage.replace(*stage) != Some(*stage);
        self.advance(
            "step",
            *step,
            total,
            status,
            new_stage || metrics.held_out_loss.is_some() || self.is_verbose(),
        );
    }

    /// Moves the bar, which the first call makes and the last removes. `keep` also leaves a line.
    fn advance(&mut self, task: &str, done: u64, total: u64, status: String, keep: bool) {
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(
                "{prefix} {pos}/{len} {bar:20} {eta} left  {wide_msg}",
            );
            let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
            // The first step, which compiles kernels, stays out of the estimate.
            let bar = bar
                .with_prefix(task.to_owned())
                .with_position(done)
                .with_finish(ProgressFinish::AndClear);
            if self.level < LevelFilter::INFO {
                bar.set_draw_target(ProgressDrawTarget::hidden());
            }
            bar.reset_eta();
            bar
        });
        // A task within another, such as a sample during training, leaves its bar and estimate alone.
        if bar.prefix() != task {
            return bar.set_message(format!("{task} {done}/{total}"));
        }
        bar.set_position(done);
        let left = Some(bar.eta())
            .filter(|left| left.as_secs() > 0)
            .map(|left| format!("{} left", FormattedDuration(left)));
        let parts = [
            Some(format!("{task} {done}/{total}")),
            Some(status.clone()).filter(|text| !text.is_empty()),
            left,
        ];
        bar.set_message(status);
        if keep || (!stderr().is_terminal() && self.last_line.elapsed() >= LOG_INTERVAL) {
            self.line(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "));
        }
        if done == total {
            self.bar = None;
        }
    }

    fn line(&mut self, text: &str) {
        self.last_line = Instant::now();
        let write = || tracing::info!("{}", crate::logging::escaped(text));
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }
}
