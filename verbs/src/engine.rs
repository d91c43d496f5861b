//! Joins the node's cards to this process's memory and to the fabric.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;
use softefa_device_model::admin::{Interference, Refusal};
use softefa_device_model::function::wire::Opcode;
use softefa_device_model::{
    Allotment, Answer, Attention, Backing, Card, Counter, CqNumber, Departure, Extent, Failure, FindingKind,
    Gid, Host, Key, Memory, Mistake, Operation, Rejection, Scope, SharedBytes, Ticket,
};
use softefa_fabric::{
    Arrival, CardAccount, DriverCounter, Endpoint, Group, Item, Lease, Ledger, Note, Port, Tenancy,
};

use crate::Error;
use crate::channel::Channel;
use crate::context::Context;
use crate::history::History;
use crate::memory::{ProcessMemory, check_headroom};
use crate::node::Node;
use crate::trace::is_within_libfabric;

/// How long `--check` holds a request whose program does not poll.
const HOLD_UNTIL_POLL: Duration = Duration::from_millis(20);
const HOLD_WITHOUT_HOOKS: Duration = Duration::from_micros(100);

/// Where a CQ's events go.
pub(crate) struct EventSink {
    pub channel: Arc<Channel>,
    pub cookie: u64,
    pub posted: Cell<u32>,
}

/// What the cards are plugged into.
pub(crate) struct Machine {
    pub memory: ProcessMemory,
    pub sinks: FxHashMap<(usize, CqNumber), EventSink>,
    /// What `RLIMIT_MEMLOCK` would count.
    pub locked_bytes: u64,
    pub history: History,
    pub ledger: Arc<Ledger>,
    /// Those in use in the inventory.
    places: Slab<()>,
    gids: Vec<Gid>,
    started: Instant,
}

pub(crate) struct Engine {
    pub port: Port,
    pub cards: Vec<Card>,
    pub machine: Machine,
    attention: Attention,
    /// A bit for each card that may have requests outstanding.
    waiting: u32,
}

impl Engine {
    pub fn attach(node: &Node) -> Result<Self, Error> {
        let (fabric, settings) = (&node.fabric, &node.settings);
        let port = Port::attach(fabric, &settings.node, Tenancy::Shared, settings.ring_slots)?;
        let mut cards: Vec<_> =
            port.cards().iter().map(|card| Card::new(card.gid, card.profile.clone())).collect();
        if port.is_checked() {
            let hold = if node.callers_make_progress() { HOLD_UNTIL_POLL } else { HOLD_WITHOUT_HOOKS };
            // Some versions of libfabric read CQs themselves, and never ring their doorbells.
            cards.iter_mut().for_each(|card| card.scrutinize(hold, !is_within_libfabric()));
        }
        let (memory, sinks, places) = Default::default();
        let machine = Machine {
            memory,
            sinks,
            locked_bytes: 0,
            history: History::new(port.ledger()),
            ledger: port.ledger(),
            places,
            gids: port.cards().iter().map(|card| card.gid).collect(),
            started: Instant::now(),
        };
        Ok(Self { port, cards, machine, attention: Attention::default(), waiting: 0 })
    }

    /// For a forked child, which did not inherit the mappings and so must not unmap them.
    pub fn abandon(self) {
        let Machine { memory, ledger, history, .. } = self.machine;
        std::mem::forget((memory, ledger, history, self.cards));
        self.port.abandon();
    }

    /// Does what there is to do now, and says whether there was anything.
    pub fn step(&mut self) -> bool {
        self.send(Scope::All) | self.receive()
    }

    /// Acts on doorbells and timers.
    #[inline]
    pub fn send(&mut self, scope: Scope) -> bool {
        let Self { port, cards, machine, attention, waiting } = self;
        let mut progressed = attention.look(scope, cards.len(), |index| {
            let stepped = cards[index].step_within(scope, &machine.host(index), &mut port.wire(index));
            *waiting |= u32::from(stepped) << index;
            stepped
        });
        // More cards can have requests than are warm.
        let mut others = if cards.len() > 1 { *waiting } else { 0 };
        while others != 0 {
            let index = others.trailing_zeros() as usize;
            others &= others - 1;
            match cards[index].has_requests() {
                true => progressed |= cards[index].transmit(&machine.host(index), &mut port.wire(index)),
                false => *waiting &= !(1 << index),
            }
        }
        if progressed {
            port.announce();
        }
        progressed
    }

    /// Takes in packets and answers.
    #[inline]
    pub fn receive(&mut self) -> bool {
        let received = self.port.receive(&mut Cards { cards: &mut self.cards, machine: &self.machine });
        // Answers may have freed slots.
        if received && self.has_requests() {
            self.send(Scope::Likely);
        }
        if let Some((card, key, address)) = self.machine.memory.watch.stale_use.take() {
            self.report_stale_use(card, key, address);
        }
        received
    }

    pub fn has_requests(&self) -> bool {
        self.cards[0].has_requests() || self.waiting > 1
    }

    #[cold]
    fn report_stale_use(&self, card: usize, key: Key, address: u64) {
        let message = || {
            format!(
                "the memory at {address:#x} was mapped anew after {key} was registered, so a real card would have used the old pages"
            )
        };
        let note = || Note { message: message(), card, key: Some(key), ..Note::default() };
        self.machine.history.record(Group::of(FindingKind::UnmappedMemory), false, note);
    }

    /// The program now waits for its requests.
    pub fn release_held(&mut self) {
        if self.port.is_checked() {
            self.cards.iter_mut().for_each(Card::release_held);
        }
    }

