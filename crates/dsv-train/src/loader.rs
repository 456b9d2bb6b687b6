//! Makes batches on threads of their own, while the device works on earlier ones.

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

/// Threads that make batches in turn. A long clip takes one of them longer than its sparse step.
const WORKERS: usize = 3;

/// Yields one replica's share of each step's batches, in order. The threads end when this is dropped.
pub(crate) struct Loader {
    /// The worker whose turn it is comes first.
    workers: [Receiver<Result<HostBatch, Error>>; WORKERS],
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
        let spawn = |worker| {
            // Each thread holds one batch, however many a step has.
            let (sender, receiver) = sync_channel(0);
            let (steps, device) = (steps.clone(), device.clone());
            scope.spawn(move || {
                let mut shuffle = Shuffle::default();
                let mut turns = (0..WORKERS).cycle();
                for step in steps {
                    let draws = shuffle.draws(examples, step, config);
                    let batches = draws.chunks(config.train.batch);
                    let own = batches.skip(replica).step_by(config.parallel.replicas);
                    for draws in own.filter(|_| turns.next() == Some(worker)) {
                        let batch = HostBatch::new(draws, encoders).map(|it| it.pinned(&device));
                        if sender.send(batch).is_err() {
                            return;
                        }
                    }
                }
            });
            receiver
        };
        Self {
            workers: std::array::from_fn(spawn),
            uploaded: None,
        }
    }

    /// Uploads the next batch if it is ready. Call it while the device still has work queued.
    pub fn prefetch(&mut self, pipeline: &Pipeline<impl BlockModel>) {
        if self.uploaded.is_none() {
            let ready = self.workers[0].try_recv().ok();
            self.uploaded = ready.map(|batch| Ok(batch?.upload(pipeline)));
        }
    }

    pub fn next(&mut self, pipeline: &Pipeline<impl BlockModel>) -> Result<WholeBatch, Error> {
        let batch = self.uploaded.take().unwrap_or_else(|| {
            let batch = self.workers[0].recv().expect("a thread outlasts its steps");
            Ok(batch?.upload(pipeline))
        });
        self.workers.rotate_left(1);
        batch
    }
}
