//! The receiving side, which executes each packet at once.

use az::{Az, WrappingAs};

use super::Card;
use super::checker::OVERLAP_WINDOW;
use crate::abi::io::{Cqe, GRH_SIZE};
use crate::abi::{Access, AhNumber, Counter, CqNumber, Operation, PdNumber, QpEvents, Transport};
use crate::error::{FailedWr, Nak, Violation, WcError, WrKind};
use crate::objects::{BLANK_CQE, QueueType, Receive, Sge, total_length};
use crate::platform::{Ack, CardEvent, Header, Observer, Platform, SharedBytes, Stores, TxPacket};

enum Refusal {
    Packet(Nak),
    /// A receive that cannot take the message is used up, and both ends see an error.
    Receive(Cqe, WcError),
}

impl From<Nak> for Refusal {
    fn from(nak: Nak) -> Self {
        Self::Packet(nak)
    }
}

/// A packet that is executed may have a receive completion, which becomes visible once the ACK is on its way.
type Served = Result<Option<Cqe>, Refusal>;

/// A packet that has passed the checks on its destination.
struct Packet<'a> {
    header: &'a Header,
    operation: Operation,
    payload: &'a SharedBytes,
    pd: PdNumber,
    receive_cq: CqNumber,
    /// This is the destination's own AH for the sender.
    sender: Option<AhNumber>,
}

impl Card {
    /// Acknowledges a read that has succeeded before, which needs its data again.
    pub(crate) fn read_again(&self, platform: &impl Platform, header: &Header, slot: &SharedBytes) -> Ack {
        self.read_payload(platform, &self.validate(header, slot)?)
    }

    /// Returns the PD in which a write would land, if it passes the checks on its destination.
    pub(super) fn pd_for_write(&self, header: &Header, slot: &SharedBytes) -> Option<PdNumber> {
        self.validate(header, slot).ok().filter(|it| it.operation == Operation::Write).map(|it| it.pd)
    }

    #[inline(always)]
    pub(crate) fn execute_packet(
        &mut self,
        platform: &impl Platform,
        header: &Header,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        let packet = match self.validate(header, slot) {
            Ok(packet) => packet,
            Err(nak) => return ack(Err(self.refuse(platform, header, nak))),
        };
        if header.has(Header::FROM_P4D) != self.profile.is_p4d()
            && let Err(nak) = self.admit_other_generation(platform, header, packet.operation)
        {
            return ack(Err(self.refuse(platform, header, nak)));
        }
        let (served, event) = match packet.operation {
            Operation::Send => (self.serve_send(platform, &packet), QpEvents::of_receive(true)),
            Operation::Read => (self.serve_read(platform, &packet), QpEvents::REMOTE_READ),
            Operation::Write => (self.serve_write(platform, &packet), QpEvents::REMOTE_WRITE),
        };
        let cqe = match served {
            Ok(cqe) => cqe,
            Err(Refusal::Packet(nak)) => return ack(Err(self.refuse(platform, header, nak))),
            Err(Refusal::Receive(cqe, cause)) => return self.fail_receive(platform, header, cqe, cause, ack),
        };
        if header.is_last_packet() {
            let Header { dest_qp: qp, source, source_qp, ordinal, total_length: length, .. } = *header;
            let operation = packet.operation;
            platform.observer().note(|| CardEvent::Served {
                qp,
                source,
                source_qp,
                ordinal,
                operation,
                length,
            });
            platform.observer().served(source, operation, length);
            self.count_event(platform, header.dest_qp, event);
        }
        ack(Ok(()));
        if let Some(cqe) = cqe {
            self.complete(platform, packet.receive_cq, header.dest_qp, cqe, None);
        }
    }

    /// Counts a packet that is refused, and returns its NAK.
    #[cold]
    fn refuse(&mut self, platform: &impl Platform, header: &Header, mut nak: Nak) -> Nak {
        if let Nak::Access(error) = &mut nak {
            self.mrs.explain(platform, error);
            platform.observer().denied_access(*error);
        }
        platform.observer().count(Counter::RxDrops, 1);
        if header.has(Header::DATAGRAM)
            && let Some(qp) = self.qps.get_mut(&header.dest_qp)
        {
            qp.note_drop(nak);
        }
        nak
    }

    #[cold]
    fn fail_receive(
        &mut self,
        platform: &impl Platform,
        header: &Header,
        cqe: Cqe,
        cause: WcError,
        ack: impl FnOnce(Ack),
    ) {
        let nak = match cause {
            WcError::ReceiveTooShort { length, capacity } => Nak::ReceiveTooShort { length, capacity },
            _ => Nak::BadReceive,
        };
        let (qp, peer) = (header.dest_qp, Some(header.source));
        self.count_event(platform, qp, QpEvents::of_receive(false));
        ack(Err(self.refuse(platform, header, nak)));
        let failure = FailedWr { qp, subject: WrKind::Receive, peer, cause };
        self.complete(platform, self.qps[&qp].config.receive_cq, qp, cqe, Some(failure));
    }

