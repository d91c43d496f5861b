//! SRD on a fabric that misbehaves: retransmission, the window, time-outs and duplicate removal.
//!
//! Only a packet sent while the port [has faults](PacketPort::has_faults) can be lost or repeated, so only
//! such a packet has any of this state. It holds a tag until it is acknowledged. The responder keeps the
//! latest ACK for each tag, and repeats that in place of the work. A lost packet therefore holds up no other.
//!
//! Software may reuse a buffer as soon as it learns that the target has the bytes. So a packet that may have
//! arrived is repeated without them, and its buffer is read again only if the responder does not know it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use az::{Az, SaturatingAs, WrappingAs};
use rustc_hash::FxHashMap;
use slotmap::{Key as _, SlotMap};

use super::Card;
use super::overtaken::Overtaken;
use super::requester::{TxResult, count_dropped};
use crate::abi::{Counter, Gid, Operation, Status};
use crate::error::{Nak, WcError};
use crate::objects::{Path, WqeInfo};
use crate::platform::{
    Ack, Attempt, Blocked, CardEvent, FaultAction, FaultTrailer, Header, Observer, PacketId, PacketPort,
    Platform, RequestId, SharedBytes, TxContext, UnackedId,
};

/// One path has at most this many unacknowledged packets.
const WINDOW: u32 = 64;
const PERSISTENT_LOSSES: u32 = 8;
const FIRST_BACK_OFF: Duration = Duration::from_micros(200);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(20);

struct UnackedPacket {
    context: TxContext,
    path: Path,
    first_sent_at: Duration,
    losses: u32,
    /// This is the sum of the packet's back-offs. Unlike the clock, it stands still while either end is
    /// stopped.
    waited: Duration,
    ack_will_be_lost: bool,
    /// A real card would repeat this ACK even after its program has gone.
    lost_ack: Option<Ack>,
    /// The responder may have executed it, and it needs no data in return.
    may_have_arrived: bool,
}

#[derive(Default)]
pub(crate) struct UnackedPackets {
    by_id: SlotMap<UnackedId, UnackedPacket>,
    count_by_path: FxHashMap<Path, u32>,
    timers: BinaryHeap<Reverse<(Duration, UnackedId)>>,
    overtaken: Overtaken,
    /// This holds the number of the latest request to each destination.
    last_request_number: FxHashMap<Gid, u64>,
}

impl UnackedPackets {
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.timers.peek().map(|&Reverse((due, _))| due)
    }

    /// Says whether a packet on the path has been lost more often than chance would explain.
    pub fn keeps_losing(&self, path: Path) -> bool {
        self.by_id.values().any(|packet| packet.path == path && packet.losses >= PERSISTENT_LOSSES)
    }

    #[inline]
    pub fn may_have_arrived(&self, packet: TxContext) -> bool {
        packet.unacked.and_then(|id| self.by_id.get(id)).is_some_and(|packet| packet.may_have_arrived)
    }

    pub fn awaiting_retransmission(&self) -> impl Iterator<Item = TxContext> {
        self.timers.iter().filter_map(|&Reverse((_, id))| Some(self.by_id.get(id)?.context))
    }

    fn remove(&mut self, id: UnackedId) -> Option<UnackedPacket> {
        let packet = self.by_id.remove(id)?;
        match self.count_by_path.get_mut(&packet.path) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.count_by_path.remove(&packet.path);
            }
        }
        Some(packet)
    }

    /// A lost packet is sent again as soon as enough later ones have passed, as after a gap in the ACKs.
    fn note_attempt(&mut self, now: Duration, path: Path, id: Option<UnackedId>, action: &mut FaultAction) {
        let lost = id.filter(|_| action.is_lost);
        self.overtaken.note_attempt(now, path, &mut action.overtaking, lost, |due| {
            let before = self.timers.len();
            self.timers.retain(|&Reverse((_, id))| id != due);
            if self.timers.len() < before {
                self.timers.push(Reverse((now, due)));
            }
        });
    }

    fn note_loss(&mut self, now: Duration, id: UnackedId, shortest_wait: Duration) {
        let packet = &mut self.by_id[id];
        let back_off = (FIRST_BACK_OFF * (1 << packet.losses.min(10))).min(LONGEST_BACK_OFF);
        packet.losses += 1;
        packet.waited += back_off;
        self.timers.push(Reverse((now + back_off.max(shortest_wait), id)));
    }

    fn next_due(&mut self, now: Duration) -> Option<UnackedId> {
        let &Reverse((due, id)) = self.timers.peek()?;
        if due > now {
            return None;
        }
        self.timers.pop();
        Some(id)
    }
}

/// The duplicate filter, which keeps the latest use of each sender's tags, and its ACK.
#[derive(Default)]
pub(crate) struct AckCache(FxHashMap<AckKey, (PacketId, Ack)>);

