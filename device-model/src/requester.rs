//! The sending side: from a fetched WQE, through its packets and their answers, to one completion.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use slotmap::SlotMap;

use crate::admin::CreateQp;
use crate::counter::{count_received, count_sent};
use crate::layout::{FastRegister, SendWqe};
use crate::region::{BlockOrder, Sge};
use crate::reliability::Pieces;
use crate::rnr::{Conversation, RnrQueue, RnrRetry};
use crate::work_request::{Echo, LocalData, WorkRequest};
use crate::{
    AhNumber, Answer, Blocked, Card, Cause, Counter, Departure, Failure, Gid, Header, Host, Operation,
    PdNumber, QpEvents, Rejection, Route, SharedBytes, Status, Ticket, Transit, Wire,
};

slotmap::new_key_type! {
    /// Goes stale when its request ends, so queues and tickets need not be searched for it.
    pub(crate) struct RequestId;
}

/// Packets that wait for one path never delay another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub destination: Gid,
    /// `None` if the destination has no such queue pair.
    pub route: Option<Route>,
}

pub(crate) struct Request {
    pub echo: Echo,
    pub work: WorkRequest,
    pub pd: PdNumber,
    pub path: Path,
    /// Among the requests to its destination that met faults.
    pub number: Option<u64>,
    /// Flushes complete in the order of posting.
    sequence: u64,
    bytes_sent: u32,
    packets_in_flight: u32,
    any_acknowledged: bool,
    destination_has_answered: bool,
    /// Its pieces may land in any order, so an empty one tells the target that all have.
    needs_closing: bool,
    pub rnr_retries: u32,
    /// Of its buffers when it was posted, under scrutiny.
    pub digest: Option<u64>,
}

impl Request {
    pub fn ah(&self) -> AhNumber {
        self.echo.ah
    }

    pub fn header(&self) -> &Header {
        &self.work.header
    }

    pub fn operation(&self) -> Operation {
        self.work.operation
    }

    pub fn remote(&self) -> Sge {
        let Header { rkey, remote_address, total_length, .. } = self.work.header;
        Sge { key: rkey, address: remote_address, length: total_length }
    }

    fn header_of(&self, ticket: Ticket) -> Header {
        let unfinished = if self.needs_closing && ticket.length > 0 { Header::UNFINISHED } else { 0 };
        let whole = self.work.header;
        Header {
            piece_offset: ticket.offset,
            piece_length: ticket.length,
            flags: whole.flags | unfinished,
            ..whole
        }
    }

    /// For a packet that leaves the card, and that no other will take in.
    pub fn count_in_vain(&self, host: &impl Host, ticket: Ticket) {
        self.count(host, &self.header_of(ticket), self.carried(ticket), &[]);
    }

    fn count(&self, host: &impl Host, header: &Header, length: usize, payload: &SharedBytes) {
        count_sent(
            host,
            &Departure { header, to: self.path.destination, is_response: false, length, payload },
        );
    }

    /// The bytes that travel with the packet, and not with its answer.
    pub fn carried(&self, ticket: Ticket) -> usize {
        if self.work.operation == Operation::Read { 0 } else { ticket.length as usize }
    }

    /// Where order is promised within a block, no block is split.
    fn next_length(&self, mtu: u32, BlockOrder(keeps_blocks): BlockOrder) -> u32 {
        if self.bytes_left() <= mtu || !keeps_blocks {
            return self.bytes_left().min(mtu);
        }
        let landing = match &self.work.local {
            LocalData::Buffers(list) if self.work.operation == Operation::Read => list[0].address,
            _ => self.work.header.remote_address,
        };
        mtu - (landing.wrapping_add(u64::from(self.bytes_sent + mtu)) % BlockOrder::BLOCK) as u32
    }

    fn bytes_left(&self) -> u32 {
        self.work.header.total_length - self.bytes_sent
    }

    /// Immediate data announces the whole write, so its piece waits until all others have landed.
    fn last_piece_must_wait(&self, mtu: u32) -> bool {
        self.work.header.has(Header::HAS_IMMEDIATE) && self.bytes_left() <= mtu && self.packets_in_flight > 0
    }

    fn cause_of(&self, rejection: Rejection) -> Cause {
        if self.any_acknowledged && rejection.status() == Status::BadDestQp {
            Cause::Aborted(rejection)
        } else {
            rejection.into()
        }
    }

    fn conversation(&self) -> Conversation {
        Conversation { source: self.echo.qp, destination: (self.path.destination, self.work.header.dest_qp) }
    }
}

