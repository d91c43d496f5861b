//! A node whose every DMA is compared with what its packets and descriptors permit.

use std::ops::Range;
use std::time::Duration;

use az::{Az, WrappingAs};
use softefa_device_model::abi::io::{NARROW_WQE, RxDesc, TxBufDesc, TxMetaDesc, TxWqe, WIDE_WQE};
use softefa_device_model::abi::{Access, Key, Operation, QpState, Transport};
use softefa_device_model::card::Device;
use softefa_device_model::objects::QpChange;
use softefa_device_model::platform::{Ack, Direction, FaultAction, Header, PacketId, SharedBytes, TxContext};
use softefa_device_model::profile::{Capabilities, Profile};

use super::regions::Regions;
use crate::bench::{self, MTU, Node, QKEY};
use crate::input::Input;

/// The bench keeps its rings and doorbells below this.
pub const END_OF_RINGS: u64 = 0x7000;
pub const LENGTHS: [u32; 7] = [16, 0, 1, 80, MTU, MTU + 1, 4 * MTU];

type Permit = (Direction, Range<u64>);

pub struct Watched {
    pub node: Node,
    pub regions: Regions,
    /// A fast MR takes its pages from a WQE, so with one the card may reach anything.
    pub is_confined: bool,
    request_buffers: Vec<(Direction, TxBufDesc)>,
    receive_buffers: Vec<TxBufDesc>,
}

/// Returns two nodes that are ready to send, with queue pairs of the same kind.
pub fn pair(input: &mut Input) -> [Watched; 2] {
    let capabilities = Capabilities { ordered_blocks: input.any(), ..Capabilities::default() };
    let (transport, wqe_size) =
        (if input.one_in(4) { Transport::Ud } else { Transport::Srd }, input.pick(&[WIDE_WQE, NARROW_WQE]));
    let (unsolicited, has_checks, rnr_retry) = (input.any(), input.any(), input.pick(&[7, 0, 2]));
    <[Node; 2]>::from(bench::pair_of(Profile { capabilities, ..Profile::default() })).map(|mut node| {
        node.card.destroy_qp(&node.machine, &mut node.supply, node.qp).unwrap();
        node.config.transport = transport;
        node.config.send_ring.entry_size = wqe_size;
        node.config.unsolicited_write_recv = unsolicited;
        node.qp = node.card.create_qp(&node.machine, &mut node.supply, node.config).unwrap();
        let attributes = QpChange { qkey: Some(QKEY), rnr_retry: Some(rnr_retry), ..QpChange::default() };
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            node.modify(QpChange { state: Some(state), ..attributes }).unwrap();
        }
        if has_checks {
            node.card.enable_checks(Duration::ZERO);
        }
        let regions = Regions::new(&mut node);
        Watched { node, regions, is_confined: true, request_buffers: Vec::new(), receive_buffers: Vec::new() }
    })
}

/// Drops the bits of a buffer's key for which a WQE or a receive descriptor has no room.
fn local(buffer: TxBufDesc) -> TxBufDesc {
    TxBufDesc { key: (buffer.key.get() % (1 << Key::BITS)).into(), ..buffer }
}

impl Watched {
    pub fn request(&self, input: &mut Input, peer: &Regions) -> TxWqe {
        let operation = input.pick(&[Operation::Send, Operation::Read, Operation::Write]);
        let length = input.number(&LENGTHS);
        let mut wqe = self.node.request(operation, length);
        let first = if operation == Operation::Send { &self.regions } else { peer };
        wqe.data[..2].copy_from_slice(&[first.buffer(input, length), self.regions.buffer(input, length)]);
        if input.one_in(4) {
            wqe.meta.ctrl1 |= TxMetaDesc::HAS_IMM;
        }
        if input.one_in(6) {
            wqe.meta.ctrl1 |= TxMetaDesc::INLINE_MSG;
            wqe.meta.length = length.wrapping_as::<u16>().into();
        } else {
            wqe.meta.length = input.number(&[1u16, 1, 1, 2, 0]).into();
        }
        wqe
    }

    pub fn post(&mut self, wqe: TxWqe) {
        let (direction, buffers) = match Operation::from_repr(wqe.meta.ctrl1 & TxMetaDesc::OP_TYPE) {
            Some(Operation::Send) => (Direction::FromMemory, &wqe.data[..2]),
            Some(Operation::Write) => (Direction::FromMemory, &wqe.data[1..2]),
            Some(Operation::Read) => (Direction::ToMemory, &wqe.data[1..2]),
            None => (Direction::FromMemory, &[][..]),
        };
        self.request_buffers.extend(buffers.iter().map(|&buffer| (direction, local(buffer))));
        self.node.post(wqe);
    }

    pub fn post_descriptor(&mut self, input: &mut Input) {
        let length = input.number(&[2 * MTU.az::<u16>(), 16, 0]);
        let TxBufDesc { key, address, .. } = self.regions.buffer(input, length.into());
        let flags = if input.one_in(4) { 0 } else { RxDesc::FIRST | RxDesc::LAST };
        let mut descriptor =
            RxDesc { address, req_id: 0.into(), length: length.into(), lkey_ctrl: key | flags };
        input.damage(&mut descriptor);
        let RxDesc { address, length, lkey_ctrl: key, .. } = descriptor;
        self.receive_buffers.push(local(TxBufDesc { length: length.into(), key, address }));
        self.node.post_descriptor(descriptor);
    }