#[derive(PartialEq, Eq, Hash)]
struct AckKey {
    source: Gid,
    sender: u16,
    tag: u32,
}

impl Card {
    /// Makes the first attempt to send a packet. A datagram gets no other.
    #[inline(never)]
    pub(crate) fn send_tracked(
        &mut self,
        platform: &impl Platform,
        port: &mut impl PacketPort,
        context: TxContext,
    ) -> TxResult {
        let request = &mut self.requester.requests[context.request];
        let unacked = &mut self.requester.unacked;
        let path = request.path;
        if unacked.count_by_path.get(&path) >= Some(&WINDOW) {
            return TxResult::RouteFull;
        }
        if request.number.is_none() {
            let last = unacked.last_request_number.entry(path.destination);
            request.number = Some(*last.and_modify(|last| *last += 1).or_default());
        }
        if request.header().has(Header::DATAGRAM) {
            return self.attempt(platform, port, context);
        }
        *unacked.count_by_path.entry(path).or_default() += 1;
        let id = unacked.by_id.insert_with_key(|id| UnackedPacket {
            context: TxContext { unacked: Some(id), ..context },
            path,
            first_sent_at: platform.now(),
            losses: 0,
            waited: Duration::ZERO,
            ack_will_be_lost: false,
            lost_ack: None,
            may_have_arrived: false,
        });
        let result = self.attempt(platform, port, self.requester.unacked.by_id[id].context);
        if !matches!(result, TxResult::Sent) {
            self.requester.unacked.remove(id);
        }
        result
    }

    fn attempt(
        &mut self,
        platform: &impl Platform,
        port: &mut impl PacketPort,
        context: TxContext,
    ) -> TxResult {
        let request = &self.requester.requests[context.request];
        if request.path.route.is_some_and(|route| matches!(port.next_slot(route, 0), Err(Blocked::Full))) {
            return TxResult::RouteFull;
        }
        let packet = context.unacked.map(|id| &mut self.requester.unacked.by_id[id]);
        let attempt = Attempt {
            operation: request.operation(),
            request: request.number.unwrap_or(0),
            offset: context.offset,
            length: context.length,
            retries: request.rnr_retries ^ packet.as_ref().map_or(0, |packet| packet.losses << 16),
        };
        let mut action = port.faults(request.path.destination, &attempt);
        let age = packet
            .as_ref()
            .filter(|it| it.losses > 0)
            .map(|it| platform.now().saturating_sub(it.first_sent_at));
        let age = age.unwrap_or_default().as_micros().saturating_as();
        if let Some(packet) = packet {
            packet.ack_will_be_lost = action.ack_is_lost;
        }
        if action.overtaking.packets > 0 || !self.requester.unacked.overtaken.is_empty() {
            self.requester.unacked.note_attempt(platform.now(), request.path, context.unacked, &mut action);
        }
        if action.is_lost {
            count_dropped(platform, request, context);
        } else {
            let key = context.unacked.map(|id| id.data().as_ffi());
            let packet_id =
                key.map(|key| PacketId { age, ..port.packet_id(key.wrapping_as(), (key >> 32) as u32) });
            match self.fill_and_send(
                platform,
                port,
                context,
                Some(&FaultTrailer { packet_id, faults: action }),
            ) {
                TxResult::Nak(_) if action.ack_is_lost => {}
                result => return result,
            }
        }
        if let Some(id) = context.unacked {
            self.requester.unacked.note_loss(platform.now(), id, action.overtaking.longest_wait);
        }
        TxResult::Sent
    }

    /// Retransmits the packets that are due, and returns whether there were any.
    pub(crate) fn retransmit(&mut self, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        let now = platform.now();
        let mut any = false;
        while let Some(id) = self.requester.unacked.next_due(now) {
            any = true;
            let UnackedPacket { context, path, waited, losses, .. } = self.requester.unacked.by_id[id];
            if self.requester.requests.contains_key(context.request)
                && waited >= port.retry_timeout(path.destination)
            {
                self.give_up_on(platform, context.request);
            }
            let Some(request) = self.requester.requests.get(context.request) else {
                self.requester.unacked.remove(id);
                continue;
            };
            let (payload_length, WqeInfo { qp, ordinal, .. }) =
                (request.payload_length(context), request.wqe_info);
            match self.attempt(platform, port, context) {
                TxResult::RouteFull => {
                    self.requester.unacked.timers.push(Reverse((now + FIRST_BACK_OFF, id)));
                    continue;
                }
                TxResult::Sent => {}
                TxResult::Nak(nak) => self.handle_ack(platform, context, Err(nak), &[]),
                TxResult::Failed(cause) => {
                    self.requester.unacked.remove(id);
                    self.fail(platform, context.request, cause);
                }
            }
            platform.observer().note(|| CardEvent::Retransmitted { qp, ordinal, offset: context.offset });
            platform.observer().count(Counter::RetransPkts, 1);
            platform.observer().count(Counter::RetransBytes, payload_length as u64);
            // The first retransmission is a quick one, as after a gap in the acknowledgements.
            platform.observer().count(Counter::RetransTimeoutEvents, (losses == 2).into());
        }
        any
    }

