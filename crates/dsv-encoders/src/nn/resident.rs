//! Keeps a model on a thread of its own, and loads it when it is first used.
//!
//! Callers take turns, so memory does not grow with their number, and a GPU sees one stream. A
//! mutex would not do: callers are often Rayon workers, and one that waited on Rayon inside Burn
//! could pick up a second call and block on the lock that it holds.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use burn::tensor::Device;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::on_gpu;
use crate::Error;

type Build<M> = Box<dyn Fn(&Device) -> Result<M, Error> + Send + Sync>;
type Job<M> = Box<dyn FnOnce(&mut Home<M>) + Send>;

struct Home<M> {
    build: Build<M>,
    device: Device,
    model: Option<M>,
    /// For the CPU, since every worker of the global pool may be waiting for this thread.
    pool: Option<ThreadPool>,
}

pub(crate) struct Resident<M> {
    jobs: Option<Sender<Job<M>>>,
    thread: Option<JoinHandle<()>>,
}

fn no_thread(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("the encoder's thread cannot run: {error}"))
}

impl<M: Send + 'static> Home<M> {
    fn run<T: Send>(
        &mut self,
        work: impl FnOnce(&M, &Device) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        if self.pool.is_none() && !on_gpu(&self.device) {
            self.pool = Some(ThreadPoolBuilder::new().build().map_err(no_thread)?);
        }
        let task = || {
            let model = match self.model.take() {
                Some(model) => model,
                None => (self.build)(&self.device)?,
            };
            work(self.model.insert(model), &self.device)
        };
        match &self.pool {
            Some(pool) => pool.install(task),
            None => task(),
        }
    }

    fn clear(&mut self) {
        if self.model.take().is_some() {
            self.device.memory_cleanup();
        }
        self.pool = None;
    }
}

impl<M: Send + 'static> Resident<M> {
    pub fn new(
        device: &Device,
        build: impl Fn(&Device) -> Result<M, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let mut home = Home {
            build: Box::new(build),
            device: device.clone().without_autodiff(),
            model: None,
            pool: None,
        };
        let (jobs, queue) = channel::<Job<M>>();
        let serve = move || {
            queue.into_iter().for_each(|job| job(&mut home));
            home.clear();
        };
        let thread = std::thread::Builder::new()
            .name("encoder".into())
            .spawn(serve)
            .map_err(no_thread)?;
        Ok(Self {
            jobs: Some(jobs),
            thread: Some(thread),
        })
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&M, &Device) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.visit(|home| home.run(work))?
    }

    pub fn unload(&self) {
        // A device that fails here fails the next call too, which reports it.
        let _ = self.visit(Home::clear);
    }

    fn visit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Home<M>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = channel();
        if let Some(jobs) = &self.jobs {
            // GPU runtimes panic when they run out of memory.
            let _ = jobs.send(Box::new(move |home| {
                let _ = reply.send(catch_unwind(AssertUnwindSafe(|| job(home))));
            }));
        }
        answer.recv().map_err(no_thread)?.map_err(failure)
    }
}

fn failure(panic: Box<dyn Any + Send>) -> Error {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    let cause = text
        .and_then(|text| text.lines().next())
        .unwrap_or("no reason given");
    Error::Device(format!("the encoder failed on its device: {cause}"))
}

impl<M> Drop for Resident<M> {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
