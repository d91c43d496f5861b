//! The sending side: from a fetched WQE, through its packets and their ACKs, to one completion.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use slotmap::SlotMap;

use super::Card;
use super::retransmit::UnackedPackets;
use crate::abi::io::{FAST_INV, FAST_REG, TxMetaDesc, TxWqe};
use crate::abi::{Counter, Operation, QpEvents, Transport};
use crate::error::{FailedWr, Nak, WcError};
use crate::objects::{
    Flows, LocalData, Path, QpConfig, QpFlow, Request, RnrFailure, RnrQueue, RnrRetry, Sge, WqeInfo,
};
use crate::platform::{
    Ack, Blocked, CardEvent, FaultTrailer, FetchedRequest, Header, Observer, PacketPort, Platform, RequestId,
    SharedBytes, Stores, TxContext, TxPacket,
};

/// What became of a request's turn to send.
#[derive(PartialEq, Eq)]
enum Turn {
    RouteFull,
    MoreToSend,
    /// The request has ended, or waits for ACKs.
    Done,
}

/// What became of one packet.
pub(crate) enum TxResult {
    RouteFull,
    Sent,
    /// The packet would have reached the remote card, and been refused there.
    Nak(Nak),
    Failed(WcError),
}

#[derive(Default)]
pub(crate) struct Requester {
    pub requests: SlotMap<RequestId, Box<Request>>,
    /// Requests that have ended are filled in again where they lie, so none is moved or allocated.
    #[expect(clippy::vec_box, reason = "a box goes back into `requests`")]
    spare: Vec<Box<Request>>,
    pub unacked: UnackedPackets,
    flows: Flows,
    rnr: RnrQueue,
    pub posted: u64,
}

impl Requester {
    #[inline(never)]
    pub fn make_ready(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get(id) {
            self.flows.push(request.path, id);
        }
    }

    /// Says whether any packet waits for room or for a timer, and not just for its ACK.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.flows.is_empty() | !self.rnr.is_empty() | self.unacked.has_timers()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.rnr.deadline().into_iter().chain(self.unacked.deadline()).min()
    }

    /// Removes the matching requests, oldest first.
    pub fn cancel(&mut self, matches: impl Fn(&Request) -> bool) -> Vec<Request> {
        let ids: Vec<_> =
            self.requests.iter().filter(|(_, request)| matches(request)).map(|(id, _)| id).collect();
        let mut cancelled: Vec<_> =
            ids.into_iter().filter_map(|id| Some(*self.requests.remove(id)?)).collect();
        cancelled.sort_by_key(|request| request.sequence);
        self.rnr.retain(|id| self.requests.contains_key(id));
        self.flows.retain(|id| self.requests.contains_key(id));
        cancelled
    }
}

impl Card {
    /// Takes on a WQE that has been fetched.
    #[inline(always)]
    pub(crate) fn start_request(
        &mut self,
        platform: &impl Platform,
        port: &mut impl PacketPort,
        wqe_info: WqeInfo,
        wqe: &TxWqe,
    ) {
        platform.observer().note(|| CardEvent::Fetched(self.describe_fetched(&wqe_info, wqe)));
        if matches!(wqe_info.opcode, FAST_REG | FAST_INV) {
            return self.run_fast_mr_request(platform, wqe_info, wqe);
        }
        let mut request = self.requester.spare.pop().unwrap_or_default();
        request.wqe_info = wqe_info;
        if let Err(cause) = self.prepare(port, &mut request, wqe) {
            self.fail_wqe(platform, request.wqe_info, cause);
            return self.requester.spare.push(request);
        }
        self.requester.posted += 1;
        // A request of one packet that finds no other waiting needs no place in a flow.
        let leaves_at_once = request.bytes_left() <= self.profile.mtu && self.requester.flows.is_empty();
        let id = self.requester.requests.insert(request);
        if self.checker.is_some() {
            self.inspect_and_hold(platform, id, wqe);
        } else if !leaves_at_once || self.take_turn(platform, port, id) != Turn::Done {
            self.requester.make_ready(id);
        }
    }

