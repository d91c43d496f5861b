//! Joins the node's cards to this process's memory and to the fabric.

pub mod calls;
pub(crate) mod channel;
pub(crate) mod waits;

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CqNumber, Key};
use softefa_device_model::card::{ActiveSet, Card, Scan};
use softefa_device_model::error::{AdminError, FindingKind};
use softefa_device_model::platform::{
    AdminFault, Backing, Extent, Fetch, Memory, Observer, Platform, ResourceAllocator,
};
use softefa_fabric::port::{HubAllocator, Port};
use softefa_fabric::telemetry::{
    CardObserver, CardOwner, CardStats, DriverCounter, FindingDetail, FindingKey, ResEntry, Telemetry,
};
use softefa_fabric::topology::NodeUse;

use self::channel::Channel;
use self::waits::Waits;
use crate::Error;
use crate::diagnostics::Diagnostics;
use crate::diagnostics::backtrace::is_within_libfabric;
use crate::memory::remaps::StaleUse;
use crate::memory::{GpuMr, ProcessMemory, check_headroom};
use crate::node::Node;

/// `--check` holds a request this long if its program does not poll.
const HOLD_UNTIL_POLL: Duration = Duration::from_millis(20);
const HOLD_WITHOUT_HOOKS: Duration = Duration::from_micros(100);
const STALL_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Says where a CQ's events go.
pub(crate) struct EventSink {
    pub channel: Arc<Channel>,
    pub cookie: u64,
    pub posted: Cell<u32>,
}

/// Holds what the cards use of the process.
pub(crate) struct ProcessPlatform {
    pub memory: ProcessMemory,
    pub sinks: FxHashMap<(usize, CqNumber), EventSink>,
    /// This is what `RLIMIT_MEMLOCK` would count.
    pub locked_bytes: u64,
    pub diagnostics: Diagnostics,
    pub telemetry: Arc<Telemetry>,
    /// Allocates the slots of the table behind `rdma resource`.
    restrack_slots: Slab<()>,
    started: Instant,
}

pub(crate) struct Engine {
    pub port: Port,
    pub cards: Vec<Card>,
    pub platform: ProcessPlatform,
    pub waits: Waits,
    /// Under `--check`, this maps the cookie by which the library knows a CQ to its card and number.
    checked_cqs: FxHashMap<u64, (usize, CqNumber)>,
    active_set: ActiveSet,
    /// This has a bit for each card that may have requests outstanding.
    waiting: u32,
}

impl Engine {
    pub fn attach(node: &Node) -> Result<Self, Error> {
        let Node { fabric, settings, .. } = node;
        let port = Port::attach(fabric, &settings.node, NodeUse::Shared, settings.ring_slots)?;
        let mut cards: Vec<_> =
            port.cards().iter().map(|card| Card::new(card.gid, card.profile.clone())).collect();
        if port.is_checked() {
            let hold = if node.callers_make_progress() { HOLD_UNTIL_POLL } else { HOLD_WITHOUT_HOOKS };
            for card in &mut cards {
                card.enable_checks(hold);
            }
        }
        let platform = ProcessPlatform {
            memory: ProcessMemory::default(),
            sinks: FxHashMap::default(),
            locked_bytes: 0,
            diagnostics: Diagnostics::new(port.telemetry()),
            telemetry: port.telemetry(),
            restrack_slots: Slab::new(),
            started: Instant::now(),
        };
        Ok(Self {
            port,
            cards,
            platform,
            waits: Waits::new(node.callers_make_progress(), is_within_libfabric()),
            checked_cqs: FxHashMap::default(),
            active_set: ActiveSet::default(),
            waiting: 0,
        })
    }

    /// Drops the engine in a forked child, which did not inherit the mappings and must not unmap them.
    pub fn abandon(self) {
        let ProcessPlatform { memory, telemetry, diagnostics, .. } = self.platform;
        std::mem::forget((memory, telemetry, diagnostics, self.cards));
        self.port.abandon();
    }

