//! What the hub's owner, its server and its gateway have in common.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use rustix::event::EventfdFlags;
use softefa_device_model::{Header, Operation};
use strum::EnumCount;

use super::registry::Registry;
use crate::{CardId, CardSnapshot, Volume};

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(super) enum RunState {
    Serve,
    StopWhenReleased,
    Stop,
}

pub(crate) struct HubState {
    registry: Mutex<Registry>,
    run_state: AtomicU8,
    pub server: PollWaker,
    pub gateway: Arc<PollWaker>,
}

impl HubState {
    pub fn new(registry: Registry) -> io::Result<Self> {
        let run_state = AtomicU8::new(RunState::Serve as u8);
        Ok(Self {
            registry: registry.into(),
            run_state,
            server: PollWaker::new()?,
            gateway: PollWaker::new()?.into(),
        })
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_run_state(&self, run_state: RunState) {
        self.run_state.store(run_state as u8, Relaxed);
        self.server.wake();
        self.gateway.wake();
    }

    pub(super) fn run_state(&self) -> RunState {
        RunState::from_repr(self.run_state.load(Relaxed)).unwrap_or(RunState::Stop)
    }

    pub fn is_stopping(&self) -> bool {
        self.run_state() == RunState::Stop
    }
}

/// For a thread that sleeps in `poll`, and while awake would rather make no system call.
pub(crate) struct PollWaker {
    event: OwnedFd,
    has_news: AtomicBool,
}

impl PollWaker {
    fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, has_news: false.into() })
    }

    pub fn wake(&self) {
        self.has_news.store(true, SeqCst);
        self.end_sleep();
    }

    /// Without [`PollWaker::was_woken`] saying so.
    pub fn end_sleep(&self) {
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    pub fn was_woken(&self) -> bool {
        self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst)
    }

    pub fn drain(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

impl AsFd for PollWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// What this host's cards have done on those of others. A target counts it too, but on its own host.
#[derive(Default)]
pub(crate) struct Exports(Mutex<FxHashMap<[CardId; 2], [Volume; Operation::COUNT]>>);

impl Exports {
    pub fn count(&self, to: CardId, header: &Header) {
        let (mut all, from) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), CardId::within(header.source));
        if let Some(operation) = header.operation() {
            all.entry([from, to]).or_default()[operation as usize] +=
                Volume { operations: 1, bytes: header.total_length.into() };
        }
    }

    pub(super) fn add_to(&self, snapshot: &mut [CardSnapshot]) {
        for (&[from, to], &volumes) in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            snapshot[to.index()].served.insert(from, volumes);
        }
    }
}