    /// Fails all requests of one AH together, because reliability belongs to the AH.
    fn give_up_on(&mut self, platform: &impl Platform, id: RequestId) {
        let ah = self.requester.requests[id].ah();
        let cause =
            if self.address_handles.has_acked(ah) { WcError::Unresponsive } else { WcError::Unreachable };
        platform.observer().count(Counter::UnresponsiveRemoteEvents, 1);
        for request in self.requester.cancel(|request| request.ah() == ah) {
            self.fail_wqe(platform, request.wqe_info, cause);
        }
    }

    /// Returns the ACK to act on, unless it is lost on the way.
    #[inline(never)]
    pub(crate) fn on_tracked_ack(
        &mut self,
        platform: &impl Platform,
        id: UnackedId,
        ack: Ack,
    ) -> Option<Ack> {
        let unacked = &mut self.requester.unacked;
        // The card that gave an earlier ACK would remember it, whatever has become of the destination.
        let is_gone = ack.is_err_and(|nak| nak.status() == Status::RemoteErrorBadDestQpn);
        let packet = unacked.by_id.get_mut(id)?;
        let request = self.requester.requests.get(packet.context.request);
        // The data of a read is lost with its ACK.
        let is_read = request.is_some_and(|request| request.operation() == Operation::Read);
        let is_lost = ack == Err(Nak::Lost);
        let is_unknown = packet.may_have_arrived && ack == Err(Nak::Garbled);
        if is_unknown && packet.lost_ack.is_none() {
            packet.may_have_arrived = false;
        } else if packet.ack_will_be_lost || is_lost {
            packet.lost_ack = packet.lost_ack.or(Some(ack).filter(|_| !is_gone && !is_lost));
            packet.may_have_arrived |= !is_gone && !is_read;
        } else {
            let packet = unacked.remove(id)?;
            return Some(packet.lost_ack.filter(|_| (is_gone || is_unknown) && !is_read).unwrap_or(ack));
        }
        unacked.note_loss(platform.now(), id, Duration::ZERO);
        None
    }

    /// A QP that is younger than a packet has only inherited the number of that packet's destination.
    fn is_for_earlier_qp(&self, platform: &impl Platform, packet_id: PacketId, header: &Header) -> bool {
        let age = Duration::from_micros(packet_id.age.into());
        !age.is_zero() && self.qps.get(&header.dest_qp).is_some_and(|qp| qp.created_at + age > platform.now())
    }

    /// Executes a packet, unless it is a duplicate.
    #[inline(never)]
    pub(crate) fn respond_tracked(
        &mut self,
        platform: &impl Platform,
        packet_id: PacketId,
        header: &Header,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        // Senders that follow each other in one slot of the fabric share entries, which bounds the cache.
        let key = AckKey {
            source: header.source,
            sender: (packet_id.sender % PacketId::SENDERS).az(),
            tag: packet_id.tag,
        };
        let is_for_earlier_qp = self.is_for_earlier_qp(platform, packet_id, header);
        let no_such_qp = Err(Nak::NoSuchQp(header.dest_qp));
        match self.acks.0.get(&key).filter(|(latest, _)| latest.sender == packet_id.sender) {
            _ if header.has(Header::FIRST_COPY) && is_for_earlier_qp => {}
            Some(&(latest, _)) if header.has(Header::FIRST_COPY) && !packet_id.follows(latest) => {}
            _ if header.has(Header::FIRST_COPY) => self.land_first_copy(platform, header, slot),
            Some(&(latest, given)) if latest.version == packet_id.version => {
                let needs_data = given.is_ok()
                    && header.operation() == Some(Operation::Read)
                    && !header.has(Header::ACK_ONLY);
                ack(match (needs_data, is_for_earlier_qp) {
                    (false, _) => given,
                    (true, true) => no_such_qp,
                    (true, false) => self.read_again(platform, header, slot),
                });
            }
            _ if header.has(Header::ACK_ONLY) => ack(Err(Nak::Garbled)),
            // The sender has moved on, and will not look at the ACK.
            Some(&(latest, _)) if !packet_id.follows(latest) => ack(Err(Nak::Garbled)),
            _ if is_for_earlier_qp => ack(no_such_qp),
            _ => {
                if header.has(Header::SECOND_COPY) {
                    self.inspect_second_copy(platform, header, slot);
                }
                let mut given = Ok(());
                self.execute_packet(platform, header, slot, |result| {
                    given = result;
                    ack(result);
                });
                self.acks.0.insert(key, (packet_id, given));
            }
        }
    }
}
