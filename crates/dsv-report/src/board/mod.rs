//! TensorBoard event files.

mod wire;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::Error;
use wire::Message;

const PREFIX: &str = "events.out.tfevents.";

// Field numbers from TensorBoard's `event.proto` and `summary.proto`.
const EVENT_WALL_TIME: u64 = 1;
const EVENT_STEP: u64 = 2;
const EVENT_FILE_VERSION: u64 = 3;
const EVENT_SUMMARY: u64 = 5;
const EVENT_SESSION_LOG: u64 = 7;
const SESSION_STATUS: u64 = 1;
const SUMMARY_VALUE: u64 = 1;
const VALUE_TAG: u64 = 1;
const VALUE_SCALAR: u64 = 2;
const VALUE_IMAGE: u64 = 4;
const IMAGE_HEIGHT: u64 = 1;
const IMAGE_WIDTH: u64 = 2;
const IMAGE_COLORSPACE: u64 = 3;
const IMAGE_BYTES: u64 = 4;

const STATUS_START: u64 = 1;
const COLORSPACE_RGB: u64 = 3;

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
        board.write(event(0).bytes(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        // A new run needs this too: TensorBoard takes only the second start for a restart.
        let start = Message::default().integer(SESSION_STATUS, STATUS_START);
        board.write(event(first_step).message(EVENT_SESSION_LOG, start))?;
        Ok(board)
    }

    /// Logs a number under each tag.
    pub fn scalars(&mut self, step: u64, values: &[(&str, f32)]) -> Result<(), Error> {
        let values = values
            .iter()
            .map(|&(tag, value)| tagged(tag).float(VALUE_SCALAR, value));
        self.write_summary(step, values)
    }

    /// Logs the bytes of a GIF file, which TensorBoard plays among its images.
    pub fn gif(&mut self, step: u64, tag: &str, gif: &[u8]) -> Result<(), Error> {
        let [width, height] = crate::picture::gif_size(gif)
            .ok_or_else(|| Error::Invalid(format!("the picture for `{tag}` is not a GIF")))?;
        let image = Message::default()
            .integer(IMAGE_HEIGHT, height.into())
            .integer(IMAGE_WIDTH, width.into())
            .integer(IMAGE_COLORSPACE, COLORSPACE_RGB)
            .bytes(IMAGE_BYTES, gif);
        self.write_summary(step, [tagged(tag).message(VALUE_IMAGE, image)])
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

    fn write_summary(
        &mut self,
        step: u64,
        values: impl IntoIterator<Item = Message>,
    ) -> Result<(), Error> {
        let add = |summary: Message, value| summary.message(SUMMARY_VALUE, value);
        let summary = values.into_iter().fold(Message::default(), add);
        self.write(event(step).message(EVENT_SUMMARY, summary))
    }

    fn write(&mut self, event: Message) -> Result<(), Error> {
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

fn event(step: u64) -> Message {
    let event = Message::default().double(EVENT_WALL_TIME, now().as_secs_f64());
    // A field that holds its default is not written.
    match step {
        0 => event,
        _ => event.integer(EVENT_STEP, step),
    }
}

fn tagged(tag: &str) -> Message {
    Message::default().bytes(VALUE_TAG, tag.as_bytes())
}
