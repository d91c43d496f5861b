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
use crate::{CardId, CardTally, Volume};

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(super) enum Order {
    Serve,
    StopWhenReleased,
    Stop,
}

pub(crate) struct Common {
    registry: Mutex<Registry>,
    order: AtomicU8,
    pub server: Waker,
    pub gateway: Arc<Waker>,
}

impl Common {
    pub fn new(registry: Registry) -> io::Result<Self> {
        let order = AtomicU8::new(Order::Serve as u8);
        Ok(Self { registry: registry.into(), order, server: Waker::new()?, gateway: Waker::new()?.into() })
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn give(&self, order: Order) {
        self.order.store(order as u8, Relaxed);
        self.server.wake();
        self.gateway.wake();
    }

    pub(super) fn order(&self) -> Order {
        Order::from_repr(self.order.load(Relaxed)).unwrap_or(Order::Stop)
    }

    pub fn is_stopping(&self) -> bool {
        self.order() == Order::Stop
    }
}

/// For a thread that sleeps in `poll`, and while awake would rather make no system call.
pub(crate) struct Waker {
    event: OwnedFd,
    has_news: AtomicBool,
}

impl Waker {
    fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, has_news: false.into() })
    }

    pub fn wake(&self) {
        self.has_news.store(true, SeqCst);
        self.end_sleep();
    }

    /// Without [`Waker::was_woken`] saying so.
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

impl AsFd for Waker {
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

    pub(super) fn add_to(&self, tally: &mut [CardTally]) {
        for (&[from, to], &volumes) in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            tally[to.index()].served.insert(from, volumes);
        }
    }
}
