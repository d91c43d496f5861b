//! The process, as an engine's cards see it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CqNumber, Key};
use softefa_device_model::error::AccessError;
use softefa_device_model::objects::Numbering;
use softefa_device_model::platform::{Fetch, Memory, Observer, Platform};
use softefa_fabric::telemetry::{CardObserver, ResEntry, Telemetry};
use softefa_os::sync::locked;

use super::channel::Channel;
use crate::diagnostics::{Diagnostics, MrHistory};
use crate::memory::ProcessMemory;
use crate::memory::remaps::RemapDetector;

/// Says where a CQ's events go.
pub(crate) struct EventSink {
    pub channel: Arc<Channel>,
    pub cookie: u64,
    pub posted: Cell<u32>,
}

/// What all engines of a process have in common. Only commands change it.
#[derive(Default)]
pub(crate) struct Common {
    /// This is what `RLIMIT_MEMLOCK` would count.
    pub locked_bytes: AtomicU64,
    pub(super) numberings: Vec<Numbering>,
    mr_history: Arc<MrHistory>,
    /// Only `--check` has one.
    remaps: Option<Arc<RemapDetector>>,
    /// Allocates the slots of the table behind `rdma resource`.
    restrack_slots: Mutex<Slab<()>>,
    stalled_command: Mutex<Option<Opcode>>,
    /// This has a bit for each card that has let a command time out, and so gets no more.
    pub(super) abandoned_cards: AtomicU32,
}

impl Common {
    pub(super) fn new(cards: usize, is_checked: bool) -> Self {
        let numberings = std::iter::repeat_with(Numbering::default).take(cards).collect();
        Self { numberings, remaps: is_checked.then(Arc::default), ..Self::default() }
    }

    /// Returns the admin command that a fault rule is holding up.
    pub fn stalled_command(&self) -> Option<Opcode> {
        *locked(&self.stalled_command)
    }

    pub(super) fn set_stalled_command(&self, opcode: Option<Opcode>) {
        *locked(&self.stalled_command) = opcode;
    }
}

/// Holds what one engine's cards use of the process.
pub(crate) struct EnginePlatform {
    pub memory: ProcessMemory,
    pub sinks: FxHashMap<(usize, CqNumber), EventSink>,
    pub diagnostics: Diagnostics,
    pub telemetry: Arc<Telemetry>,
    pub process: Arc<Common>,
    started: Instant,
}

impl EnginePlatform {
    pub(super) fn new(process: Arc<Common>, telemetry: Arc<Telemetry>) -> Self {
        Self {
            memory: ProcessMemory::new(process.remaps.clone()),
            sinks: FxHashMap::default(),
            diagnostics: Diagnostics::new(telemetry.clone(), process.mr_history.clone()),
            telemetry,
            process,
            started: Instant::now(),
        }
    }

    /// Takes a slot in the table behind `rdma resource`, and returns it.
    pub fn list(&self, card: usize, entry: Option<ResEntry>) -> usize {
        let slot = locked(&self.process.restrack_slots).insert(());
        match entry {
            Some(entry) => self.telemetry.list(slot, card, entry),
            None => self.telemetry.unlist(slot),
        }
        slot
    }

    pub fn unlist(&self, slot: usize) {
        locked(&self.process.restrack_slots).remove(slot);
        self.telemetry.unlist(slot);
    }

    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    #[inline]
    pub(super) fn for_card(&self, card: usize) -> CardPlatform<'_> {
        CardPlatform { platform: self, card }
    }
}

/// This is the process, as one card sees it.
pub(crate) struct CardPlatform<'a> {
    platform: &'a EnginePlatform,
    card: usize,
}

impl Platform for CardPlatform<'_> {
    #[inline]
    fn memory(&self) -> &impl Memory {
        &self.platform.memory
    }

    fn now(&self) -> Duration {
        self.platform.now()
    }

    fn interrupt(&self, cq: CqNumber) {
        if let Some(sink) = self.platform.sinks.get(&(self.card, cq))
            && sink.channel.post(sink.cookie)
        {
            sink.posted.set(sink.posted.get().wrapping_add(1));
        }
    }

    #[inline]
    fn wr_id(&self, fetch: Fetch) -> Option<u64> {
        self.platform.diagnostics.post.wr_id(fetch)
    }

    fn explain_key(&self, key: Key) -> Option<AccessError> {
        self.platform.process.mr_history.explain(self.card, key)
    }

    #[inline(always)]
    fn observer(&self) -> impl Observer {
        CardObserver::new(&self.platform.diagnostics, self.card)
    }
}
