//! Joins the node's cards to this process's memory and to the fabric.
//!
//! An engine has one port, and the part of each card that its contexts use. Each opened context belongs to
//! one engine, so threads that use different contexts share no lock.

pub mod calls;
pub(crate) mod channel;
mod command;
mod platform;
pub(crate) mod table;
pub(crate) mod waits;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::{CqNumber, Key, QpNumber};
use softefa_device_model::card::{ActiveSet, Card, Scan};
use softefa_device_model::error::FindingKind;
use softefa_device_model::platform::{Backing, Extent, Memory};
use softefa_fabric::port::Port;
use softefa_fabric::telemetry::{CardOwner, CardStats, FindingDetail, FindingKey};
use softefa_fabric::topology::{MAX_CARDS_PER_NODE, NodeUse};
use softefa_os::sync::locked;

pub(crate) use self::platform::EventSink;
use self::platform::{CardPlatform, Common, EnginePlatform};
pub use self::table::EngineId;
use self::waits::Waits;
use crate::Error;
use crate::memory::remaps::StaleUse;
use crate::memory::{GpuMr, Hazard, gpu, huge_pages};
use crate::node::Node;

/// `--check` holds a request this long if its program does not poll.
const HOLD_UNTIL_POLL: Duration = Duration::from_millis(20);
const HOLD_WITHOUT_HOOKS: Duration = Duration::from_micros(100);

/// Says how the engine hears of the program's posts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hooks {
    /// The user has turned them off.
    Off,
    Unseen,
    /// Requests have come without them, and the report says so.
    Missed,
    Seen,
}

pub(crate) struct Engine {
    pub port: Port,
    pub cards: Vec<Card>,
    pub platform: EnginePlatform,
    pub waits: Waits,
    /// Maps the cookie by which the library knows a CQ to its card and number.
    cqs: FxHashMap<u64, (usize, CqNumber)>,
    active_cards: ActiveSet,
    /// The latest post was to this card.
    latest_card: usize,
    /// This has a bit for each card that may have packets to send although no doorbell is written.
    unsent: u32,
    /// This has a bit for each card with a CQ that has a channel.
    with_events: u32,
    hooks: Hooks,
}

const _: () = assert!(MAX_CARDS_PER_NODE <= u32::BITS as usize);

fn cards_in(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let card = bits.trailing_zeros() as usize;
        bits &= bits.checked_sub(1)?;
        Some(card)
    })
}

impl Engine {
    /// Attaches the process, and returns its first engine.
    pub fn attach(node: &Node) -> Result<Self, Error> {
        let Node { fabric, settings, .. } = node;
        let port = Port::attach(fabric, &settings.node, NodeUse::Shared, settings.ring_slots)?;
        let process = Common::new(port.cards().len(), port.is_checked());
        Ok(Self::new(port, process.into(), node.callers_make_progress()))
    }

    pub fn sibling(&self, id: EngineId) -> Self {
        Self::new(self.port.sibling(id), self.platform.process.clone(), self.hooks != Hooks::Off)
    }

    fn new(port: Port, process: Arc<Common>, has_hooks: bool) -> Self {
        let cards = port.cards().iter().zip(&process.numberings).map(|(info, numbering)| {
            let mut card = Card::new(info.gid, info.shown_profile()).with_numbering(numbering.clone());
            if port.is_checked() {
                card.enable_checks(HOLD_WITHOUT_HOOKS);
            }
            card
        });
        Self {
            cards: cards.collect(),
            platform: EnginePlatform::new(process, port.telemetry()),
            port,
            waits: Waits::default(),
            cqs: FxHashMap::default(),
            active_cards: ActiveSet::default(),
            latest_card: 0,
            unsent: 0,
            with_events: 0,
            hooks: if has_hooks { Hooks::Unseen } else { Hooks::Off },
        }
    }

    /// Drops the engine in a forked child, which did not inherit the mappings and must not unmap them.
    pub fn abandon(self) {
        let EnginePlatform { memory, telemetry, diagnostics, .. } = self.platform;
        std::mem::forget((memory, telemetry, diagnostics, self.cards));
        self.port.abandon();
    }

    #[inline]
    pub fn id(&self) -> EngineId {
        self.port.id().index
    }

