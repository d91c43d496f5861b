//! The receiving side: carries out one packet at once.

use crate::counter::{count_received, count_sent};
use crate::layout::{Cqe, GRH_SIZE};
use crate::queue_pair::Receive;
use crate::region::{Sge, total_length};
use crate::{
    Access, AhNumber, Answer, Card, Cause, Counter, Departure, Failure, Header, Host, Operation, PdNumber,
    QpEvents, Rejection, SharedBytes, Stamp, Subject, Transport,
};

/// A receive completion that becomes visible once the answer is on its way.
struct Delivery {
    cqe: Cqe,
    error: Option<Cause>,
}

/// A packet that has passed the checks on its destination.
struct Packet<'a> {
    header: &'a Header,
    operation: Operation,
    payload: &'a SharedBytes,
    pd: PdNumber,
    /// The destination's own handle for the sender.
    sender: Option<AhNumber>,
}

impl Card {
    /// Carries out a packet. `slot` holds its payload, or takes the data of a read.
    ///
    /// `answer` is called before any receive completion is written. So a program that exits on
    /// seeing its last message has acknowledged it.
    pub fn respond(
        &mut self,
        host: &impl Host,
        header: &Header,
        stamp: Option<Stamp>,
        slot: &SharedBytes,
        answer: impl FnOnce(Answer),
    ) {
        match stamp {
            Some(stamp) => self.respond_once(host, stamp, header, slot, answer),
            None => self.carry_out(host, header, slot, answer),
        }
    }

    /// The answer to a packet that has succeeded before. That of a read needs its data again.
    pub(crate) fn read_again(&self, host: &impl Host, header: &Header, slot: &SharedBytes) -> Answer {
        if header.opcode != Operation::Read as u16 {
            return Ok(());
        }
        self.fetch(host, &self.admit(header, slot)?)
    }

    pub(crate) fn carry_out(
        &mut self,
        host: &impl Host,
        header: &Header,
        slot: &SharedBytes,
        answer: impl FnOnce(Answer),
    ) {
        let (mut verdict, delivery) = match self.admit(header, slot) {
            Ok(packet) => self.serve(host, &packet),
            Err(rejection) => (Err(rejection), None),
        };
        if let Err(rejection) = &mut verdict {
            if let Rejection::Access(error) = rejection {
                self.regions.explain(host, error);
            }
            host.count(Counter::RxDrops, 1);
        }
        answer(verdict);
        if let Some(Delivery { cqe, error }) = delivery {
            let cq = self.qps[&header.dest_qp].config.receive_cq;
            let (qp, peer) = (header.dest_qp, Some(header.source));
            self.complete(
                host,
                cq,
                qp,
                cqe,
                error.map(|cause| Failure { qp, subject: Subject::Receive, peer, cause }),
            );
        }
    }

    /// The header comes from another process, so nothing in it is trusted.
    fn admit<'a>(&self, header: &'a Header, slot: &'a SharedBytes) -> Result<Packet<'a>, Rejection> {
        let operation = header.operation().ok_or(Rejection::Garbled)?;
        let payload = slot.get(..header.piece_length as usize).ok_or(Rejection::Garbled)?;
        let piece_fits = match operation {
            Operation::Send => header.piece_offset == 0 && header.piece_length == header.total_length,
            Operation::Read | Operation::Write => {
                let end = header.piece_offset.checked_add(header.piece_length);
                end.is_some_and(|end| end <= header.total_length) && !header.has(Header::DATAGRAM)
            }
        };
        if !piece_fits {
            return Err(Rejection::Garbled);
        }

        let qp = self.qps.get(&header.dest_qp).ok_or(Rejection::NoSuchQp(header.dest_qp))?;
        if !qp.state.receives() {
            return Err(Rejection::QpNotReceiving(qp.state));
        }
        if header.has(Header::DATAGRAM) != (qp.config.transport == Transport::Ud) {
            return Err(Rejection::WrongTransport(qp.config.transport));
        }
        if header.qkey != qp.qkey {
            return Err(Rejection::WrongQkey(header.qkey));
        }
        let sender = self.address_handles.find(qp.config.pd, header.source);
        if operation != Operation::Send && sender.is_none() {
            return Err(Rejection::UnknownPeer);
        }
        if operation == Operation::Write
            && header.has(Header::HAS_IMMEDIATE)
            && header.has(Header::UNSOLICITED) != qp.config.unsolicited_write_recv
        {
            return Err(Rejection::UnsolicitedMismatch);
        }
        Ok(Packet { header, operation, payload, pd: qp.config.pd, sender })
    }

    fn serve(&mut self, host: &impl Host, packet: &Packet) -> (Answer, Option<Delivery>) {
        let (verdict, delivery) = match packet.operation {
            Operation::Send => self.serve_send(host, packet),
            Operation::Read => (self.serve_read(host, packet), None),
            Operation::Write => match self.serve_write(host, packet) {
                Ok(delivery) => (Ok(()), delivery),
                Err(rejection) => (Err(rejection), None),
            },
        };
        if verdict.is_ok() && packet.header.is_last_piece() {
            host.served(packet.header.source, packet.operation, packet.header.total_length);
        }
        let event = match packet.operation {
            Operation::Send => delivery.as_ref().map(|it| QpEvents::of_receive(it.error.is_none())),
            _ if verdict.is_err() || !packet.header.is_last_piece() => None,
            Operation::Read => Some(QpEvents::REMOTE_READ),
            Operation::Write => Some(QpEvents::REMOTE_WRITE),
        };
        if let Some(event) = event {
            self.count_event(host, packet.header.dest_qp, event);
        }
        (verdict, delivery)
    }

