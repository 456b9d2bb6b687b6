//! An NCCL communicator, a copy engine or both, and the thread that watches them. They would wait for a
//! dead peer or a broken link for ever, so that thread aborts them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;
use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use super::ipc::Engine;
use super::library::Library;
use crate::link::Mailbox;
use crate::{Error, Group};

const WATCH_PERIOD: Duration = Duration::from_millis(100);

struct Handle(ncclComm_t, &'static Library);

// SAFETY: NCCL lets any thread use a communicator, one at a time, and it lies behind a mutex.
unsafe impl Send for Handle {}

impl Handle {
    fn join(all: &Group) -> Result<Self, Error> {
        let library = Library::get()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        if all.rank() == 0 {
            // SAFETY: the id is writable.
            library.check(unsafe { (library.unique_id)(&raw mut id) })?;
        }
        let bytes = all.broadcast_bytes(&id.internal.map(|byte| byte as u8))?;
        (id.internal.iter_mut().zip(bytes)).for_each(|(to, byte)| *to = byte as _);
        let mut raw = std::ptr::null_mut();
        // SAFETY: `raw` is writable.
        library.check(unsafe {
            (library.init_rank)(&raw mut raw, all.ranks() as _, id, all.rank() as _)
        })?;
        Ok(Self(raw, library))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the communicator is valid and is not used again. Unlike destroying it, aborting
        // does not wait for peers that may be dead.
        unsafe { (self.1.abort)(self.0) };
    }
}

/// What carries an exchange.
pub(super) struct Carriers {
    /// `None` where the engine reaches every rank.
    handle: Option<Handle>,
    pub engine: Option<Engine>,
}

impl Carriers {
    pub fn nccl(&self) -> Option<(&'static Library, ncclComm_t)> {
        self.handle.as_ref().map(|it| (it.1, it.0))
    }
}

#[derive(Default)]
struct State {
    /// `None` once they have been aborted.
    carriers: Option<Carriers>,
    /// The end of each exchange that is not done, and when it was begun.
    flying: VecDeque<(CudaEvent, Instant)>,
}

pub(super) struct Communicator {
    state: Mutex<State>,
    pub mailbox: Arc<Mailbox>,
}

impl Communicator {
    /// The GPU's context must be bound to this thread.
    pub fn join(all: &Group, engine: Option<Engine>, with_nccl: bool) -> Result<Arc<Self>, Error> {
        let handle = with_nccl.then(|| Handle::join(all)).transpose()?;
        let communicator = Arc::new(Self {
            state: Mutex::default(),
            mailbox: all.mailbox().clone(),
        });
        communicator.state().carriers = Some(Carriers { handle, engine });
        let watched = Arc::downgrade(&communicator);
        std::thread::spawn(move || {
            while watched
                .upgrade()
                .is_some_and(|it| it.watch().inspect_err(|_| it.abort()).is_ok())
            {
                std::thread::sleep(WATCH_PERIOD);
            }
        });
        Ok(communicator)
    }

    /// Lets `enqueue` begin an exchange, and watches it until the event that it returns.
    pub fn run(
        &self,
        enqueue: impl FnOnce(&mut Carriers) -> Result<CudaEvent, Error>,
    ) -> Result<(), Error> {
        let mut state = self.state();
        let Some(carriers) = &mut state.carriers else {
            self.mailbox.check()?;
            return Err(Error::Device(
                "exchanges were aborted by an earlier failure".into(),
            ));
        };
        let done = enqueue(carriers)?;
        state.flying.push_back((done, Instant::now()));
        Ok(())
    }

    pub fn abort(&self) {
        let mut state = self.state();
        state.flying.clear();
        if let Some(Carriers { handle, engine }) = state.carriers.take() {
            // They share a stream, on which either may be stuck behind the other.
            std::thread::scope(|scope| {
                scope.spawn(|| drop(engine));
                drop(handle);
            });
        }
    }

    /// Fails once the run has, and ends the run if NCCL has failed or is stuck.
    fn watch(&self) -> Result<(), Error> {
        let mailbox = &self.mailbox;
        mailbox.check()?;
        let mut state = self.state();
        if let Some((library, raw)) = state.carriers.as_ref().and_then(Carriers::nccl) {
            let mut status = 0;
            // SAFETY: the communicator is valid, and `status` is writable.
            let asked = unsafe { (library.async_error)(raw, &raw mut status) };
            let healthy = library.check(asked).and(library.check(status));
            healthy.map_err(|error| mailbox.fail(mailbox.rank, format!("failed: {error}")))?;
        }
        state.flying.retain(|(done, _)| !done.is_complete());
        let waited = state.flying.front().map(|(_, begun)| begun.elapsed());
        let waited = waited.unwrap_or_default();
        // A peer that has finished may leave while its last bytes are on their way.
        let gone = (0..mailbox.ranks()).find(|&peer| mailbox.has_left(peer));
        match gone.filter(|_| waited > mailbox.timeouts.silence) {
            Some(peer) => Err(mailbox.fail(peer, "left while the others still needed it".into())),
            None if waited > mailbox.timeouts.stall => {
                let reason = format!("waited {:?} for an exchange", mailbox.timeouts.stall);
                Err(mailbox.fail(mailbox.rank, reason))
            }
            None => Ok(()),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
