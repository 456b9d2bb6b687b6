//! Makes batches on a thread of their own, while the device works on the one before.

use std::ops::RangeInclusive;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use burn::tensor::Device;
use dsv_data::Example;
use dsv_dit::BlockModel;
use dsv_pipeline::{Encoders, Pipeline};

use crate::Error;
use crate::batch::{HostBatch, Shuffle, WholeBatch};
use crate::config::Config;

/// Yields one replica's share of each step's batches, in order. The thread ends when this is dropped.
pub(crate) struct Loader {
    receiver: Receiver<Result<HostBatch, Error>>,
    uploaded: Option<Result<WholeBatch, Error>>,
}

impl Loader {
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        examples: &'scope [Example],
        encoders: &'scope Encoders,
        config: &'scope Config,
        (replica, device): (usize, Device),
        steps: RangeInclusive<u64>,
    ) -> Self {
        // One batch waits here and one in the thread, however many a step has.
        let (sender, receiver) = sync_channel(1);
        scope.spawn(move || {
            let mut shuffle = Shuffle::default();
            for step in steps {
                let draws = shuffle.draws(examples, step, config);
                let batches = draws.chunks(config.train.batch);
                for draws in batches.skip(replica).step_by(config.parallel.replicas) {
                    let batch = HostBatch::new(draws, encoders).map(|it| it.pinned(&device));
                    if sender.send(batch).is_err() {
                        return;
                    }
                }
            }
        });
        Self {
            receiver,
            uploaded: None,
        }
    }

    /// Uploads the next batch if it is ready. Call it while the device still has work queued.
    pub fn prefetch(&mut self, pipeline: &Pipeline<impl BlockModel>) {
        if self.uploaded.is_none() {
            let ready = self.receiver.try_recv().ok();
            self.uploaded = ready.map(|batch| Ok(batch?.upload(pipeline)));
        }
    }

    pub fn next(&mut self, pipeline: &Pipeline<impl BlockModel>) -> Result<WholeBatch, Error> {
        self.uploaded.take().unwrap_or_else(|| {
            let batch = self.receiver.recv().expect("the thread outlasts its steps");
            Ok(batch?.upload(pipeline))
        })
    }
}