    /// Does whatever else can happen while packets are in flight.
    pub fn disturb(&mut self, input: &mut Input) {
        let node = &mut self.node;
        match input.below(16) {
            0..4 if input.one_in(8) => self.wait_for_retry_timeout(),
            0..4 => node.wait(input.pick(&[100, 1000, 1_000_000])),
            4..9 => self.regions.register(node, input),
            9..11 => self.regions.deregister(node, input),
            11..14 => {
                let (is_lost, ack_is_lost, is_repeated) = input.any();
                let faults = FaultAction { is_lost, ack_is_lost, is_repeated, ..FaultAction::default() };
                node.cable.faults.get_or_insert_default().extend([faults].repeat(input.pick(&[1, 3, 200])));
            }
            14 => {
                let state = Some(input.pick(&[QpState::Rts, QpState::Sqd, QpState::Rts, QpState::Err]));
                let _ = node.modify(QpChange { state, ..QpChange::default() });
            }
            _ if input.any() => node.cable.peer_is_gone ^= true,
            _ => drop(node.card.destroy_ah(&node.machine, &mut node.supply, node.config.pd, node.ah)),
        }
    }

    /// Waits in steps, because the retry time-out is a sum of back-offs and ignores a jump of the clock.
    fn wait_for_retry_timeout(&mut self) {
        for _ in 0..120 {
            self.node.wait(20_000);
            self.step();
        }
    }

    /// Whatever went before, every request ends once its packets arrive and are acknowledged.
    pub fn check_that_requests_end(&mut self) {
        self.node.cable.faults.iter_mut().for_each(Vec::clear);
        let mut idle_rounds = 0;
        while self.node.card.has_unsent() || self.node.card.depths(&self.node.machine)[0] > 0 {
            self.node.wait(1_000_000);
            self.step();
            let in_flight = std::mem::take(&mut self.node.cable.in_flight);
            idle_rounds += u32::from(in_flight.is_empty());
            assert!(idle_rounds <= bench::DEPTH, "a request waits for nothing");
            for (_, context, slot, _) in in_flight {
                self.on_ack(context, Ok(()), &slot);
            }
        }
    }

    pub fn step(&mut self) {
        self.node.step();
        self.check(Self::permits_of_requests);
    }

    pub fn on_ack(&mut self, context: TxContext, ack: Ack, slot: &SharedBytes) {
        self.node.card.on_ack(&self.node.machine, context, ack, slot);
        self.check(Self::permits_of_requests);
    }

    pub fn respond(&mut self, header: &Header, packet_id: Option<PacketId>, slot: &SharedBytes) -> Ack {
        let mut ack = None;
        self.node.card.respond(&self.node.machine, header, packet_id, slot, |given| ack = Some(given));
        self.check(|this| this.permits_of_packet(header));
        let is_first_copy = packet_id.is_some() && header.flags & Header::FIRST_COPY != 0;
        ack.or(is_first_copy.then_some(Ok(()))).expect("every other packet gets an ACK or a NAK")
    }

    fn permits(&self, direction: Direction, buffer: &TxBufDesc) -> impl Iterator<Item = Permit> {
        let access = if direction == Direction::ToMemory { Access::LOCAL_WRITE } else { Access::empty() };
        self.regions.locate(buffer, 0..u64::MAX, access).into_iter().map(move |range| (direction, range))
    }

    fn permits_of_requests(&self) -> Vec<Permit> {
        self.request_buffers.iter().flat_map(|(direction, buffer)| self.permits(*direction, buffer)).collect()
    }

    fn permits_of_packet(&self, header: &Header) -> Vec<Permit> {
        let (direction, access) = match header.operation() {
            _ if (header.dest_qp, header.qkey) != (self.node.qp, QKEY) => return Vec::new(),
            Some(Operation::Read) => (Direction::FromMemory, Access::REMOTE_READ),
            Some(Operation::Write) => (Direction::ToMemory, Access::REMOTE_WRITE),
            Some(Operation::Send) => {
                return self
                    .receive_buffers
                    .iter()
                    .flat_map(|it| self.permits(Direction::ToMemory, it))
                    .collect();
            }
            None => return Vec::new(),
        };
        let Header { total_length, rkey, remote_address, .. } = *header;
        let whole =
            TxBufDesc { length: total_length.into(), key: rkey.0.into(), address: remote_address.into() };
        let start = u64::from(header.packet_offset);
        let ranges = self.regions.locate(&whole, start..start + u64::from(header.packet_length), access);
        // The checker reads what the second copy of a write is about to overwrite.
        let inspection = (header.flags & Header::SECOND_COPY != 0).then_some(Direction::FromMemory);
        let directions = || [direction].into_iter().chain(inspection);
        ranges.into_iter().flat_map(|range| directions().map(move |way| (way, range.clone()))).collect()
    }

    fn check(&self, permits: impl FnOnce(&Self) -> Vec<Permit>) {
        crate::reports::check(&self.node.machine);
        let mut transfers = self.node.machine.transfers.take();
        transfers.retain(|(_, range)| range.end > END_OF_RINGS && self.is_confined);
        let permits = if transfers.is_empty() { Vec::new() } else { permits(self) };
        for (direction, range) in transfers {
            assert!(
                permits.iter().any(|(way, open)| *way == direction
                    && open.start <= range.start
                    && range.end <= open.end),
                "{direction:?} at {range:x?} is beyond {permits:x?}"
            );
        }
    }
}
