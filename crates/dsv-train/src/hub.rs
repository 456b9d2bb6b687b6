//! Lets a job's report follow the downloads of pretrained models.

use std::sync::{Arc, mpsc};
use std::thread;

use dsv_weights::Hub;

use crate::{Event, Report};

/// Runs `work` on another thread, since the hub calls back from wherever it downloads.
pub(crate) fn with_hub<T: Send>(report: &mut Report, work: impl FnOnce(&Hub) -> T + Send) -> T {
    let (sender, events) = mpsc::channel();
    let mut hub = Hub::from_env();
    let progress = sender.clone();
    hub.progress = Some(Arc::new(move |file, done, total| {
        let file = file.to_owned();
        drop(progress.send(Some(Event::Download { file, done, total })));
    }));
    // The result of `work` may hold the hub's sender, so `None` marks the end, also after a panic.
    struct End(mpsc::Sender<Option<Event>>);
    impl Drop for End {
        fn drop(&mut self) {
            drop(self.0.send(None));
        }
    }
    thread::scope(|scope| {
        let worker = scope.spawn(move || {
            let _end = End(sender);
            work(&hub)
        });
        events.iter().map_while(|event| event).for_each(report);
        worker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
