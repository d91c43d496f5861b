//! A card in a pretend machine, with just enough of a driver to post and poll.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::io::{Cqe, RxDesc, TxBufDesc, TxMetaDesc, TxWqe};
use softefa_device_model::abi::{
    Access, AhNumber, Counter, CqNumber, Gid, Key, Operation, PdNumber, QpNumber, QpState, Status, Transport,
    UarNumber,
};
use softefa_device_model::card::{Card, Device};
use softefa_device_model::error::{AccessError, AdminError, FailedWr, Violation};
use softefa_device_model::objects::{CqConfig, Layout, MrConfig, QpChange, QpConfig, WorkQueue};
use softefa_device_model::platform::{
    Address, AdminFault, Attempt, Blocked, Direction, DmaFault, Extent, FaultAction, FaultTrailer, Header,
    Memory, Observer, PacketId, PacketPort, Platform, ResourceAllocator, Route, SharedBytes, Stores, Transit,
    TxContext, TxPacket, shared_bytes,
};
use softefa_device_model::profile::{MAX_PAYLOAD, Profile, Resource};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const DEPTH: u32 = 64;
pub const MTU: u32 = 256;
pub const QKEY: u32 = 7;
/// The registered memory, whose iova is its address.
pub const DATA: Range<u64> = 0x1_0000..0x1_2000;
/// This is [`DATA`] with some unregistered bytes on each side.
pub const AROUND_DATA: Range<u64> = DATA.start - 0x100..DATA.end + 0x100;
pub const SEND_DOORBELL: u64 = 0;
pub const CQ_DOORBELL: u64 = 8;
pub const RECEIVE_DOORBELL: u64 = 4;
pub const SEND_RING: u64 = 0x1000;
pub const RECEIVE_RING: u64 = 0x4000;
pub const CQ_RING: u64 = 0x5000;
pub const CQ_DEPTH: u32 = 4 * DEPTH;
const ROUTE_SLOTS: usize = 4;

/// Hears of the card's accesses, and may hold some words itself.
pub trait MemoryModel {
    fn read(&self, start: u64, length: usize);
    fn write(&self, start: u64, length: usize);
    fn load(&self, at: u64) -> Option<u32>;
    /// Says whether the word is one of the model's.
    fn store(&self, at: u64, value: u32) -> bool;
}

#[derive(Default)]
pub struct Machine {
    ram: RefCell<Vec<u8>>,
    pub clock: Cell<Duration>,
    pub events: Cell<u32>,
    pub warnings: RefCell<Vec<Violation>>,
    pub failures: RefCell<Vec<FailedWr>>,
    /// This records each DMA that the card has tried.
    pub transfers: RefCell<Vec<(Direction, Range<u64>)>>,
    counters: RefCell<HashMap<&'static str, u64>>,

    pub model: Option<Arc<dyn MemoryModel>>,
}

impl Machine {
    pub fn with_ram() -> Self {
        Self { ram: vec![0; AROUND_DATA.end.az()].into(), ..Self::default() }
    }

    pub fn get(&self, range: Range<u64>) -> Vec<u8> {
        self.ram.borrow()[range.start.az::<usize>()..range.end.az()].to_vec()
    }

    pub fn put(&self, at: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        value.write_to_prefix(&mut self.ram.borrow_mut()[at.az::<usize>()..]).unwrap();
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.borrow().get(<&str>::from(counter)).copied().unwrap_or(0)
    }

    fn each_byte(
        &self,
        direction: Direction,
        at: Address,
        shared: &SharedBytes,
        act: fn(&mut u8, &AtomicU8),
    ) -> Result<(), DmaFault> {
        let end = at.offset.saturating_add(shared.len() as u64);
        self.transfers.borrow_mut().push((direction, at.offset..end));
        let mut ram = self.ram.borrow_mut();
        let bytes = ram.get_mut(at.offset.az::<usize>()..).and_then(|rest| rest.get_mut(..shared.len()));
        bytes.ok_or(DmaFault)?.iter_mut().zip(shared).for_each(|(byte, shared)| act(byte, shared));
        Ok(())
    }
}

impl Memory for Machine {
    fn read(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        self.model.iter().for_each(|model| model.read(from.offset, into.len()));
        self.each_byte(Direction::FromMemory, from, into, |byte, into| into.store(*byte, Relaxed))
    }

    fn write(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        self.model.iter().for_each(|model| model.write(to.offset, from.len()));
        self.each_byte(Direction::ToMemory, to, from, |byte, from| *byte = from.load(Relaxed))
    }

    fn write_in_order(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        self.write(to, from)
    }

    fn load_word(&self, at: Address) -> Result<u32, DmaFault> {
        if let Some(word) = self.model.as_ref().and_then(|model| model.load(at.offset)) {
            return Ok(word);
        }
        let mut word = 0u32;
        self.read(at, shared_bytes(word.as_mut_bytes())).map(|()| word)
    }