    /// Does what there is to do now, and says whether there was anything.
    pub fn step(&mut self) -> bool {
        self.send(Scan::All) | self.receive()
    }

    /// Sends even the requests that `--check` holds back.
    pub fn flush(&mut self) {
        self.release_held();
        self.step();
    }

    /// Acts on doorbells and timers.
    #[inline(never)]
    pub fn send(&mut self, scan: Scan) -> bool {
        let count = self.cards.len();
        let look = |engine: &mut Self, index: usize| {
            let Self { port, cards, platform, unsent, .. } = engine;
            let card = &mut cards[index];
            let stepped = card.step_within(scan, &platform.for_card(index), &mut port.packet_port(index));
            *unsent |= u32::from(card.has_unsent()) << index;
            stepped
        };
        let progressed = ActiveSet::look_within(self, |engine| &mut engine.active_cards, scan, count, look);
        self.port.kick();
        // A card outside the active set may have packets too.
        progressed | (count > 1 && self.send_unsent())
    }

    /// Acts on the doorbell that a hook has seen being rung.
    #[inline]
    pub fn send_from(&mut self, qp: QpNumber) -> bool {
        if self.cards.len() > 1 && !self.cards[self.latest_card].has_qp(qp) {
            self.latest_card = self.platform.diagnostics.card_of(qp).unwrap_or(0);
        }
        let (index, card) = (self.latest_card, &mut self.cards[self.latest_card]);
        let progressed = card.step_qp(qp, &self.platform.for_card(index), &mut self.port.packet_port(index));
        self.unsent |= u32::from(card.has_unsent()) << index;
        self.port.kick();
        progressed
    }

    /// Sends the packets that were waiting for room, or for their time.
    #[inline]
    pub fn send_unsent(&mut self) -> bool {
        self.unsent != 0 && self.transmit()
    }

    #[inline(never)]
    fn transmit(&mut self) -> bool {
        let mut progressed = false;
        for index in cards_in(std::mem::take(&mut self.unsent)) {
            let card = &mut self.cards[index];
            progressed |= card.transmit(&self.platform.for_card(index), &mut self.port.packet_port(index));
            self.unsent |= u32::from(card.has_unsent()) << index;
        }
        self.port.kick();
        progressed
    }

    /// Takes in packets and ACKs.
    #[inline(never)]
    pub fn receive(&mut self) -> bool {
        let touched = Cell::new(0);
        let received = self.port.receive(&mut self.cards, |card| {
            touched.set(touched.get() | 1 << card);
            self.platform.for_card(card)
        });
        if received {
            // ACKs may have freed slots in a ring, or have made a packet ready.
            for card in cards_in(touched.get()) {
                self.unsent |= u32::from(self.cards[card].has_unsent()) << card;
            }
            self.send_unsent();
        }
        if !self.platform.memory.hazards.get_mut().is_empty() {
            self.report_hazards();
        }
        received
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent != 0
    }

    /// Returns the time after which the engine needs a step although nothing has woken it.
    pub fn prepare_to_sleep(&mut self) -> Option<Duration> {
        let now = self.platform.now();
        let timers = cards_in(self.unsent).filter_map(|card| self.cards[card].deadline(now));
        timers.map(|due| due.saturating_sub(now)).chain(self.port.prepare_to_sleep()).min()
    }

    pub fn requests_started(&self) -> u64 {
        self.cards.iter().map(Card::requests_started).sum()
    }

    /// Notes that the program's posts and polls pass through hooks.
    #[inline]
    pub fn see_hooks(&mut self) {
        if self.hooks != Hooks::Seen {
            self.hooks = Hooks::Seen;
            self.cards.iter_mut().for_each(|card| card.set_hold(HOLD_UNTIL_POLL));
        }
    }

    /// Says whether a doorbell may be rung at any moment with no hook to tell of it.
    pub fn lacks_hooks(&self) -> bool {
        self.hooks == Hooks::Off || self.hooks != Hooks::Seen && self.requests_started() > 0
    }

    pub fn look_for_missed_hooks(&mut self) {
        if self.hooks == Hooks::Unseen && self.lacks_hooks() {
            self.hooks = Hooks::Missed;
            let detail = || FindingDetail {
                message: "the program rings doorbells where softefa has no hook, so its requests wait for \
                          the background thread"
                    .into(),
                card: self.cards.iter().position(|card| card.requests_started() > 0).unwrap_or(0),
                ..FindingDetail::default()
            };
            self.platform.diagnostics.record(FindingKey::of(FindingKind::NoHooks), false, detail);
        }
    }