/// What became of a request's turn to send.
enum Turn {
    RouteFull,
    MoreToSend,
    AwaitAnswers,
    Ended(Result<(), Cause>),
}

/// What became of one packet.
pub(crate) enum Launch {
    RouteFull,
    Left,
    /// It would have reached the far card, and been turned away there.
    Refused(Rejection),
    Failed(Cause),
}

/// The requests that have a packet ready for one path. They take turns, one packet each.
struct Flow {
    path: Path,
    ready: VecDeque<RequestId>,
}

#[derive(Default)]
pub(crate) struct Requester {
    pub requests: SlotMap<RequestId, Request>,
    pub pieces: Pieces,
    /// An empty flow is reused for any path, so the data path soon stops allocating.
    flows: Vec<Flow>,
    rnr: RnrQueue,
    posted: u64,
}

impl Requester {
    pub fn make_ready(&mut self, id: RequestId) {
        let Some(path) = self.requests.get(id).map(|request| request.path) else { return };
        let index = (self.flows.iter().position(|flow| flow.path == path))
            .or_else(|| self.flows.iter().position(|flow| flow.ready.is_empty()))
            .unwrap_or_else(|| {
                self.flows.push(Flow { path, ready: VecDeque::new() });
                self.flows.len() - 1
            });
        self.flows[index].path = path;
        self.flows[index].ready.push_back(id);
    }

    /// Removes the matching requests, oldest first.
    pub fn withdraw(&mut self, matches: impl Fn(&Request) -> bool) -> Vec<Request> {
        let ids: Vec<_> =
            self.requests.iter().filter(|(_, request)| matches(request)).map(|(id, _)| id).collect();
        let mut withdrawn: Vec<_> = ids.into_iter().filter_map(|id| self.requests.remove(id)).collect();
        withdrawn.sort_by_key(|request| request.sequence);
        self.rnr.retain(|id| self.requests.contains_key(id));
        for flow in &mut self.flows {
            flow.ready.retain(|&id| self.requests.contains_key(id));
        }
        withdrawn
    }
}

impl Card {
    /// Takes on a WQE that has been fetched.
    pub(crate) fn start_request(
        &mut self,
        host: &impl Host,
        wire: &mut impl Wire,
        echo: Echo,
        wqe: &SendWqe,
    ) {
        if matches!(echo.opcode, FastRegister::OPCODE | FastRegister::INVALIDATE_OPCODE) {
            let outcome = self.change_fast_region(host.memory(), echo, wqe);
            return self.complete_send(host, echo, outcome.map(|()| 0));
        }
        match self.prepare(wire, echo, wqe) {
            Ok(request) => {
                self.requester.posted += 1;
                let id = self.requester.requests.insert(request);
                match self.scrutiny {
                    Some(_) => self.inspect_and_hold(host, id, wqe),
                    None => self.requester.make_ready(id),
                }
            }
            Err(cause) => self.complete_send(host, echo, Err(cause)),
        }
    }

    fn prepare(&self, wire: &mut impl Wire, echo: Echo, wqe: &SendWqe) -> Result<Request, Cause> {
        let qp = &self.qps[&echo.qp].config;
        let work = WorkRequest::decode(wqe, &self.profile, (self.gid, echo.qp), qp)?;
        let (destination, destination_has_answered) =
            self.address_handles.destination(qp.pd, echo.ah).ok_or(Cause::InvalidAh(echo.ah))?;
        if let LocalData::Buffers(list) = &work.local {
            self.regions.view(qp.pd, work.local_access()).check(list)?;
        }
        if wire.has_faults(destination)
            && let Some(status) = wire.injected_status(destination, work.operation)
        {
            return Err(Cause::Injected(status));
        }
        let path = Path { destination, route: wire.route(destination, work.header.dest_qp) };
        Ok(Request {
            echo,
            work,
            pd: qp.pd,
            path,
            number: None,
            destination_has_answered,
            needs_closing: false,
            sequence: self.requester.posted,
            bytes_sent: 0,
            packets_in_flight: 0,
            any_acknowledged: false,
            rnr_retries: 0,
            digest: None,
        })
    }

