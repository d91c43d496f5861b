//! What the hub's owner, its server and its gateway have in common.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::EventfdFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softefa_fabric::control::Client;
use softefa_fabric::ring::Wakers;
use softefa_fabric::topology::{ProcessId, RouteTable};
use softefa_os::shm::{Others, Shared};
use softefa_os::sync::locked;

use crate::registry::Registry;
use crate::registry::exports::Exports;

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum RunState {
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
        locked(&self.registry)
    }

    pub(crate) fn set_run_state(&self, run_state: RunState) {
        self.run_state.store(run_state as u8, Relaxed);
        self.server.wake();
        self.gateway.wake();
    }

    pub(crate) fn run_state(&self) -> RunState {
        RunState::from_repr(self.run_state.load(Relaxed)).unwrap_or(RunState::Stop)
    }

    pub fn is_stopping(&self) -> bool {
        self.run_state() == RunState::Stop
    }
}

/// Wakes a thread that sleeps in `poll`. While awake, the thread can check it without a system call.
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

    /// Wakes the thread, and leaves [`PollWaker::was_woken`] false.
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

/// What the gateway needs to take part in the fabric like any process.
pub(crate) struct GatewayParts {
    pub client: Client,
    pub routes: Shared<RouteTable>,
    pub wakers: Shared<Wakers>,
    pub exports: Arc<Exports>,
}

impl GatewayParts {
    /// Returns the parts, and the server's end of their socket.
    pub fn new(registry: &Registry) -> io::Result<(Self, OwnedFd)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (own, servers) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        registry.routes.0.attach(ProcessId::GATEWAY);
        let parts = Self {
            client: Client::over(own)?,
            routes: Shared::map(&registry.routes.1, Others::Read)?,
            wakers: Shared::map(&registry.wakers.1, Others::Write)?,
            exports: registry.exports.clone(),
        };
        Ok((parts, servers))
    }
}
