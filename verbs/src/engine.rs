//! Joins the node's cards to this process's memory and to the fabric.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softefa_device_model::admin::{Interference, Refusal};
use softefa_device_model::function::wire::Opcode;
use softefa_device_model::{
    Allotment, Answer, Card, Counter, CqNumber, Failure, Gid, Host, Memory, Mistake, Operation, SharedBytes,
    Ticket,
};
use softefa_fabric::{Arrival, CardAccount, DriverCounter, Endpoint, Lease, Ledger, Port, Tenancy};

use crate::Error;
use crate::channel::Channel;
use crate::memory::ProcessMemory;
use crate::node::Node;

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
    ledger: Ledger,
    started: Instant,
}

pub(crate) struct Engine {
    pub port: Port,
    pub cards: Vec<Card>,
    pub machine: Machine,
}

impl Engine {
    pub fn attach(node: &Node) -> Result<Self, Error> {
        let port =
            Port::attach(&node.fabric, &node.settings.node, Tenancy::Shared, node.settings.ring_slots)?;
        let cards = port.cards().iter().map(|card| Card::new(card.gid, card.profile.clone())).collect();
        let (memory, sinks) = Default::default();
        let machine =
            Machine { memory, sinks, locked_bytes: 0, ledger: port.ledger(), started: Instant::now() };
        Ok(Self { port, cards, machine })
    }

    /// For a forked child, which did not inherit the mappings and so must not unmap them.
    pub fn abandon(self) {
        let Machine { memory, ledger, .. } = self.machine;
        std::mem::forget((memory, ledger, self.cards));
        self.port.abandon();
    }

    /// Does what there is to do now, and says whether there was anything.
    pub fn step(&mut self) -> bool {
        let sent = self.step_cards();
        let received = self.port.receive(&mut Cards { cards: &mut self.cards, machine: &self.machine });
        if received {
            // Answers have freed slots.
            self.step_cards();
        }
        sent || received
    }

    fn step_cards(&mut self) -> bool {
        let mut progressed = false;
        for (index, card) in self.cards.iter_mut().enumerate() {
            progressed |= card.step(&self.machine.host(index), &mut self.port.wire(index));
        }
        if progressed {
            self.port.announce();
        }
        progressed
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
        self.cards[card]
            .respond(&host, &packet.header, packet.stamp, packet.payload(), |answer| packet.answer(answer));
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
        self.account().count_served(requester, operation, bytes);
    }

    fn failed(&self, failure: Failure) {
        self.account().count_failure(failure);
    }

    fn warn(&self, mistake: Mistake) {
        tracing::warn!("{mistake}");
    }
}