    /// A receive that cannot take the message is used up, and both ends see an error.
    fn serve_send(&mut self, host: &impl Host, packet: &Packet) -> (Answer, Option<Delivery>) {
        let receive = match self.next_receive(host, packet) {
            Ok(receive) => receive,
            Err(rejection) => return (Err(rejection), None),
        };
        let skip = if packet.header.has(Header::DATAGRAM) { GRH_SIZE } else { 0 };
        let length = skip + packet.header.total_length;
        let placed = receive.buffers.map_err(Cause::from).and_then(|buffers| {
            let capacity = total_length(&buffers) as u32;
            if length > capacity {
                return Err(Cause::ReceiveTooShort { length, capacity });
            }
            let view = self.regions.view(packet.pd, Access::LOCAL_WRITE);
            view.check(&buffers)?;
            Ok(view.scatter(host.memory(), &buffers, skip, packet.payload)?)
        });
        let verdict = placed.map_err(|cause| match cause {
            Cause::ReceiveTooShort { capacity, .. } => Rejection::ReceiveTooShort { length, capacity },
            _ => Rejection::BadReceive,
        });
        if verdict.is_ok() {
            count_received(host, packet.payload.len());
            host.count(Counter::RecvWrs, 1);
            host.count(Counter::RecvBytes, packet.payload.len() as u64);
        }

        let mut cqe = receive_cqe(packet, receive.request_id, length);
        let cq = self.qps[&packet.header.dest_qp].config.receive_cq;
        if packet.sender.is_none() && self.cqs[&cq].config.source_gid {
            cqe.extension = packet.header.source.0;
        }
        (verdict, Some(Delivery { cqe, error: placed.err() }))
    }

    fn fetch(&self, host: &impl Host, packet: &Packet) -> Answer {
        let view = self.regions.view(packet.pd, Access::REMOTE_READ);
        view.gather(host.memory(), &remote_range(packet), packet.header.piece_offset, packet.payload)
            .map_err(Rejection::Access)
    }

    fn serve_read(&self, host: &impl Host, packet: &Packet) -> Answer {
        self.fetch(host, packet)?;
        count_received(host, 0);
        let Packet { header, payload, .. } = *packet;
        count_sent(
            host,
            &Departure { header, to: header.source, is_response: true, length: payload.len(), payload },
        );
        host.count(Counter::RdmaReadRespBytes, packet.payload.len() as u64);
        Ok(())
    }

    fn serve_write(&mut self, host: &impl Host, packet: &Packet) -> Result<Option<Delivery>, Rejection> {
        let header = packet.header;
        let view = self.regions.view(packet.pd, Access::REMOTE_WRITE);
        // Placing the data again after "receiver not ready" is harmless; a receive cannot be put back.
        view.scatter(host.memory(), &remote_range(packet), header.piece_offset, packet.payload)
            .map_err(Rejection::Access)?;

        let mut delivery = None;
        if header.has(Header::HAS_IMMEDIATE) && header.is_last_piece() {
            let mut cqe = receive_cqe(packet, 0, header.total_length);
            cqe.extension[..2].copy_from_slice(&header.total_length.to_le_bytes()[2..]);
            if header.has(Header::UNSOLICITED) {
                cqe.flags |= Cqe::UNSOLICITED;
            } else {
                cqe.request_id = self.next_receive(host, packet)?.request_id.into();
                host.count(Counter::RecvWrs, 1);
            }
            delivery = Some(Delivery { cqe, error: None });
        }
        count_received(host, packet.payload.len());
        host.count(Counter::RdmaWriteRecvBytes, packet.payload.len() as u64);
        Ok(delivery)
    }

    fn next_receive(&mut self, host: &impl Host, packet: &Packet) -> Result<Receive, Rejection> {
        let qp = &mut self.qps[&packet.header.dest_qp];
        if self.scrutiny.is_some() {
            qp.inspect_next_receive(host, packet.header.dest_qp);
        }
        qp.fetch_receive(host, packet.header.dest_qp, self.profile.max_rq_sge)
            .ok_or(Rejection::ReceiverNotReady)
    }
}

fn remote_range(Packet { header, .. }: &Packet) -> [Sge; 1] {
    [Sge { key: header.rkey, address: header.remote_address, length: header.total_length }]
}

fn receive_cqe(packet: &Packet, request_id: u16, length: u32) -> Cqe {
    let mut cqe = Cqe {
        request_id: request_id.into(),
        flags: Cqe::RECEIVE_QUEUE | (packet.operation as u8) << Cqe::OPCODE_SHIFT,
        length: (length as u16).into(),
        ah: packet.sender.unwrap_or(AhNumber::UNKNOWN).0.into(),
        source_qp: packet.header.source_qp.0.into(),
        ..Cqe::default()
    };
    if packet.header.has(Header::HAS_IMMEDIATE) {
        cqe.flags |= Cqe::HAS_IMMEDIATE;
        cqe.immediate = packet.header.immediate.into();
    }
    cqe
}