    #[cold]
    fn describe_fetched(&self, wqe_info: &WqeInfo, wqe: &TxWqe) -> FetchedRequest {
        let WqeInfo { qp, ordinal, wr_id, opcode, length, ah, to: peer_qp, .. } = *wqe_info;
        let (state, operation) = (&self.qps[&qp], Operation::from_repr(opcode));
        let needs_receive = operation == Some(Operation::Send)
            || wqe.meta.ctrl1 & TxMetaDesc::HAS_IMM != 0 && !state.config.unsolicited_write_recv;
        FetchedRequest {
            qp,
            ordinal,
            wr_id,
            operation,
            length,
            peer_qp,
            peer: self.address_handles.destination(state.config.pd, ah).map(|(&card, _)| card),
            is_datagram: state.config.transport == Transport::Ud,
            may_get_rnr: needs_receive && state.rnr_retry != RnrRetry::ENDLESS,
        }
    }

    #[cold]
    fn run_fast_mr_request(&mut self, platform: &impl Platform, wqe_info: WqeInfo, wqe: &TxWqe) {
        let outcome = self.change_fast_mr(platform.memory(), wqe_info, wqe);
        self.complete_send(platform, &wqe_info, outcome.map(|()| 0));
    }

    /// Fills in all of a request but its `wqe_info`, and checks it.
    #[inline(always)]
    fn prepare(&self, port: &mut impl PacketPort, request: &mut Request, wqe: &TxWqe) -> Result<(), WcError> {
        let Request {
            wqe_info,
            work,
            pd,
            path,
            number,
            sequence,
            bytes_sent,
            packets_in_flight,
            any_acked,
            destination_has_acked,
            needs_final_packet,
            has_met_faults,
            rnr_retries,
            watch,
        } = request;
        (*number, *watch, *sequence) = (None, None, self.requester.posted);
        (*bytes_sent, *packets_in_flight, *rnr_retries, *any_acked, *needs_final_packet) = Default::default();
        *has_met_faults = false;
        let qp = &self.qps[&wqe_info.qp].config;
        *pd = qp.pd;
        work.decode(wqe, &self.profile, (self.gid, wqe_info.qp, wqe_info.ordinal), qp)?;
        let (destination, has_acked) =
            self.address_handles.destination(*pd, wqe_info.ah).ok_or(WcError::InvalidAh(wqe_info.ah))?;
        (path.destination, *destination_has_acked) = (*destination, has_acked);
        if let LocalData::Buffers(list) = &work.local {
            self.mrs.view(*pd, work.local_access()).check_each(list, |sge| sge.key != Sge::UNUSED.key)?;
        }
        if port.has_faults(path.destination)
            && let Some(status) = port.injected_status(path.destination, work.operation)
        {
            return Err(WcError::Injected(status));
        }
        path.route = port.route(path.destination, work.header.dest_qp);
        Ok(())
    }

    /// Sends packets until every route is full or has nothing ready. Returns whether any left.
    #[inline(never)]
    pub fn transmit(&mut self, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        self.was_silent = super::is_silent(platform);
        if self.was_silent {
            return false;
        }
        if self.checker.is_some() {
            self.step_checker(platform, port);
        }
        if !self.requester.rnr.is_empty() {
            let now = platform.now();
            while let Some(id) = self.requester.rnr.next_due(now) {
                self.requester.make_ready(id);
            }
        }
        let mut progressed = self.requester.unacked.has_timers() && self.retransmit(platform, port);
        let room = port.room_version();
        if !progressed && room.is_some() && self.requester.flows.all_full_at == room {
            return false;
        }
        let mut flow = 0;
        while let Some(&Path { route, .. }) = self.requester.flows.path(flow) {
            // Hundreds of flows may be blocked, so their requests are left out of the cache.
            if !self.requester.flows.queue(flow).is_empty()
                && route.is_some_and(|route| matches!(port.next_slot(route, 0), Err(Blocked::Full)))
            {
                flow += 1;
                continue;
            }
            let Some(id) = self.requester.flows.queue(flow).pop_front() else {
                self.requester.flows.remove(flow);
                continue;
            };
            match self.take_turn(platform, port, id) {
                Turn::RouteFull => {
                    self.requester.flows.queue(flow).push_front(id);
                    flow += 1;
                    continue;
                }
                Turn::MoreToSend => self.requester.flows.queue(flow).push_back(id),
                Turn::Done => {}
            }
            progressed = true;
        }
        self.requester.flows.all_full_at = room.filter(|_| !progressed);
        progressed
    }