    /// Checks a packet. The header comes from another process, so nothing in it is trusted.
    #[inline(always)]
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
        // An empty read or write moves no byte, so nothing else would look at its key.
        if operation != Operation::Send && header.total_length == 0 {
            let right = if operation == Operation::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
            self.mrs.view(qp.config.pd, right).check(remote_range(header)[0]).map_err(Nak::Access)?;
        }
        if operation == Operation::Write
            && header.has(Header::HAS_IMMEDIATE)
            && header.has(Header::UNSOLICITED) != qp.config.unsolicited_write_recv
        {
            return Err(Nak::UnsolicitedMismatch);
        }
        Ok(Packet { header, operation, payload, pd: qp.config.pd, receive_cq: qp.config.receive_cq, sender })
    }

    #[inline(always)]
    fn serve_send(&mut self, platform: &impl Platform, packet: &Packet) -> Served {
        let receive = self.next_receive(platform, packet)?;
        let skip = if packet.header.has(Header::DATAGRAM) { GRH_SIZE } else { 0 };
        let mut cqe = receive_cqe(packet, receive.req_id, skip + packet.header.total_length);
        let unlearned = packet.sender.filter(|&ah| self.address_handles.is_unlearned(ah, || platform.now()));
        if let Some(ah) = unlearned {
            platform.observer().warn(Violation::NewAh { qp: packet.header.dest_qp, ah });
            cqe.ah = AhNumber::UNKNOWN.0.into();
        }
        if cqe.ah == AhNumber::UNKNOWN.0 && self.cqs[&packet.receive_cq].config.source_gid {
            cqe.extension = packet.header.source.0;
        }
        self.place(platform, packet, &receive, skip).map_err(|cause| Refusal::Receive(cqe, cause))?;
        let observer = platform.observer();
        observer.count_received(packet.payload.len());
        observer.count(Counter::RecvWrs, 1);
        observer.count(Counter::RecvBytes, packet.payload.len() as u64);
        Ok(Some(cqe))
    }

    /// Copies a message into a receive, after the first `skip` bytes.
    #[inline(always)]
    fn place(
        &self,
        platform: &impl Platform,
        packet: &Packet,
        receive: &Receive,
        skip: u32,
    ) -> Result<(), WcError> {
        let buffers = receive.buffers.as_ref().map_err(|&error| error)?;
        let (length, capacity) = (skip + packet.header.total_length, total_length(buffers).az());
        if length > capacity {
            return Err(WcError::ReceiveTooShort { length, capacity });
        }
        let view = self.mrs.view(packet.pd, Access::LOCAL_WRITE).between(self.gid, packet.header.source);
        view.check_each(buffers, |sge| sge.length > 0)?;
        Ok(view.scatter(platform.memory(), buffers, skip, packet.payload)?)
    }

    #[inline(always)]
    fn read_payload(&self, platform: &impl Platform, packet: &Packet) -> Ack {
        let view = self.mrs.view(packet.pd, Access::REMOTE_READ).between(self.gid, packet.header.source);
        let stores = if packet.header.has(Header::STREAM) { Stores::Streaming } else { Stores::Cached };
        view.gather(
            platform.memory(),
            &remote_range(packet.header),
            packet.header.packet_offset,
            (packet.payload, stores),
        )
        .map_err(Nak::Access)
    }

    #[inline(always)]
    fn serve_read(&self, platform: &impl Platform, packet: &Packet) -> Served {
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
        Ok(None)
    }

    #[inline(always)]
    fn serve_write(&mut self, platform: &impl Platform, packet: &Packet) -> Served {
        let header = packet.header;
        let view = self.mrs.view(packet.pd, Access::REMOTE_WRITE).between(self.gid, packet.header.source);
        // Placing the data again after "receiver not ready" is harmless; a receive cannot be put back.
        view.scatter(platform.memory(), &remote_range(header), header.packet_offset, packet.payload)
            .map_err(Nak::Access)?;

        let mut delivery = None;
        if header.has(Header::HAS_IMMEDIATE) && header.is_last_packet() {
            let mut cqe = receive_cqe(packet, BLANK_CQE.req_id.get(), header.total_length);
            let length_hi: u16 = (header.total_length >> u16::BITS).az();
            cqe.extension[..size_of::<u16>()].copy_from_slice(&length_hi.to_le_bytes());
            if header.has(Header::UNSOLICITED) {
                let cq = &mut self.cqs[&packet.receive_cq];
                let depth = cq.room_in(cq.config.sub_cq_of(header.dest_qp, QueueType::Receive));
                if cq.is_certainly_full(platform.memory(), depth) {
                    return Err(Nak::CqFull { depth }.into());
                }
                cqe.flags |= Cqe::UNSOLICITED;
            } else {
                cqe.req_id = self.next_receive(platform, packet)?.req_id.into();
                platform.observer().count(Counter::RecvWrs, 1);
            }
            delivery = Some(cqe);
        }
        let observer = platform.observer();
        observer.count_received(packet.payload.len());
        observer.count(Counter::RdmaWriteRecvBytes, packet.payload.len() as u64);
        Ok(delivery)
    }

    #[inline(always)]
    fn next_receive(&mut self, platform: &impl Platform, packet: &Packet) -> Result<Receive, Nak> {
        let qp = &mut self.qps[&packet.header.dest_qp];
        if self.checker.is_some() {
            qp.inspect_next_receive(platform, packet.header.dest_qp, OVERLAP_WINDOW);
        }
        qp.fetch_receive(platform, packet.header.dest_qp, self.profile.max_rq_sge)
            .ok_or(Nak::ReceiverNotReady)
    }
}

pub(super) fn remote_range(header: &Header) -> [Sge; 1] {
    [Sge { key: header.rkey, address: header.remote_address, length: header.total_length }]
}

fn receive_cqe(packet: &Packet, req_id: u16, length: u32) -> Cqe {
    let mut cqe = Cqe {
        req_id: req_id.into(),
        flags: Cqe::RECV_QUEUE | (packet.operation as u8) << Cqe::OP_TYPE_SHIFT,
        length: length.wrapping_as::<u16>().into(),
        ah: packet.sender.unwrap_or(AhNumber::UNKNOWN).0.into(),
        src_qp_num: packet.header.source_qp.0.into(),
        ..BLANK_CQE
    };
    if packet.header.has(Header::HAS_IMMEDIATE) {
        cqe.flags |= Cqe::HAS_IMM;
        cqe.imm = packet.header.immediate.into();
    }
    cqe
}
