//! The receiving side, which executes each packet at once.

use az::{Az, WrappingAs};

use super::Card;
use super::checker::OVERLAP_WINDOW;
use crate::abi::io::{Cqe, GRH_SIZE};
use crate::abi::{Access, AhNumber, Counter, Operation, PdNumber, QpEvents, Transport};
use crate::error::{FailedWr, Nak, WcError, WrKind};
use crate::objects::{Receive, Sge, total_length};
use crate::platform::{Ack, Header, Observer, Platform, SharedBytes, TxPacket};

/// A receive completion that becomes visible once the ACK is on its way.
struct Delivery {
    cqe: Cqe,
    error: Option<WcError>,
}

/// A packet that has passed the checks on its destination.
struct Packet<'a> {
    header: &'a Header,
    operation: Operation,
    payload: &'a SharedBytes,
    pd: PdNumber,
    /// This is the destination's own AH for the sender.
    sender: Option<AhNumber>,
}

impl Card {
    /// Acknowledges a packet that has succeeded before. The ACK of a read needs its data again.
    pub(crate) fn read_again(&self, platform: &impl Platform, header: &Header, slot: &SharedBytes) -> Ack {
        if header.opcode != Operation::Read as u16 {
            return Ok(());
        }
        self.read_payload(platform, &self.validate(header, slot)?)
    }

    pub(crate) fn execute_packet(
        &mut self,
        platform: &impl Platform,
        header: &Header,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        let (mut result, delivery) = match self.validate(header, slot) {
            Ok(packet) => self.serve(platform, &packet),
            Err(nak) => (Err(nak), None),
        };
        if let Err(nak) = &mut result {
            if let Nak::Access(error) = nak {
                self.mrs.explain(platform, error);
                platform.observer().denied_access(*error);
            }
            platform.observer().count(Counter::RxDrops, 1);
            if header.has(Header::DATAGRAM)
                && let Some(qp) = self.qps.get_mut(&header.dest_qp)
            {
                qp.note_drop(*nak);
            }
        }
        ack(result);
        if let Some(Delivery { cqe, error }) = delivery {
            let cq = self.qps[&header.dest_qp].config.receive_cq;
            let qp = header.dest_qp;
            let peer = Some(header.source);
            self.complete(
                platform,
                cq,
                qp,
                cqe,
                error.map(|cause| FailedWr { qp, subject: WrKind::Receive, peer, cause }),
            );
        }
    }

    /// Checks a packet. The header comes from another process, so nothing in it is trusted.
    fn validate<'a>(&self, header: &'a Header, slot: &'a SharedBytes) -> Result<Packet<'a>, Nak> {
        let operation = header.operation().ok_or(Nak::Garbled)?;
        let payload = slot.get(..header.packet_length as usize).ok_or(Nak::Garbled)?;
        let packet_fits = match operation {
            Operation::Send => header.packet_offset == 0 && header.packet_length == header.total_length,
            Operation::Read | Operation::Write => {
                let end = header.packet_offset.checked_add(header.packet_length);
                end.is_some_and(|end| end <= header.total_length) && !header.has(Header::DATAGRAM)
            }
        };
        if !packet_fits {
            return Err(Nak::Garbled);
        }

        let qp = self.qps.get(&header.dest_qp).ok_or(Nak::NoSuchQp(header.dest_qp))?;
        if !qp.state.receives() {
            return Err(Nak::QpNotReceiving(qp.state));
        }
        if header.has(Header::DATAGRAM) != (qp.config.transport == Transport::Ud) {
            return Err(Nak::WrongTransport(qp.config.transport));
        }
        if header.qkey != qp.qkey {
            return Err(Nak::WrongQkey(header.qkey));
        }
        let sender = self.address_handles.find(qp.config.pd, header.source);
        if operation != Operation::Send && sender.is_none() {
            return Err(Nak::UnknownPeer);
        }
        if operation == Operation::Write
            && header.has(Header::HAS_IMMEDIATE)
            && header.has(Header::UNSOLICITED) != qp.config.unsolicited_write_recv
        {
            return Err(Nak::UnsolicitedMismatch);
        }
        Ok(Packet { header, operation, payload, pd: qp.config.pd, sender })
    }

    fn serve(&mut self, platform: &impl Platform, packet: &Packet) -> (Ack, Option<Delivery>) {
        let (result, delivery) = match packet.operation {
            Operation::Send => self.serve_send(platform, packet),
            Operation::Read => (self.serve_read(platform, packet), None),
            Operation::Write => match self.serve_write(platform, packet) {
                Ok(delivery) => (Ok(()), delivery),
                Err(nak) => (Err(nak), None),
            },
        };
        if result.is_ok() && packet.header.is_last_packet() {
            platform.observer().served(packet.header.source, packet.operation, packet.header.total_length);
        }
        let event = match packet.operation {
            Operation::Send => delivery.as_ref().map(|it| QpEvents::of_receive(it.error.is_none())),
            _ if result.is_err() || !packet.header.is_last_packet() => None,
            Operation::Read => Some(QpEvents::REMOTE_READ),
            Operation::Write => Some(QpEvents::REMOTE_WRITE),
        };
        if let Some(event) = event {
            self.count_event(platform, packet.header.dest_qp, event);
        }
        (result, delivery)
    }

