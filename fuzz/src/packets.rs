//! A hostile peer's packets and answers. The card touches no byte but those that a valid key, of the
//! right domain and with the right access, opens to that packet or request. No answer leaves a
//! request stuck.

use std::time::Duration;

use softefa_device_model::abi::{Key, QpNumber, QpState, Transport};
use softefa_device_model::error::{AccessError, Nak};
use softefa_device_model::platform::{Ack, Header, PacketId, shared_bytes};
use softefa_device_model::profile::MAX_PAYLOAD;

use crate::bench::{self, MTU, QKEY};
use crate::data_path::{self, LENGTHS, Watched};
use crate::input::Input;

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let [mut card, peer] = data_path::pair(input);
    let slot = &mut [0xa5; MAX_PAYLOAD];
    while !input.is_empty() {
        match input.below(10) {
            0..4 => {
                let (header, packet_id) = (header(input, &card), packet_id(input));
                let room = if input.one_in(16) { MTU as usize } else { MAX_PAYLOAD };
                let _ = card.respond(&header, packet_id, shared_bytes(&mut slot[..room]));
            }
            4..6 if !card.node.cable.in_flight.is_empty() => {
                let in_flight = &mut card.node.cable.in_flight;
                let (_, context, ..) = in_flight.remove(input.below(in_flight.len()));
                card.on_ack(context, ack(input), shared_bytes(slot));
            }
            4..7 => card.post(card.request(input, &peer.regions)),
            7 => card.post_descriptor(input),
            _ => card.disturb(input),
        }
        card.step();
    }
    card.check_that_requests_end();
}

fn header(input: &mut Input, card: &Watched) -> Header {
    const FLAGS: [u16; 9] = [
        0,
        0,
        Header::HAS_IMMEDIATE,
        Header::UNSOLICITED,
        Header::HAS_IMMEDIATE | Header::UNSOLICITED,
        Header::UNFINISHED,
        Header::ACK_ONLY,
        Header::FIRST_COPY,
        Header::SECOND_COPY,
    ];
    let total_length = input.number(&LENGTHS);
    let packet_length = input.number(&[total_length, total_length.min(MTU), total_length / 2]);
    let remote = card.regions.buffer(input, total_length);
    let transport = if card.node.config.transport == Transport::Ud { Header::DATAGRAM } else { 0 };
    let mut header = Header {
        source: bench::gid(input.number(&[2])),
        remote_address: remote.address.get(),
        rkey: Key(remote.key.get()),
        total_length,
        packet_offset: input.number(&[0, total_length.wrapping_sub(packet_length)]),
        packet_length,
        qkey: QKEY,
        immediate: 0,
        source_qp: card.node.qp,
        dest_qp: card.node.qp,
        opcode: input.number(&[0, 1, 2]),
        ordinal: 0,
        flags: transport ^ input.number(&FLAGS),
    };
    input.damage(&mut header);
    header
}

/// There are few, so that a packet often passes for a copy of another.
fn packet_id(input: &mut Input) -> Option<PacketId> {
    input.one_in(3).then(|| PacketId {
        sender: input.number(&[1, 1 + PacketId::SENDERS]),
        tag: input.number(&[0, 1]),
        version: input.number(&[1, 3, u32::MAX]),
        age: input.number(&[0, u32::MAX]),
    })
}

fn ack(input: &mut Input) -> Ack {
    let key = Key(1);
    Err(match input.below(24) {
        ..12 => return Ok(()),
        12..16 => Nak::ReceiverNotReady,
        16 => input.pick(&[Nak::Lost, Nak::ProcessGone, Nak::HubGone, Nak::NoRing, Nak::NodeGone]),
        17 => Nak::NoSuchQp(QpNumber(input.any())),
        18 => Nak::ReceiveTooShort { length: input.any(), capacity: input.any() },
        19 => Nak::Access(AccessError::Deregistered { key, ago: input.any::<Duration>() }),
        20 => {
            let [address, iova, size] = [(); 3].map(|()| input.number(&[0, 1, u64::MAX]));
            Nak::Access(AccessError::OutOfBounds { key, address, length: input.any(), iova, size })
        }
        21 => Nak::Access(input.pick(&[AccessError::UnknownKey(key), AccessError::Forbidden(key)])),
        _ => input.pick(&[
            Nak::QpNotReceiving(QpState::Err),
            Nak::WrongTransport(Transport::Ud),
            Nak::WrongQkey(QKEY),
            Nak::BadReceive,
            Nak::UnknownPeer,
            Nak::UnsolicitedMismatch,
            Nak::Garbled,
        ]),
    })
}