    /// Sends packets until every route is full or has nothing ready. Says whether any left.
    pub fn transmit(&mut self, host: &impl Host, wire: &mut impl Wire) -> bool {
        if self.holds_requests() {
            self.release_due(host.now());
        }
        if !self.requester.rnr.is_empty() {
            let now = host.now();
            while let Some(id) = self.requester.rnr.next_due(now) {
                self.requester.make_ready(id);
            }
        }
        let mut progressed = self.requester.pieces.await_retransmission() && self.retransmit(host, wire);
        for flow in 0..self.requester.flows.len() {
            while let Some(id) = self.requester.flows[flow].ready.pop_front() {
                match self.send_packet(host, wire, id) {
                    Turn::RouteFull => {
                        self.requester.flows[flow].ready.push_front(id);
                        break;
                    }
                    Turn::MoreToSend => self.requester.flows[flow].ready.push_back(id),
                    Turn::AwaitAnswers => {}
                    Turn::Ended(outcome) => self.finish(host, id, outcome),
                }
                progressed = true;
            }
        }
        progressed
    }

    fn send_packet(&mut self, host: &impl Host, wire: &mut impl Wire, id: RequestId) -> Turn {
        let Some(request) = self.requester.requests.get_mut(id) else { return Turn::AwaitAnswers };
        let (offset, length) =
            (request.bytes_sent, request.next_length(self.profile.mtu, self.regions.order));
        let ticket = Ticket { request: id, offset, length, piece: None };
        let has_faults = wire.has_faults(request.path.destination);
        let is_last_of_many = offset > 0 && length > 0 && length == request.bytes_left();
        request.needs_closing |=
            has_faults && is_last_of_many && !request.work.header.has(Header::HAS_IMMEDIATE);
        let launch = if has_faults {
            self.launch_at_risk(host, wire, ticket)
        } else {
            self.launch(host, wire, ticket, None)
        };

        let request = &mut self.requester.requests[id];
        match launch {
            Launch::RouteFull => return Turn::RouteFull,
            Launch::Failed(cause) => return Turn::Ended(Err(cause)),
            _ if request.work.header.has(Header::DATAGRAM) => return Turn::Ended(Ok(())),
            Launch::Refused(rejection) => {
                self.address_handles.note_answer(request.echo.ah);
                return Turn::Ended(Err(request.cause_of(rejection)));
            }
            Launch::Left => {}
        }
        request.bytes_sent += length;
        request.packets_in_flight += 1;
        if request.bytes_left() == 0 || request.last_piece_must_wait(self.profile.mtu) {
            Turn::AwaitAnswers
        } else {
            Turn::MoreToSend
        }
    }

    /// Fills a slot and sends it.
    pub(crate) fn launch(
        &self,
        host: &impl Host,
        wire: &mut impl Wire,
        ticket: Ticket,
        transit: Option<&Transit>,
    ) -> Launch {
        let request = &self.requester.requests[ticket.request];
        let (work, carried) = (&request.work, request.carried(ticket));
        let refused = |rejection| {
            request.count_in_vain(host, ticket);
            Launch::Refused(rejection)
        };
        let Some(route) = request.path.route else {
            return refused(Rejection::NoSuchQp(work.header.dest_qp));
        };
        let payload = match wire.next_slot(route) {
            Ok(slot) => &slot[..carried],
            Err(Blocked::Full) => return Launch::RouteFull,
            Err(Blocked::Gone) => return refused(Rejection::ProcessGone),
            Err(Blocked::Broken(rejection)) => return refused(rejection),
        };
        match &work.local {
            LocalData::Inline(bytes) => {
                payload
                    .iter()
                    .zip(&bytes[ticket.offset as usize..])
                    .for_each(|(to, &byte)| to.store(byte, Relaxed));
            }
            LocalData::Buffers(list) => {
                let view = self.regions.view(request.pd, work.local_access());
                if let Err(error) = view.gather(host.memory(), list, ticket.offset, payload) {
                    return Launch::Failed(error.into());
                }
            }
        }
        let header = request.header_of(ticket);
        request.count(host, &header, carried, payload);
        wire.send(route, request.path.destination, &header, ticket, transit);
        Launch::Left
    }