    #[cold]
    fn report_hazards(&self) {
        for hazard in self.platform.memory.hazards.take() {
            match hazard {
                Hazard::StaleUse(stale_use) => self.report_stale_use(stale_use),
                Hazard::Race { card, key, race } => {
                    self.platform.diagnostics.record(race.key(), false, || FindingDetail {
                        card,
                        key: Some(key),
                        ..race.detail("a card")
                    })
                }
            }
        }
    }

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
    #[inline]
    pub fn release_held(&mut self) {
        if self.unsent != 0 && self.port.is_checked() {
            cards_in(self.unsent).for_each(|card| self.cards[card].release_held());
        }
    }

    pub fn made_qp(&mut self, card: usize, qp: QpNumber, cookie: u64) {
        self.platform.diagnostics.made_qp(card, qp);
        self.waits.qp_cookies.insert((card, qp), cookie);
        table::mark_in_use(self.id());
    }

    pub fn made_cq(&mut self, card: usize, cq: CqNumber, cookie: u64, sink: Option<EventSink>) {
        self.cqs.insert(cookie, (card, cq));
        self.waits.cq_cookies.insert((card, cq), cookie);
        if let Some(sink) = sink {
            self.with_events |= 1 << card;
            self.platform.sinks.insert((card, cq), sink);
        }
    }

    pub fn destroyed_cq(&mut self, card: usize, cq: CqNumber) -> Option<EventSink> {
        if let Some(cookie) = self.waits.cq_cookies.remove(&(card, cq)) {
            self.cqs.remove(&cookie);
        }
        self.platform.sinks.remove(&(card, cq))
    }

    /// Finds the CQ that the library knows as `cookie`.
    pub fn find_cq(&mut self, cookie: u64) -> Option<(&mut Card, CardPlatform<'_>, CqNumber)> {
        let &(card, cq) = self.cqs.get(&cookie)?;
        Some((&mut self.cards[card], self.platform.for_card(card), cq))
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.with_events != 0
    }

    #[inline]
    pub fn has_armed_cq(&self) -> bool {
        cards_in(self.with_events).any(|card| self.cards[card].has_armed_cq())
    }

    pub fn registered(&mut self, card: usize, key: Key, Extent { start, length }: Extent) {
        self.platform.diagnostics.mr_history.registered(card, key);
        let memory = &mut self.platform.memory;
        if memory.is_peer(start) {
            memory.gpu_mrs.insert(key, GpuMr { telemetry: self.port.telemetry(), card });
        } else if start.backing == Backing::Host {
            let range = start.offset..start.offset + length;
            if gpu::has_stand_in() {
                locked(&gpu::HOST_MRS).insert(key, range.clone());
            }
            if let Some(remaps) = &memory.remaps {
                remaps.add(card, key, range);
            }
        }
    }

    pub fn deregistered(&mut self, key: Key, extent: Extent) {
        if let Some(remaps) = &self.platform.memory.remaps {
            remaps.remove(key, extent.start.offset);
        }
        self.platform.memory.gpu_mrs.remove(&key);
        if gpu::has_stand_in() {
            locked(&gpu::HOST_MRS).remove(key, extent.start.offset);
        }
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

    /// Notes a `fork` that needs free huge pages for its copies of the `pinned` ones.
    pub fn inspect_fork(&self, pinned: &[Range<u64>]) {
        if !self.port.is_checked() || pinned.is_empty() {
            return;
        }
        let bytes = huge_pages::copied_by_fork(pinned);
        let detail = || FindingDetail {
            message: format!(
                "fork must copy {} KiB of registered huge pages at once, and fails with ENOMEM unless as many \
                 are free",
                bytes >> 10
            ),
            ..FindingDetail::default()
        };
        if bytes > 0 {
            self.platform.diagnostics.record(FindingKey::of(FindingKind::ForkWithHugePages), true, detail);
        }
    }

    pub fn stats(&self, card: usize) -> &CardStats {
        self.platform.telemetry.card(card)
    }
}
