//! TensorBoard event files.

mod wire;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::Error;
use wire::{Event, Image, SessionLog, Summary, Value};

const PREFIX: &str = "events.out.tfevents.";

const STATUS_START: u32 = 1;
const COLORSPACE_RGB: u32 = 3;

/// One TensorBoard event file. Each call is one write, with no buffer and no wait for the disk.
#[derive(Debug)]
pub struct Board {
    file: File,
    path: PathBuf,
}

impl Board {
    /// Starts a new event file in `folder`, which is created if need be.
    ///
    /// `first_step` is the first step that will be logged. TensorBoard drops what the folder's
    /// older files hold for that step and later ones.
    pub fn open(folder: &Path, first_step: u64) -> Result<Self, Error> {
        let mut board = Self::create(folder).map_err(|error| Error::unwritable(folder, error))?;
        board.write(Event {
            file_version: Some("brain.Event:2".to_owned()),
            ..event(0)
        })?;
        // A new run needs this too: TensorBoard takes only the second start for a restart.
        let session_log = Some(SessionLog {
            status: STATUS_START,
        });
        board.write(Event {
            session_log,
            ..event(first_step)
        })?;
        Ok(board)
    }

    /// Logs a number under each tag.
    pub fn scalars(&mut self, step: u64, values: &[(&str, f32)]) -> Result<(), Error> {
        let value = |&(tag, scalar): &(&str, f32)| Value {
            tag: tag.to_owned(),
            scalar: Some(scalar),
            image: None,
        };
        self.write_summary(step, values.iter().map(value).collect())
    }

    /// Logs the bytes of a GIF file, which TensorBoard plays among its images.
    pub fn gif(&mut self, step: u64, tag: &str, gif: &[u8]) -> Result<(), Error> {
        let [width, height] = crate::picture::gif_size(gif)
            .ok_or_else(|| Error::Invalid(format!("the picture for `{tag}` is not a GIF")))?;
        let image = Image {
            height: height.into(),
            width: width.into(),
            colorspace: COLORSPACE_RGB,
            encoded: gif.to_vec(),
        };
        let value = Value {
            tag: tag.to_owned(),
            scalar: None,
            image: Some(image),
        };
        self.write_summary(step, vec![value])
    }

    /// TensorBoard reads files in the order of their names. So a name's time is later than that of
    /// every file there, even within one second or after the clock was set back.
    fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let mut time = now().as_secs();
        for entry in fs::read_dir(folder)? {
            if let Some(other) = time_in_name(&entry?.file_name().to_string_lossy()) {
                time = time.max(other.saturating_add(1));
            }
        }
        let path = folder.join(format!("{PREFIX}{time:010}.dsv"));
        let file = File::create_new(&path)?;
        Ok(Self { file, path })
    }

    fn write_summary(&mut self, step: u64, values: Vec<Value>) -> Result<(), Error> {
        let summary = Some(Summary { values });
        self.write(Event {
            summary,
            ..event(step)
        })
    }

    fn write(&mut self, event: Event) -> Result<(), Error> {
        let written = self.file.write_all(&event.record());
        written.map_err(|error| Error::unwritable(&self.path, error))
    }
}

fn time_in_name(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.split('.').next()?.parse().ok()
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn event(step: u64) -> Event {
    Event {
        wall_time: now().as_secs_f64(),
        step,
        ..Event::default()
    }
}