    /// Takes the answer to a packet. `slot` is its payload area, which holds the data of a read.
    pub fn answered(&mut self, host: &impl Host, ticket: Ticket, answer: Answer, slot: &SharedBytes) {
        let Some(answer) = ticket.piece.map_or(Some(answer), |piece| self.settle(host, piece, answer)) else {
            return;
        };
        let id = ticket.request;
        let Some(request) = self.requester.requests.get_mut(id) else { return };
        if !std::mem::replace(&mut request.destination_has_answered, true) {
            self.address_handles.note_answer(request.echo.ah);
        }
        let was_held_back = if request.bytes_left() > 0 {
            request.last_piece_must_wait(self.profile.mtu)
        } else {
            request.needs_closing && ticket.length > 0
        };
        request.packets_in_flight -= 1;
        match answer {
            Ok(()) => request.any_acknowledged = true,
            Err(Rejection::ReceiverNotReady) => return self.receiver_not_ready(host, ticket),
            Err(rejection) => {
                let cause = request.cause_of(rejection);
                return self.finish(host, id, Err(cause));
            }
        }
        if let (Operation::Read, LocalData::Buffers(list)) = (request.work.operation, &request.work.local) {
            let data = &slot[..ticket.length as usize];
            count_received(host, data.len());
            let view = self.regions.view(request.pd, request.work.local_access());
            if let Err(error) = view.scatter(host.memory(), list, ticket.offset, data) {
                return self.finish(host, id, Err(error.into()));
            }
        }
        if request.packets_in_flight == 0 {
            if was_held_back {
                self.requester.make_ready(id);
            } else if request.bytes_left() == 0 {
                self.finish(host, id, Ok(()));
            }
        }
    }

    fn receiver_not_ready(&mut self, host: &impl Host, ticket: Ticket) {
        let id = ticket.request;
        let request = &mut self.requester.requests[id];
        // Only the last piece of a message needs a receive, and that piece travels alone.
        let needs_receive =
            request.work.operation == Operation::Send || request.work.header.has(Header::HAS_IMMEDIATE);
        if !needs_receive || request.bytes_left() > 0 || request.packets_in_flight > 0 {
            return self.finish(host, id, Err(Rejection::Garbled.into()));
        }
        let (allowed, used) = (self.qps[&request.echo.qp].rnr_retry, request.rnr_retries);
        request.bytes_sent = ticket.offset;
        request.rnr_retries = used.saturating_add(1);
        if allowed == RnrRetry::ENDLESS {
            self.requester.rnr.park(host.now(), request.conversation(), id, used > 0);
        } else if used < allowed.0.into() {
            self.requester.rnr.retry_later(host.now(), id);
        } else {
            self.finish(host, id, Err(Rejection::ReceiverNotReady.into()));
        }
    }

    pub(crate) fn finish(&mut self, host: &impl Host, id: RequestId, outcome: Result<(), Cause>) {
        let Some(request) = self.requester.requests.remove(id) else { return };
        if request.digest.is_some() {
            self.compare_digest(host, &request);
        }
        if request.rnr_retries > 0 {
            // Two for one: a backlog drains ever faster, and stops at once if receives run out again.
            for _ in 0..2 {
                if let Some(next) = self.requester.rnr.unpark(request.conversation()) {
                    self.requester.make_ready(next);
                }
            }
        }
        self.complete_send(host, request.echo, outcome.map(|()| request.work.header.total_length));
    }

    /// Ends a fetched request. No error changes the queue pair's state: EFA keeps it usable.
    pub(crate) fn complete_send(&mut self, host: &impl Host, echo: Echo, outcome: Result<u32, Cause>) {
        if let Some(operation) = Operation::from_repr(echo.opcode) {
            let (requests, bytes, errors) = match operation {
                Operation::Send => (Counter::SendWrs, Counter::SendBytes, None),
                Operation::Read => {
                    (Counter::RdmaReadWrs, Counter::RdmaReadBytes, Some(Counter::RdmaReadWrErr))
                }
                Operation::Write => {
                    (Counter::RdmaWriteWrs, Counter::RdmaWriteBytes, Some(Counter::RdmaWriteWrErr))
                }
            };
            host.count(requests, 1);
            match (outcome, errors) {
                (Ok(length), _) => host.count(bytes, length.into()),
                (Err(_), Some(errors)) => host.count(errors, 1),
                (Err(_), None) => {}
            }
            self.count_event(host, echo.qp, QpEvents::of_request(operation, outcome.is_ok()));
        }
        let qp = &mut self.qps[&echo.qp];
        qp.outstanding -= 1;
        let CreateQp { send_cq, long_request_ids, pd, .. } = qp.config;
        let failure = outcome.err().map(|cause| {
            let peer = self.address_handles.destination(pd, echo.ah).map(|(card, _)| card);
            Failure { qp: echo.qp, subject: echo.subject(), peer, cause }
        });
        if outcome.is_err() || echo.success_wanted {
            self.complete(host, send_cq, echo.qp, echo.cqe(long_request_ids), failure);
        }
    }
}
