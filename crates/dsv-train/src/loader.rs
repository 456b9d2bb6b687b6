//! Makes batches on a thread of their own, while the device works on the one before.

use std::ops::RangeInclusive;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use dsv_data::Example;

use crate::Error;
use crate::batch::{HostBatch, Shuffle};
use crate::config::Config;
use crate::encoders::Encoders;

/// Yields one replica's share of each step's batches, in order. The thread ends when this is dropped.
pub(crate) struct Loader(Receiver<Result<HostBatch, Error>>);

impl Loader {
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        examples: &'scope [Example],
        encoders: &'scope Encoders,
        config: Config,
        replica: usize,
        steps: RangeInclusive<u64>,
    ) -> Self {
        // One batch waits here and one in the thread, however many a step has.
        let (sender, receiver) = sync_channel(1);
        scope.spawn(move || {
            let mut shuffle = Shuffle::default();
            for step in steps {
                let draws = shuffle.draws(examples, step, &config);
                let batches = draws.chunks(config.train.batch);
                for draws in batches.skip(replica).step_by(config.parallel.replicas) {
                    if sender.send(HostBatch::new(draws, encoders)).is_err() {
                        return;
                    }
                }
            }
        });
        Self(receiver)
    }

    pub fn next(&self) -> Result<HostBatch, Error> {
        self.0.recv().expect("the thread outlasts its steps")
    }
}