    fn store_word(&self, at: Address, value: u32) -> Result<(), DmaFault> {
        if self.model.as_ref().is_some_and(|model| model.store(at.offset, value)) {
            return Ok(());
        }
        self.write(at, shared_bytes(&mut value.to_le_bytes()))
    }

    fn store_count(&self, at: Address, value: u64) -> Result<(), DmaFault> {
        self.write(at, shared_bytes(&mut value.to_le_bytes()))
    }

    fn swap_word(&self, at: Address, value: u32) -> Result<u32, DmaFault> {
        let old = self.load_word(at)?;
        self.store_word(at, value).map(|()| old)
    }
}

impl Platform for Machine {
    fn memory(&self) -> &impl Memory {
        self
    }

    fn now(&self) -> Duration {
        self.clock.get()
    }

    fn interrupt(&self, _: CqNumber) {
        self.events.set(self.events.get() + 1);
    }

    fn observer(&self) -> impl Observer {
        self
    }
}

impl Observer for &Machine {
    fn count(&self, counter: Counter, amount: u64) {
        *self.counters.borrow_mut().entry(counter.into()).or_default() += amount;
    }

    fn served(&self, _: Gid, _: Operation, _: u32) {}

    fn sent(&self, _: &TxPacket) {}

    fn denied_access(&self, _: AccessError) {}

    fn failed(&self, failure: FailedWr) {
        self.failures.borrow_mut().push(failure);
    }

    fn warn(&self, violation: Violation) {
        self.warnings.borrow_mut().push(violation);
    }
}

pub fn empty_slot() -> Vec<AtomicU8> {
    std::iter::repeat_with(AtomicU8::default).take(MAX_PAYLOAD).collect()
}

#[derive(Default)]
pub struct Cable {
    offered: Vec<AtomicU8>,
    pub in_flight: Vec<(Header, TxContext, Vec<AtomicU8>, Option<FaultTrailer>)>,
    /// These are the faults of the coming attempts, last first, after which all goes well. `None` is a fabric
    /// without faults.
    pub faults: Option<Vec<FaultAction>>,
    /// These duplicates have yet to arrive.
    pub repeats: Vec<(Header, Vec<AtomicU8>, Option<PacketId>)>,
    pub peer_is_gone: bool,
}

impl Transit for Cable {
    fn is_on_its_way(&self, _: Route, matches: impl Fn(TxContext) -> bool) -> bool {
        self.in_flight.iter().any(|&(_, context, _, trailer)| trailer.is_some() && matches(context))
    }
}

impl PacketPort for Cable {
    fn route(&self, _: Gid, _: QpNumber) -> Option<Route> {
        Some(Route(0))
    }

    fn next_slot(&mut self, _: Route, _: u32) -> Result<(&SharedBytes, Stores), Blocked> {
        if self.peer_is_gone {
            return Err(Blocked::Broken(softefa_device_model::error::Nak::ProcessGone));
        }
        self.offered = empty_slot();
        if self.in_flight.len() < ROUTE_SLOTS {
            Ok((&self.offered, Stores::Cached))
        } else {
            Err(Blocked::Full)
        }
    }

    fn send(&mut self, _: Route, header: &Header, context: TxContext, trailer: Option<&FaultTrailer>) {
        if let Some(trailer) = trailer.filter(|it| it.faults.is_repeated) {
            self.repeats.push((
                *header,
                self.offered.iter().map(|byte| byte.load(Relaxed).into()).collect(),
                trailer.packet_id,
            ));
        }
        self.in_flight.push((*header, context, std::mem::take(&mut self.offered), trailer.copied()));
    }

    fn has_faults(&self, _: Gid) -> bool {
        self.faults.is_some()
    }

    fn packet_id(&self, tag: u32, version: u32) -> PacketId {
        PacketId { sender: 1, tag, version, age: 0 }
    }

    fn faults(&mut self, _: Gid, _: &Attempt) -> FaultAction {
        self.faults.as_mut().and_then(Vec::pop).unwrap_or_default()
    }

    fn injected_status(&mut self, _: Gid, _: Operation) -> Option<Status> {
        None
    }

    fn retry_timeout(&mut self, _: Gid) -> Duration {
        Duration::from_secs(2)
    }
}

/// Has three of everything but pages.
#[derive(Default)]
pub struct Supply {
    pub taken: HashMap<String, u64>,
    pub last_name: u32,
    /// There are this many more of everything.
    pub surplus: u64,
    pub admin_fault: AdminFault,
}

impl Transit for Supply {
    fn is_on_its_way(&self, _: Route, _: impl Fn(TxContext) -> bool) -> bool {
        false
    }
}