    /// Does what there is to do now, and says whether there was anything.
    pub fn step(&mut self) -> bool {
        self.send(Scan::All) | self.receive()
    }

    /// Acts on doorbells and timers.
    #[inline]
    pub fn send(&mut self, scan: Scan) -> bool {
        let Self { port, cards, platform, active_set, waiting, .. } = self;
        let mut progressed = active_set.look(scan, cards.len(), |index| {
            let stepped =
                cards[index].step_within(scan, &platform.for_card(index), &mut port.packet_port(index));
            *waiting |= u32::from(stepped) << index;
            stepped
        });
        // A card outside the active set may have requests too.
        let mut others = if cards.len() > 1 { *waiting } else { 0 };
        while others != 0 {
            let index = others.trailing_zeros() as usize;
            others &= others - 1;
            if cards[index].has_requests() {
                progressed |= cards[index].transmit(&platform.for_card(index), &mut port.packet_port(index));
            } else {
                *waiting &= !(1 << index);
            }
        }
        if progressed {
            port.kick();
        }
        progressed
    }

    /// Takes in packets and ACKs.
    #[inline]
    pub fn receive(&mut self) -> bool {
        let received = self.port.receive(&mut self.cards, |card| self.platform.for_card(card));
        // ACKs may have freed slots in a ring.
        if received && self.has_requests() {
            self.send(Scan::Active);
        }
        if let Some(stale_use) = self.platform.memory.remaps.stale_use.take() {
            self.report_stale_use(stale_use);
        }
        received
    }

    pub fn has_requests(&self) -> bool {
        self.cards[0].has_requests() || self.waiting > 1
    }

    #[cold]
    fn report_stale_use(&self, StaleUse { card, key, address }: StaleUse) {
        let message = || {
            format!(
                "the memory at {address:#x} was mapped anew after {key} was registered, \
                 so a real card would have used the old pages"
            )
        };
        let detail =
            || FindingDetail { message: message(), card, key: Some(key), ..FindingDetail::default() };
        let diagnostics = &self.platform.diagnostics;
        diagnostics.record(diagnostics.key_for_mr(FindingKind::UnmappedMemory, key), false, detail);
    }

    /// Releases the requests that `--check` holds back, because the program now waits for them.
    pub fn release_held(&mut self) {
        if self.port.is_checked() {
            self.cards.iter_mut().for_each(Card::release_held);
        }
    }

    pub fn made_cq(&mut self, card: usize, cq: CqNumber, cookie: u64) {
        if self.port.is_checked() {
            self.checked_cqs.retain(|_, earlier| *earlier != (card, cq));
            self.checked_cqs.insert(cookie, (card, cq));
        }
    }

    /// Under `--check`, finds the CQ that the library knows as `cookie`.
    pub fn checked_cq(&mut self, cookie: u64) -> Option<(&mut Card, CqNumber)> {
        self.checked_cqs.get(&cookie).map(|&(card, cq)| (&mut self.cards[card], cq))
    }

    pub fn registered(&mut self, card: usize, key: Key, Extent { start, length }: Extent) {
        self.platform.diagnostics.registered(key);
        if self.platform.memory.is_peer(start) {
            self.platform.memory.gpu_mrs.insert(key, GpuMr { telemetry: self.port.telemetry(), card });
        } else if self.port.is_checked() && start.backing == Backing::Host {
            self.platform.memory.remaps.add(card, key, start.offset..start.offset + length);
        }
    }

    pub fn deregistered(&mut self, key: Key, extent: Extent) {
        self.platform.memory.remaps.remove(key, extent.start.offset);
        self.platform.memory.gpu_mrs.remove(&key);
    }

    /// Reports the objects that `list_objects` finds on a device with which the program is done.
    pub fn look_for_leaks(&self, card: usize, list_objects: impl FnOnce() -> String) {
        if !self.port.is_checked() {
            return;
        }
        let objects = list_objects();
        if !objects.is_empty() {
            let detail = || FindingDetail {
                message: format!("left at the end: {objects}"),
                card,
                ..FindingDetail::default()
            };
            self.platform.diagnostics.record(FindingKey::of(FindingKind::LeakedObjects), false, detail);
        }
    }