    /// Executes a send. A receive that cannot take the message is used up, and both ends see an error.
    fn serve_send(&mut self, platform: &impl Platform, packet: &Packet) -> (Ack, Option<Delivery>) {
        let receive = match self.next_receive(platform, packet) {
            Ok(receive) => receive,
            Err(nak) => return (Err(nak), None),
        };
        let skip = if packet.header.has(Header::DATAGRAM) { GRH_SIZE } else { 0 };
        let length = skip + packet.header.total_length;
        let placed = receive.buffers.map_err(WcError::from).and_then(|buffers| {
            let capacity: u32 = total_length(&buffers).az();
            if length > capacity {
                return Err(WcError::ReceiveTooShort { length, capacity });
            }
            let view = self.mrs.view(packet.pd, Access::LOCAL_WRITE).between(self.gid, packet.header.source);
            view.check(&buffers)?;
            Ok(view.scatter(platform.memory(), &buffers, skip, packet.payload)?)
        });
        let result = placed.map_err(|cause| match cause {
            WcError::ReceiveTooShort { capacity, .. } => Nak::ReceiveTooShort { length, capacity },
            _ => Nak::BadReceive,
        });
        if result.is_ok() {
            platform.observer().count_received(packet.payload.len());
            platform.observer().count(Counter::RecvWrs, 1);
            platform.observer().count(Counter::RecvBytes, packet.payload.len() as u64);
        }

        let mut cqe = receive_cqe(packet, receive.req_id, length);
        let cq = self.qps[&packet.header.dest_qp].config.receive_cq;
        if packet.sender.is_none() && self.cqs[&cq].config.source_gid {
            cqe.extension = packet.header.source.0;
        }
        (result, Some(Delivery { cqe, error: placed.err() }))
    }

    fn read_payload(&self, platform: &impl Platform, packet: &Packet) -> Ack {
        let view = self.mrs.view(packet.pd, Access::REMOTE_READ).between(self.gid, packet.header.source);
        view.gather(platform.memory(), &remote_range(packet), packet.header.packet_offset, packet.payload)
            .map_err(Nak::Access)
    }

    fn serve_read(&self, platform: &impl Platform, packet: &Packet) -> Ack {
        self.read_payload(platform, packet)?;
        platform.observer().count_received(0);
        let Packet { header, payload, .. } = *packet;
        platform.observer().count_sent(&TxPacket {
            header,
            to: header.source,
            is_response: true,
            length: payload.len(),
            payload,
        });
        platform.observer().count(Counter::RdmaReadRespBytes, packet.payload.len() as u64);
        Ok(())
    }

    fn serve_write(&mut self, platform: &impl Platform, packet: &Packet) -> Result<Option<Delivery>, Nak> {
        let header = packet.header;
        let view = self.mrs.view(packet.pd, Access::REMOTE_WRITE).between(self.gid, packet.header.source);
        // Placing the data again after "receiver not ready" is harmless; a receive cannot be put back.
        view.scatter(platform.memory(), &remote_range(packet), header.packet_offset, packet.payload)
            .map_err(Nak::Access)?;

        let mut delivery = None;
        if header.has(Header::HAS_IMMEDIATE) && header.is_last_packet() {
            let mut cqe = receive_cqe(packet, 0, header.total_length);
            let length_hi: u16 = (header.total_length >> u16::BITS).az();
            cqe.extension[..size_of::<u16>()].copy_from_slice(&length_hi.to_le_bytes());
            if header.has(Header::UNSOLICITED) {
                cqe.flags |= Cqe::UNSOLICITED;
            } else {
                cqe.req_id = self.next_receive(platform, packet)?.req_id.into();
                platform.observer().count(Counter::RecvWrs, 1);
            }
            delivery = Some(Delivery { cqe, error: None });
        }
        platform.observer().count_received(packet.payload.len());
        platform.observer().count(Counter::RdmaWriteRecvBytes, packet.payload.len() as u64);
        Ok(delivery)
    }

    fn next_receive(&mut self, platform: &impl Platform, packet: &Packet) -> Result<Receive, Nak> {
        let qp = &mut self.qps[&packet.header.dest_qp];
        if self.checker.is_some() {
            qp.inspect_next_receive(platform, packet.header.dest_qp, OVERLAP_WINDOW);
        }
        qp.fetch_receive(platform, packet.header.dest_qp, self.profile.max_rq_sge)
            .ok_or(Nak::ReceiverNotReady)
    }
}

fn remote_range(Packet { header, .. }: &Packet) -> [Sge; 1] {
    [Sge { key: header.rkey, address: header.remote_address, length: header.total_length }]
}

fn receive_cqe(packet: &Packet, req_id: u16, length: u32) -> Cqe {
    let mut cqe = Cqe {
        req_id: req_id.into(),
        flags: Cqe::RECV_QUEUE | (packet.operation as u8) << Cqe::OP_TYPE_SHIFT,
        length: length.wrapping_as::<u16>().into(),
        ah: packet.sender.unwrap_or(AhNumber::UNKNOWN).0.into(),
        src_qp_num: packet.header.source_qp.0.into(),
        ..Cqe::default()
    };
    if packet.header.has(Header::HAS_IMMEDIATE) {
        cqe.flags |= Cqe::HAS_IMM;
        cqe.imm = packet.header.immediate.into();
    }
    cqe
}