impl ResourceAllocator for Supply {
    fn take(&mut self, resource: Resource, amount: u64) -> Result<(), AdminError> {
        let taken = self.taken.entry(resource.to_string()).or_default();
        if *taken + amount > self.surplus + if resource == Resource::Page { 16 } else { 3 } {
            return Err(AdminError::Exhausted(resource));
        }
        *taken += amount;
        Ok(())
    }

    fn give_back(&mut self, resource: Resource, amount: u64) {
        *self.taken.entry(resource.to_string()).or_default() -= amount;
    }

    fn claim_qp(&mut self) -> Result<QpNumber, AdminError> {
        self.take(Resource::Qp, 1)?;
        self.claim_key().map(|key| QpNumber(key.0.wrapping_as()))
    }

    fn release_qp(&mut self, _: QpNumber) {
        self.give_back(Resource::Qp, 1);
    }

    fn claim_key(&mut self) -> Result<Key, AdminError> {
        self.last_name += 1;
        Ok(Key(self.last_name))
    }

    fn release_key(&mut self, _: Key) {}

    fn card_exists(&self, card: Gid) -> bool {
        card != Gid::default()
    }

    fn admin_fault(&mut self, _: Opcode) -> AdminFault {
        self.admin_fault
    }
}

/// Both nodes of a pair give their objects the same numbers.
pub struct Node {
    pub card: Card,
    pub machine: Machine,
    pub cable: Cable,
    pub supply: Supply,
    pub config: QpConfig,
    pub qp: QpNumber,
    pub ah: AhNumber,
    pub key: Key,
    sends: u32,
    receives: u32,
    polled: u32,
}

pub fn gid(number: u8) -> Gid {
    Gid([number; 16])
}

pub fn pair() -> (Node, Node) {
    pair_of(Profile::default())
}

pub fn pair_of(profile: Profile) -> (Node, Node) {
    (Node::new(1, 2, profile.clone()), Node::new(2, 1, profile))
}

pub fn cq_config(uar: UarNumber) -> CqConfig {
    CqConfig {
        uar,
        ring: Address::host(CQ_RING),
        sub_cqs: 1,
        depth: CQ_DEPTH,
        entry_size: Cqe::WIDE,
        doorbell: Address::host(CQ_DOORBELL),
        interrupts: true,
        source_gid: true,
        long_request_ids: true,
    }
}

pub fn region(pd: PdNumber, extents: impl IntoIterator<Item = Range<u64>>, access: Access) -> MrConfig {
    let extent = |tracked: Range<u64>| Extent {
        start: Address::host(tracked.start),
        length: tracked.end - tracked.start,
    };
    MrConfig {
        pd,
        iova: DATA.start,
        layout: Layout::Extents(extents.into_iter().map(extent).collect()),
        page_shift: 12,
        access,
    }
}

impl Node {
    fn new(own: u8, peer: u8, profile: Profile) -> Self {
        let mut card = Card::new(gid(own), Profile { mtu: MTU, ..profile });
        let machine = Machine::with_ram();
        machine.put(
            AROUND_DATA.start,
            &AROUND_DATA.map(|at| (at % 251) as u8 ^ own << 6).collect::<Vec<_>>()[..],
        );
        let mut supply = Supply::default();
        let (uar, pd) = (card.alloc_uar(&mut supply).unwrap(), card.alloc_pd(&mut supply).unwrap());
        let cq = card.create_cq(&machine, &mut supply, cq_config(uar)).unwrap();
        let ring = |start, entry_size, doorbell| WorkQueue {
            start: Address::host(start),
            entries: DEPTH,
            entry_size,
            doorbell: Address::host(doorbell),
        };
        let config = QpConfig {
            uar,
            pd,
            transport: Transport::Srd,
            send_cq: cq,
            receive_cq: cq,
            send_ring: ring(SEND_RING, 128, SEND_DOORBELL),
            receive_ring: ring(RECEIVE_RING, 16, RECEIVE_DOORBELL),
            service_level: 0,
            unsolicited_write_recv: false,
            long_request_ids: true,
        };
        let qp = card.create_qp(&machine, &mut supply, config).unwrap();
        let ah = card.create_ah(&machine, &mut supply, pd, gid(peer)).unwrap();
        let key = card.register_mr(&mut supply, &region(pd, [DATA], Access::all())).unwrap();
        let cable = Cable::default();
        let mut node =
            Self { card, machine, cable, supply, config, qp, ah, key, sends: 0, receives: 0, polled: 0 };
        node.bring_up();
        node
    }