    pub fn has_armed_cq(&self) -> bool {
        !self.platform.sinks.is_empty() && self.cards.iter().any(Card::has_armed_cq)
    }

    /// Finds the CQ with a channel that the library knows as `cookie`.
    pub fn find_cq(&mut self, cookie: u64) -> Option<(&mut Card, CardPlatform<'_>, CqNumber)> {
        let (&(card, cq), _) = self.platform.sinks.iter().find(|(_, sink)| sink.cookie == cookie)?;
        Some((&mut self.cards[card], self.platform.for_card(card), cq))
    }

    pub fn stats(&self, card: usize) -> &CardStats {
        self.platform.telemetry.card(card)
    }

    /// Runs one admin command, and counts it as the driver does.
    pub fn command<T>(
        &mut self,
        card: usize,
        opcode: Opcode,
        command: impl FnOnce(&mut Card, &CardPlatform, &mut HubAllocator) -> Result<T, AdminError>,
    ) -> Result<T, Error> {
        // These two are checked against what is still outstanding.
        if !matches!(opcode, Opcode::DeregMr | Opcode::DestroyAh) && self.port.is_checked() {
            self.release_held();
            self.step();
        }
        if matches!(
            opcode,
            Opcode::RegMr
                | Opcode::CreateAh
                | Opcode::AllocPd
                | Opcode::AllocUar
                | Opcode::CreateCq
                | Opcode::CreateQp
        ) {
            check_headroom()?;
        }
        let AdminFault { stall, fail } = self.port.allocator(card).admin_fault(opcode);
        // A card that is slow to complete a command goes on moving packets.
        let stalled_at = Instant::now();
        while stalled_at.elapsed() < stall {
            // This thread has the lock, so the background thread cannot publish.
            if self.is_sample_due() {
                self.publish_waits(Some(opcode));
            }
            if !self.step() {
                std::thread::sleep(STALL_POLL_INTERVAL);
            }
        }
        let result = match fail {
            Some(errno) => Err(AdminError::Injected(errno)),
            None => {
                command(&mut self.cards[card], &self.platform.for_card(card), &mut self.port.allocator(card))
            }
        };
        let stats = self.stats(card);
        stats.count_driver(DriverCounter::SubmittedCmds);
        stats.count_driver(DriverCounter::CompletedCmds);
        // The kernel finds an object busy before it sends any command.
        if result.as_ref().is_err_and(|error| !matches!(error, AdminError::InUse(_))) {
            stats.count_driver(DriverCounter::CmdsErr);
        }
        Ok(result?)
    }
}

/// This is the process, as one card sees it.
pub(crate) struct CardPlatform<'a> {
    platform: &'a ProcessPlatform,
    card: usize,
}

impl ProcessPlatform {
    /// Takes a slot in the table behind `rdma resource`, and returns it.
    pub fn list(&mut self, card: usize, entry: Option<ResEntry>) -> usize {
        let slot = self.restrack_slots.insert(());
        match entry {
            Some(entry) => self.telemetry.list(slot, card, entry),
            None => self.telemetry.unlist(slot),
        }
        slot
    }

    pub fn unlist(&mut self, slot: usize) {
        self.restrack_slots.remove(slot);
        self.telemetry.unlist(slot);
    }

    fn for_card(&self, card: usize) -> CardPlatform<'_> {
        CardPlatform { platform: self, card }
    }
}

impl Platform for CardPlatform<'_> {
    fn memory(&self) -> &impl Memory {
        &self.platform.memory
    }

    fn now(&self) -> Duration {
        self.platform.started.elapsed()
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

    fn observer(&self) -> impl Observer {
        CardObserver { owner: &self.platform.diagnostics, card: self.card }
    }
}