    /// Sends the next packet of a request.
    #[inline(always)]
    fn take_turn(&mut self, platform: &impl Platform, port: &mut impl PacketPort, id: RequestId) -> Turn {
        let Some(request) = self.requester.requests.get_mut(id) else { return Turn::Done };
        let offset = request.bytes_sent;
        let length = request.next_length(self.profile.mtu, self.mrs.order);
        let context = TxContext { request: id, offset, length, unacked: None };
        let has_faults = port.has_faults(request.path.destination);
        request.has_met_faults |= has_faults;
        let is_last_of_many = offset > 0 && length > 0 && length == request.bytes_left();
        request.needs_final_packet |=
            has_faults && is_last_of_many && !request.work.header.has(Header::HAS_IMMEDIATE);
        let result = if has_faults {
            self.send_tracked(platform, port, context)
        } else {
            self.fill_and_send(platform, port, context, None)
        };

        let request = &mut self.requester.requests[id];
        match result {
            TxResult::RouteFull => return Turn::RouteFull,
            TxResult::Sent if !request.work.header.has(Header::DATAGRAM) => {
                request.bytes_sent += length;
                request.packets_in_flight += 1;
                if request.bytes_left() > 0 && !request.last_packet_must_wait(self.profile.mtu) {
                    return Turn::MoreToSend;
                }
            }
            result => self.finish_without_ack(platform, id, result),
        }
        Turn::Done
    }

    #[cold]
    fn finish_without_ack(&mut self, platform: &impl Platform, id: RequestId, result: TxResult) {
        let request = &self.requester.requests[id];
        let outcome = match result {
            TxResult::Failed(cause) => Err(cause),
            _ if request.work.header.has(Header::DATAGRAM) => Ok(()),
            TxResult::Nak(Nak::NodeGone) if !self.address_handles.has_acked(request.wqe_info.ah) => {
                Err(WcError::Unreachable)
            }
            TxResult::Nak(nak) => {
                self.address_handles.note_ack(request.wqe_info.ah);
                Err(request.cause_of(nak))
            }
            _ => Ok(()),
        };
        self.finish(platform, id, outcome);
    }

    /// Fills a slot and sends it.
    #[inline(always)]
    pub(crate) fn fill_and_send(
        &self,
        platform: &impl Platform,
        port: &mut impl PacketPort,
        context: TxContext,
        mut trailer: Option<&FaultTrailer>,
    ) -> TxResult {
        let request = &self.requester.requests[context.request];
        let work = &request.work;
        let payload_length = request.payload_length(context);
        let dropped = |nak| {
            count_dropped(platform, request, context);
            TxResult::Nak(nak)
        };
        let Some(route) = request.path.route else {
            let is_gone = port.is_gone(request.path.destination);
            return dropped(if is_gone { Nak::NodeGone } else { Nak::NoSuchQp(work.header.dest_qp) });
        };
        let (payload, stores) = match port.next_slot(route, context.length) {
            Ok((slot, stores)) => (&slot[..payload_length], stores),
            Err(Blocked::Full) => return TxResult::RouteFull,
            Err(Blocked::Broken(nak)) => return dropped(nak),
        };
        let mut header = request.header_of(context);
        // A packet that the target may have executed is not read again: its buffer could be gone by now.
        if self.requester.unacked.may_have_arrived(context) {
            count_sent(platform, request, &header, payload_length, &[]);
            header.flags |= Header::ACK_ONLY;
            port.send(route, &header, context, trailer);
            return TxResult::Sent;
        }
        match &work.local {
            LocalData::Inline(bytes) => {
                for (to, &byte) in payload.iter().zip(&bytes[context.offset as usize..]) {
                    to.store(byte, Relaxed);
                }
            }
            LocalData::Buffers(_) if payload.is_empty() => {}
            LocalData::Buffers(list) => {
                let view = self
                    .mrs
                    .view(request.pd, work.local_access())
                    .between(self.gid, request.path.destination);
                if let Err(error) = view.gather(platform.memory(), list, context.offset, (payload, stores)) {
                    Self::inspect_failed_read(platform, request, error);
                    return TxResult::Failed(error.into());
                }
            }
        }
        if request.watch.is_some() {
            self.inspect_packet(platform, context);
            // The fabric can tell whether a packet is on its way only if it has a trailer.
            trailer = trailer.or(Some(&FaultTrailer::NO_FAULTS));
        }
        count_sent(platform, request, &header, payload_length, payload);
        if stores == Stores::Streaming {
            header.flags |= Header::STREAM;
        }
        port.send(route, &header, context, trailer);
        TxResult::Sent
    }

