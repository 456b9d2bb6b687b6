//! Where log lines go: to standard error, and with their times to the run's `dsv.log`.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

const FILE: &str = "dsv.log";

static RUN_LOG: Mutex<RunLog> = Mutex::new(RunLog::Waiting(Vec::new()));

enum RunLog {
    /// The lines so far. Nothing is written until the settings and the data have been accepted.
    Waiting(Vec<u8>),
    Open(File),
}

struct RunLogWriter;

impl Write for RunLogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match &mut *RUN_LOG.lock().unwrap_or_else(PoisonError::into_inner) {
            RunLog::Waiting(lines) => lines.write(line),
            RunLog::Open(file) => file.write(line),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard error shows lines up to `level`. The file has at least the usual ones. A line that
/// cannot be written is dropped, so a closed pipe does not stop training.
pub fn install(level: LevelFilter) {
    let up_to = |level| Targets::new().with_target("dsv", level);
    // Other crates turn the colours on, which would reach the file too.
    let console = fmt::layer()
        .with_ansi(false)
        .without_time()
        .with_level(false)
        .with_target(false);
    let file = fmt::layer().with_ansi(false).with_target(false);
    tracing_subscriber::registry()
        .with(console.with_writer(io::stderr).with_filter(up_to(level)))
        .with(
            file.with_writer(|| RunLogWriter)
                .with_filter(up_to(level.max(LevelFilter::INFO))),
        )
        .init();
}

/// Appends the lines so far, and all later ones, to the log in `run`.
pub fn write_to(run: &Path) -> io::Result<()> {
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(run.join(FILE))?;
    let mut log = RUN_LOG.lock().unwrap_or_else(PoisonError::into_inner);
    if let RunLog::Waiting(lines) = &*log {
        file.write_all(lines)?;
    }
    *log = RunLog::Open(file);
    Ok(())
}

/// `text` with an escape for each character that a terminal would act on. Names of clips and keys
/// come from users' files.
pub fn escaped(text: impl ToString) -> String {
    let mut plain = String::new();
    for letter in text.to_string().chars() {
        let reorders = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match letter.is_control() || reorders {
            true => plain.extend(letter.escape_default()),
            false => plain.push(letter),
        }
    }
    plain
}
