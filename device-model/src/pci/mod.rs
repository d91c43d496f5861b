//! The card as a driver meets it: registers, an admin queue and interrupts, in front of a [`Card`].

mod admin_queue;
mod audit;
mod bars;
mod commands;
mod events;
mod features;
mod registers;

use std::cell::RefCell;
use std::time::Duration;

use self::admin_queue::AdminQueue;
use self::audit::Audit;
pub use self::bars::{Bars, DOORBELLS, SEND_RINGS};
use self::events::{Aenq, EventQueues};
use self::registers::Registers;
use crate::abi::admin::{AdminApi, AenqGroup};
use crate::abi::io::CqDoorbell;
use crate::abi::{Counter, CqNumber, Gid};
use crate::card::{Card, Device};
use crate::error::Violation;
use crate::platform::{
    Ack, Address, Condition, Header, Memory, Observer, PacketId, PacketPort, Platform, ResourceAllocator,
    SharedBytes, TxContext,
};
use crate::profile::Profile;

/// The number of MSI-X vectors: the admin queue has one, and so has each event queue.
pub const VECTORS: u16 = Profile::MAX_EQ + 1;

/// The machine that a [`PciDevice`] is plugged into.
pub trait Bus {
    /// Returns the machine's memory, which must include [`SEND_RINGS`] and [`DOORBELLS`].
    fn memory(&self) -> &impl Memory;
    /// Returns the time since any fixed moment.
    fn now(&self) -> Duration;
    fn observer(&self) -> impl Observer;
    /// Sends an MSI-X message.
    fn signal(&self, vector: u8);
    /// Returns the sum of what [`Observer::count`] was given for `counter`.
    fn total(&self, counter: Counter) -> u64;
    /// Returns how long the card asks its driver to wait for a command, if a fault rule says.
    fn admin_timeout(&self) -> Option<Duration> {
        None
    }
    /// Says whether a fault rule drops the keep-alive that is due.
    fn drops_keep_alive(&self) -> bool {
        false
    }
}

/// A card behind its PCI front end.
pub struct PciDevice {
    card: Card,
    guid: u64,
    api: AdminApi,
    bars: Bars,
    registers: Registers,
    admin: AdminQueue,
    aenq: Aenq,
    audit: Audit,
    /// This is a cell because the card raises events while it is itself borrowed.
    events: RefCell<EventQueues>,
}

impl PciDevice {
    pub fn new(gid: Gid, guid: u64, profile: Profile, api: AdminApi) -> Self {
        Self {
            bars: Bars::new(&profile),
            card: Card::new(gid, profile),
            guid,
            api,
            registers: Registers::default(),
            admin: AdminQueue::default(),
            aenq: Aenq::default(),
            audit: Audit::default(),
            events: RefCell::default(),
        }
    }

    /// Calls [`Card::enable_checks`]. Nothing tells when a guest polls, so requests are held only briefly.
    pub fn enable_checks(&mut self) {
        self.card.enable_checks(Duration::from_micros(100));
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    pub fn bars(&self) -> &Bars {
        &self.bars
    }

    /// Returns whether there is a QP, whose doorbell a guest could write without a trap.
    pub fn has_queue_pairs(&self) -> bool {
        !self.card.qps.is_empty()
    }

    /// Returns the device to its state at power-on. No DMA follows.
    pub fn reset(&mut self, allocator: &mut impl ResourceAllocator) {
        self.card.reset(allocator);
        self.bars = Bars::new(self.card.profile());
        self.registers = Registers::default();
        self.admin = AdminQueue::default();
        self.aenq = Aenq::default();
        self.audit = Audit::default();
        self.events = RefCell::default();
    }

    /// Sends a keep-alive if one is due, and calls [`Card::step`].
    pub fn step(&mut self, bus: &impl Bus, port: &mut impl PacketPort) -> bool {
        if self.is_silent(bus) {
            return false;
        }
        if let Some(vector) = self.aenq.keep_alive(bus) {
            self.registers.interrupt(bus, vector);
        }
        self.card.step(&EqPlatform { bus, events: &self.events }, port)
    }

    /// Tells the driver of a fatal error or a warning, and returns whether it was listening.
    pub fn notify(&mut self, bus: &impl Bus, group: AenqGroup) -> bool {
        self.aenq.push(bus, group).map(|vector| self.registers.interrupt(bus, vector)).is_some()
    }

    fn is_silent(&mut self, bus: &impl Bus) -> bool {
        let is_silent = bus.observer().condition() != Condition::Working;
        self.audit.is_excused |= is_silent;
        is_silent
    }

    /// Handles a store to the doorbell BAR. Every store beyond [`Bars::shared_doorbell_bytes`] must come
    /// here.
    pub fn write_doorbell(&mut self, bus: &impl Bus, offset: u64, value: u32) {
        let stored = bus.memory().store_word(Address { backing: DOORBELLS, offset }, value);
        if stored.is_ok() && offset >= self.bars.shared_doorbell_bytes() && CqDoorbell(value).arms() {
            match self.bars.cq_with_doorbell(offset) {
                Some(cq) => {
                    tracing::debug!("doorbell arms {cq}");
                    self.card.cq_armed(&EqPlatform { bus, events: &self.events }, cq);
                }
                None if self.audit.is_excused => {}
                None => bus
                    .observer()
                    .warn(Violation::ArmedNothing(format!("the CQ with the doorbell {offset:#x}"))),
            }
        }
    }
}

impl<B: Bus> Device<B> for PciDevice {
    fn respond(
        &mut self,
        bus: &B,
        header: &Header,
        packet_id: Option<PacketId>,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        self.card.respond(&EqPlatform { bus, events: &self.events }, header, packet_id, slot, ack);
    }

    fn on_ack(&mut self, bus: &B, context: TxContext, ack: Ack, slot: &SharedBytes) {
        self.card.on_ack(&EqPlatform { bus, events: &self.events }, context, ack, slot);
    }
}

/// The bus as the card sees it: a completion event goes through an event queue.
struct EqPlatform<'a, B> {
    bus: &'a B,
    events: &'a RefCell<EventQueues>,
}

impl<B: Bus> Platform for EqPlatform<'_, B> {
    fn interrupt(&self, cq: CqNumber) {
        self.events.borrow_mut().raise(self.bus, cq);
    }

    fn memory(&self) -> &impl Memory {
        self.bus.memory()
    }

    fn now(&self) -> Duration {
        self.bus.now()
    }

    fn observer(&self) -> impl Observer {
        self.bus.observer()
    }
}