    /// Handles the ACK or NAK of a packet. `slot` is its payload area, which holds the data of a read.
    #[inline(always)]
    pub(crate) fn handle_ack(
        &mut self,
        platform: &impl Platform,
        context: TxContext,
        ack: Ack,
        slot: &SharedBytes,
    ) {
        match (context.unacked, ack) {
            (None, Ok(())) => self.apply_ack(platform, context, Ok(()), slot),
            _ => self.handle_unusual_ack(platform, context, ack, slot),
        }
    }

    #[inline(never)]
    fn handle_unusual_ack(
        &mut self,
        platform: &impl Platform,
        context: TxContext,
        ack: Ack,
        slot: &SharedBytes,
    ) {
        if let Some(ack) = context.unacked.map_or(Some(ack), |id| self.on_tracked_ack(platform, id, ack)) {
            self.apply_ack(platform, context, ack, slot);
        }
    }

    #[inline(always)]
    fn apply_ack(&mut self, platform: &impl Platform, context: TxContext, ack: Ack, slot: &SharedBytes) {
        let id = context.request;
        let Some(request) = self.requester.requests.get_mut(id) else { return };
        if !std::mem::replace(&mut request.destination_has_acked, true) {
            self.address_handles.note_ack(request.wqe_info.ah);
        }
        let was_held_back = if request.bytes_left() > 0 {
            request.last_packet_must_wait(self.profile.mtu)
        } else {
            request.needs_final_packet && context.length > 0
        };
        request.packets_in_flight -= 1;
        match ack {
            Ok(()) => request.any_acked = true,
            Err(Nak::ReceiverNotReady) => return self.receiver_not_ready(platform, context),
            Err(nak) => {
                let cause = request.cause_of(nak);
                return self.fail(platform, id, cause);
            }
        }
        if request.work.operation == Operation::Read
            && let LocalData::Buffers(list) = &request.work.local
        {
            let data = &slot[..context.length as usize];
            platform.observer().count_received(data.len());
            let view = self
                .mrs
                .view(request.pd, request.work.local_access())
                .between(self.gid, request.path.destination);
            if let Err(error) = view.scatter(platform.memory(), list, context.offset, data) {
                return self.fail(platform, id, error.into());
            }
        }
        if request.packets_in_flight == 0 {
            if was_held_back {
                self.requester.make_ready(id);
            } else if request.bytes_left() == 0 {
                self.finish(platform, id, Ok(()));
            }
        }
    }

    #[cold]
    fn receiver_not_ready(&mut self, platform: &impl Platform, context: TxContext) {
        let id = context.request;
        let request = &mut self.requester.requests[id];
        // Only the last packet of a message needs a receive, and that packet travels alone.
        let needs_receive =
            request.work.operation == Operation::Send || request.work.header.has(Header::HAS_IMMEDIATE);
        if !needs_receive || request.bytes_left() > 0 || request.packets_in_flight > 0 {
            return self.fail(platform, id, Nak::Garbled.into());
        }
        let allowed = self.qps[&request.wqe_info.qp].rnr_retry;
        let used = request.rnr_retries;
        request.bytes_sent = context.offset;
        request.rnr_retries = used.saturating_add(1);
        if allowed == RnrRetry::ENDLESS {
            self.requester.rnr.park(platform.now(), request.qp_flow(), id, used > 0);
        } else if used < allowed.0.into() {
            self.requester.rnr.retry_later(platform.now(), id);
        } else {
            let failure = RnrFailure { wqe_info: request.wqe_info, destination: request.path.destination };
            self.fail(platform, id, Nak::ReceiverNotReady.into());
            self.qps[&failure.wqe_info.qp].note_rnr_failure(failure);
        }
    }