    fn bring_up(&mut self) {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            self.modify(QpChange { state: Some(state), qkey: Some(QKEY), ..QpChange::default() }).unwrap();
        }
    }

    /// The new QP has the number of the old.
    pub fn replace_qp(&mut self) {
        self.card.destroy_qp(&self.machine, &mut self.supply, self.qp).unwrap();
        self.supply.last_name = u32::from(self.qp.0) - 1;
        assert_eq!(self.card.create_qp(&self.machine, &mut self.supply, self.config), Ok(self.qp));
        self.bring_up();
    }

    pub fn modify(&mut self, change: QpChange) -> Result<(), AdminError> {
        self.card.modify_qp(&self.machine, self.qp, change)
    }

    /// Returns a request between the starts of the two nodes' [`DATA`], whose id is its number.
    pub fn request(&self, operation: Operation, length: u32) -> TxWqe {
        let meta = TxMetaDesc {
            req_id: self.sends.wrapping_as::<u16>().into(),
            ctrl1: TxMetaDesc::META_DESC | operation as u8,
            ctrl2: TxMetaDesc::FIRST_AND_LAST | TxMetaDesc::COMP_REQ,
            dest_qp_num: self.qp.0.into(),
            length: 1.into(),
            ah: self.ah.0.into(),
            qkey: QKEY.into(),
            ..TxMetaDesc::default()
        };
        let buffer = TxBufDesc { length: length.into(), key: self.key.0.into(), address: DATA.start.into() };
        TxWqe { meta, data: [buffer; 6] }
    }

    pub fn post(&mut self, mut wqe: TxWqe) {
        wqe.meta.ctrl2 ^= if self.sends & DEPTH == 0 { 0 } else { TxMetaDesc::PHASE };
        let size = self.config.send_ring.entry_size;
        self.machine.put(SEND_RING + u64::from(self.sends % DEPTH * size), &wqe.as_bytes()[..size as usize]);
        self.sends += 1;
        self.machine.put(SEND_DOORBELL, &(self.sends & 0xffff));
    }

    pub fn send(&mut self, length: u32) {
        self.post(self.request(Operation::Send, length));
    }

    pub fn post_receive(&mut self, length: u16) {
        self.post_descriptor(RxDesc {
            address: DATA.start.into(),
            req_id: self.receives.wrapping_as::<u16>().into(),
            length: length.into(),
            lkey_ctrl: (self.key.0 | RxDesc::FIRST | RxDesc::LAST).into(),
        });
    }

    pub fn post_descriptor(&mut self, descriptor: RxDesc) {
        self.machine.put(RECEIVE_RING + u64::from(self.receives % DEPTH) * 16, &descriptor);
        self.receives += 1;
        self.machine.put(RECEIVE_DOORBELL, &(self.receives & 0xffff));
    }

    pub fn poll(&mut self) -> Vec<Cqe> {
        std::iter::from_fn(|| {
            let at = CQ_RING + u64::from(self.polled % CQ_DEPTH * Cqe::WIDE);
            let cqe = Cqe::read_from_bytes(&self.machine.get(at..at + 32)).unwrap();
            let is_new = (cqe.flags & Cqe::PHASE != 0) == (self.polled & CQ_DEPTH == 0);
            self.polled += u32::from(is_new);
            is_new.then_some(cqe)
        })
        .collect()
    }

    pub fn statuses(&mut self) -> Vec<Status> {
        self.poll().iter().map(|cqe| Status::from_repr(cqe.status).unwrap()).collect()
    }

    pub fn step(&mut self) {
        self.card.step(&self.machine, &mut self.cable);
    }

    /// Delivers one of the packets in flight, and its ACK. Returns whether there was any.
    pub fn deliver(&mut self, to: &mut Node, choice: usize) -> bool {
        self.step();
        // Time passes at both ends, or the receiver would take every retransmission for older than its QP.
        to.machine.clock.set(to.machine.clock.get().max(self.machine.clock.get()));
        let Some(index) = choice.checked_rem(self.cable.in_flight.len()) else { return false };
        let (header, context, slot, trailer) = self.cable.in_flight.remove(index);
        let mut ack = None;
        to.card.respond(&to.machine, &header, trailer.and_then(|it| it.packet_id), &slot, |given| {
            ack = Some(given)
        });
        self.card.on_ack(&self.machine, context, ack.unwrap(), &slot);
        true
    }

    /// Delivers a copy of an earlier packet, if there is one.
    pub fn repeat(&mut self, to: &mut Node, choice: usize) {
        if let Some(index) = choice.checked_rem(self.cable.repeats.len()) {
            let (header, slot, packet_id) = self.cable.repeats.remove(index);
            to.card.respond(&to.machine, &header, packet_id, &slot, |_| ());
        }
    }

    /// Delivers in order until nothing more is sent.
    pub fn drain(&mut self, to: &mut Node) {
        while self.deliver(to, 0) {}
    }

    pub fn wait(&self, microseconds: u64) {
        self.machine.clock.set(self.machine.clock.get() + Duration::from_micros(microseconds));
    }
}