    pub fn registered(&mut self, card: usize, key: Key, Extent { start, length }: Extent) {
        self.machine.history.registered(key);
        if self.machine.memory.is_peer(start) {
            self.machine.memory.gpu_regions.insert(key, (self.port.ledger(), card));
        } else if self.port.is_checked() && start.backing == Backing::Host {
            self.machine.memory.watch.add(card, key, start.offset..start.offset + length);
        }
    }

    pub fn deregistered(&mut self, key: Key, extent: Extent) {
        self.machine.memory.watch.remove(key, extent.start.offset);
        self.machine.memory.gpu_regions.remove(&key);
    }

    /// The program is done with a device, which it has not emptied if `context` has objects.
    pub fn look_for_leaks(&self, context: &Context) {
        if let Some(census) = self.port.is_checked().then(|| context.census()).filter(|it| !it.is_empty()) {
            let note = || Note {
                message: format!("left at the end: {census}"),
                card: context.card,
                ..Note::default()
            };
            self.machine.history.record(Group::of(FindingKind::LeakedObjects), false, note);
        }
    }

    pub fn publish_depths(&self) {
        for (index, card) in self.cards.iter().enumerate() {
            self.account(index).set_depths(card.depths(&self.machine.memory));
        }
    }

    pub fn has_armed_cq(&self) -> bool {
        !self.machine.sinks.is_empty() && self.cards.iter().any(Card::has_armed_cq)
    }

    /// The CQ with a channel that the library knows as `cookie`.
    pub fn find_cq(&mut self, cookie: u64) -> Option<(&mut Card, CardHost<'_>, CqNumber)> {
        let (&(card, cq), _) = self.machine.sinks.iter().find(|(_, sink)| sink.cookie == cookie)?;
        Some((&mut self.cards[card], self.machine.host(card), cq))
    }

    pub fn account(&self, card: usize) -> &CardAccount {
        self.machine.ledger.card(card)
    }

    /// Runs one admin command, and counts it as the driver does.
    pub fn command<T>(
        &mut self,
        card: usize,
        opcode: Opcode,
        command: impl FnOnce(&mut Card, &CardHost, &mut Lease) -> Result<T, Refusal>,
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
        let Interference { stall, fail } = self.port.lease(card).interference(opcode);
        // A card that is slow to answer goes on moving packets.
        let stalled_at = Instant::now();
        while stalled_at.elapsed() < stall {
            (!self.step()).then(|| std::thread::sleep(Duration::from_micros(100)));
        }
        let result = match fail {
            Some(errno) => Err(Refusal::Injected(errno)),
            None => command(&mut self.cards[card], &self.machine.host(card), &mut self.port.lease(card)),
        };
        let account = self.account(card);
        account.count_driver(DriverCounter::SubmittedCmds);
        account.count_driver(DriverCounter::CompletedCmds);
        // The kernel finds an object busy before it sends any command.
        if result.as_ref().is_err_and(|refusal| !matches!(refusal, Refusal::InUse(_))) {
            account.count_driver(DriverCounter::CmdsErr);
        }
        Ok(result?)
    }
}

struct Cards<'a> {
    cards: &'a mut [Card],
    machine: &'a Machine,
}

impl Endpoint for Cards<'_> {
    fn respond(&mut self, card: usize, packet: &Arrival) {
        let host = self.machine.host(card);
        self.cards[card].respond(&host, &packet.header, packet.stamp, packet.payload(), |answer| {
            if let Err(Rejection::Access(error)) = answer {
                self.machine.history.witnessed(card, error);
            }
            packet.answer(answer);
        });
    }

    fn answered(&mut self, card: usize, ticket: Ticket, answer: Answer, slot: &SharedBytes) {
        self.cards[card].answered(&self.machine.host(card), ticket, answer, slot);
    }
}

/// The machine, as one card sees it.
pub(crate) struct CardHost<'a> {
    machine: &'a Machine,
    card: usize,
}

impl Machine {
    /// Gives its place in the inventory.
    pub fn list(&mut self, card: usize, item: Option<Item>) -> usize {
        let place = self.places.insert(());
        item.map_or_else(|| self.ledger.unlist(place), |item| self.ledger.list(place, card, item));
        place
    }

    pub fn unlist(&mut self, place: usize) {
        self.places.remove(place);
        self.ledger.unlist(place);
    }

    fn host(&self, card: usize) -> CardHost<'_> {
        CardHost { machine: self, card }
    }
}

impl CardHost<'_> {
    fn account(&self) -> &CardAccount {
        self.machine.ledger.card(self.card)
    }
}

impl Host for CardHost<'_> {
    fn memory(&self) -> &impl Memory {
        &self.machine.memory
    }

    fn now(&self) -> Duration {
        self.machine.started.elapsed()
    }

    fn interrupt(&self, cq: CqNumber) {
        if let Some(sink) = self.machine.sinks.get(&(self.card, cq))
            && sink.channel.post(sink.cookie)
        {
            sink.posted.set(sink.posted.get().wrapping_add(1));
        }
    }

    fn count(&self, counter: Counter, amount: u64) {
        self.account().count(counter, amount);
    }

    fn served(&self, requester: Gid, operation: Operation, bytes: u32) {
        self.machine.ledger.count_served(self.card, requester, operation, bytes);
    }

    fn failed(&self, failure: Failure) {
        self.account().count_failure(&failure);
        self.machine.history.failed(self.card, &failure);
    }

    fn sent(&self, packet: &Departure) {
        self.machine.ledger.capture(self.machine.gids[self.card], packet);
    }

    fn warn(&self, mistake: Mistake) {
        tracing::info!("{mistake}");
        self.machine.history.mistaken(self.card, &mistake);
    }
}