    // The functions that end a request are inlined, so that a success carries no error around. Failures
    // share one copy of them.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail(&mut self, platform: &impl Platform, id: RequestId, cause: WcError) {
        self.finish(platform, id, Err(cause));
    }

    /// Fails a WQE that is not among the requests.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail_wqe(&mut self, platform: &impl Platform, wqe_info: WqeInfo, cause: WcError) {
        self.complete_send(platform, &wqe_info, Err(cause));
    }

    #[inline(always)]
    fn finish(&mut self, platform: &impl Platform, id: RequestId, outcome: Result<(), WcError>) {
        let Some(request) = self.requester.requests.remove(id) else { return };
        if request.rnr_retries > 0 {
            self.release_parked(platform, request.qp_flow());
        }
        self.complete_send(platform, &request.wqe_info, outcome.map(|()| request.work.header.total_length));
        self.requester.spare.push(request);
    }

    /// Each success releases two parked requests, so a backlog drains ever faster, and stops at once if
    /// receives run out again.
    #[cold]
    fn release_parked(&mut self, platform: &impl Platform, flow: QpFlow) {
        for _ in 0..2 {
            if let Some(next) = self.requester.rnr.unpark(platform.now(), flow) {
                self.requester.make_ready(next);
            }
        }
    }

    /// Ends a fetched request. No error changes the queue pair's state: EFA keeps it usable.
    #[inline(always)]
    fn complete_send(&mut self, platform: &impl Platform, wqe_info: &WqeInfo, outcome: Result<u32, WcError>) {
        if let Some(operation) = Operation::from_repr(wqe_info.opcode) {
            let (requests, bytes, errors) = match operation {
                Operation::Send => (Counter::SendWrs, Counter::SendBytes, None),
                Operation::Read => {
                    (Counter::RdmaReadWrs, Counter::RdmaReadBytes, Some(Counter::RdmaReadWrErr))
                }
                Operation::Write => {
                    (Counter::RdmaWriteWrs, Counter::RdmaWriteBytes, Some(Counter::RdmaWriteWrErr))
                }
            };
            let observer = platform.observer();
            observer.count(requests, 1);
            match (outcome, errors) {
                (Ok(length), _) => observer.count(bytes, length.into()),
                (Err(_), Some(errors)) => observer.count(errors, 1),
                (Err(_), None) => {}
            }
            self.count_event(platform, wqe_info.qp, QpEvents::of_request(operation, outcome.is_ok()));
        }
        platform.observer().note(|| CardEvent::Completed {
            qp: wqe_info.qp,
            ordinal: wqe_info.ordinal,
            vendor_err: outcome.map_or_else(|cause| cause.status() as u8, |_| 0),
        });
        if outcome.is_ok() {
            platform.observer().succeeded(wqe_info.qp, wqe_info.to);
        }
        let qp = &mut self.qps[&wqe_info.qp];
        qp.outstanding -= 1;
        let QpConfig { send_cq, long_request_ids, pd, .. } = qp.config;
        let failure = outcome.err().map(|cause| {
            let peer = self.address_handles.destination(pd, wqe_info.ah).map(|(&card, _)| card);
            FailedWr { qp: wqe_info.qp, subject: wqe_info.subject(), peer, cause }
        });
        if outcome.is_err() || wqe_info.is_signaled {
            self.complete(platform, send_cq, wqe_info.qp, wqe_info.cqe(long_request_ids), failure);
        }
    }
}

/// Counts a packet that leaves the card, and that no other card will receive.
#[cold]
pub(super) fn count_dropped(platform: &impl Platform, request: &Request, context: TxContext) {
    count_sent(platform, request, &request.header_of(context), request.payload_length(context), &[]);
}

#[inline(always)]
fn count_sent(
    platform: &impl Platform,
    request: &Request,
    header: &Header,
    length: usize,
    payload: &SharedBytes,
) {
    let to = request.path.destination;
    platform.observer().count_sent(&TxPacket { header, to, is_response: false, length, payload });
}
