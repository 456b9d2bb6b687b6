//! When one rank's copies and attention ran on its GPU, by CUDA events.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use burn::tensor::Device;
use cubecl::future::block_on;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaStream, DriverError};
use serde::Serialize;

use super::failed;
use crate::{Error, Group};

/// What ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    /// One pass over the local keys, or over one chunk of the peers'.
    Attention,
    /// A copy into this rank's window.
    Fill,
    /// A copy out of a peer's window.
    Pull,
}

/// One activity, in milliseconds from the start of the recording.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Span {
    /// What ran.
    pub activity: Activity,
    /// When it began and ended.
    pub ms: [f64; 2],
    /// What a copy moved.
    pub bytes: usize,
}

/// Gives its span, counted from an instant, once the device has passed it.
type Pending = Box<dyn FnOnce(Instant) -> Result<Span, Error> + Send>;

/// Records nothing outside [`Group::record_timeline`].
#[derive(Default)]
pub(crate) struct Timeline(Mutex<Option<Vec<Pending>>>);

impl Group {
    /// The copy engine's transfers, and the attention of direct routing, that `work` caused here.
    #[doc(hidden)]
    pub fn record_timeline<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<Span>), Error> {
        let timeline = self.timeline();
        let start = Instant::now();
        *timeline.pending() = Some(Vec::new());
        let result = work();
        let pending = timeline.pending().take().unwrap_or_default();
        let spans = pending.into_iter().map(|span| span(start));
        Ok((result, spans.collect::<Result<_, _>>()?))
    }
}

fn ms(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}

impl Timeline {
    fn pending(&self) -> MutexGuard<'_, Option<Vec<Pending>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, span: impl FnOnce(Instant) -> Result<Span, Error> + Send + 'static) {
        if let Some(pending) = self.pending().as_mut() {
            pending.push(Box::new(span));
        }
    }

    /// CubeCL puts an event on its stream on each side of `launch`, and places them on the host's clock.
    pub fn attention<T>(&self, device: &Device, launch: impl FnOnce() -> T) -> T {
        let client = match dsv_compute::cube_device(device) {
            Some(cube) if self.pending().is_some() => cube.client(),
            _ => return launch(),
        };
        let window = client.profile_start();
        let result = launch();
        let timed = window.and_then(|window| client.profile_end(window));
        self.add(move |start| {
            let ticks = block_on(timed.map_err(failed("timing attention"))?.resolve());
            let ticks = ticks.ok_or_else(|| Error::Device("attention was not timed".into()))?;
            let ends = [
                ticks.start_duration_since(start),
                ticks.end_duration_since(start),
            ];
            Ok(Span {
                activity: Activity::Attention,
                ms: ends.map(ms),
                bytes: 0,
            })
        });
        result
    }

    /// Lets `enqueue` put a copy on `stream`, between two events. A later one places them on the host's clock.
    pub fn copy(
        &self,
        (activity, bytes): (Activity, usize),
        stream: &Arc<CudaStream>,
        enqueue: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<(), DriverError> {
        if self.pending().is_none() {
            return enqueue();
        }
        let stream = stream.clone();
        let mark = move || stream.record_event(Some(CU_EVENT_DEFAULT));
        let before = mark()?;
        let () = enqueue()?;
        let after = mark()?;
        self.add(move |start| {
            let place = || {
                let now = mark()?;
                now.synchronize()?;
                let passed = ms(start.elapsed());
                let ago = [before.elapsed_ms(&now)?, after.elapsed_ms(&now)?];
                Ok::<_, DriverError>(ago.map(|ago| passed - f64::from(ago)))
            };
            Ok(Span {
                activity,
                ms: place().map_err(failed("timing a copy"))?,
                bytes,
            })
        });
        Ok(())
    }
}
