//! SRD on a fabric that misbehaves: retransmission, the window, time-outs and duplicate removal.
//!
//! Only a packet sent while the wire [has faults](Wire::has_faults) can be lost or repeated, so only
//! such a *piece* has any of this state. It holds a tag until it is answered. The responder keeps the
//! latest answer for each tag, and repeats that in place of the work. A lost piece therefore holds up
//! no other.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slotmap::{Key as _, SlotMap};

use super::Card;
use super::requester::TxResult;
use crate::abi::{Counter, Gid, Operation, Status};
use crate::error::{Nak, WcError};
use crate::objects::Path;
use crate::platform::{
    Ack, Attempt, Blocked, FaultTrailer, Header, Observer, PacketId, PacketPort, Platform, RequestId,
    SharedBytes, TxContext, UnackedId,
};

/// Unanswered pieces on one path.
const WINDOW: u32 = 64;
const FIRST_BACK_OFF: Duration = Duration::from_micros(200);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(20);

struct UnackedPacket {
    context: TxContext,
    path: Path,
    losses: u32,
    /// The sum of its back-offs. Unlike the clock, that stands still while either end is stopped.
    waited: Duration,
    ack_will_be_lost: bool,
    /// A real card would repeat it even after its program has gone.
    lost_ack: Option<Ack>,
}

#[derive(Default)]
pub(crate) struct UnackedPackets {
    by_id: SlotMap<UnackedId, UnackedPacket>,
    per_path: FxHashMap<Path, u32>,
    timers: BinaryHeap<Reverse<(Duration, UnackedId)>>,
    /// How many requests have been numbered, for each destination.
    numbered: FxHashMap<Gid, u64>,
}

impl UnackedPackets {
    pub fn await_retransmission(&self) -> bool {
        !self.timers.is_empty()
    }

    fn remove(&mut self, id: UnackedId) -> Option<UnackedPacket> {
        let tracked = self.by_id.remove(id)?;
        match self.per_path.get_mut(&tracked.path) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.per_path.remove(&tracked.path)),
        }
        Some(tracked)
    }

    fn note_loss(&mut self, now: Duration, id: UnackedId) {
        let tracked = &mut self.by_id[id];
        let back_off = (FIRST_BACK_OFF * (1 << tracked.losses.min(10))).min(LONGEST_BACK_OFF);
        (tracked.losses, tracked.waited) = (tracked.losses + 1, tracked.waited + back_off);
        self.timers.push(Reverse((now + back_off, id)));
    }

    fn next_due(&mut self, now: Duration) -> Option<UnackedId> {
        self.timers.peek().filter(|timer| timer.0.0 <= now)?;
        self.timers.pop().map(|timer| timer.0.1)
    }
}

/// The latest use of each sender's tags, and what it was answered.
#[derive(Default)]
pub(crate) struct AckCache(FxHashMap<(Gid, u16, u32), (PacketId, Ack)>);

impl Card {
    /// The first attempt at a piece. A datagram has no other.
    pub(crate) fn send_tracked(
        &mut self,
        platform: &impl Platform,
        port: &mut impl PacketPort,
        context: TxContext,
    ) -> TxResult {
        let request = &mut self.requester.requests[context.request];
        let (unacked, path) = (&mut self.requester.unacked, request.path);
        if unacked.per_path.get(&path) >= Some(&WINDOW) {
            return TxResult::RouteFull;
        }
        request.number.get_or_insert_with(|| {
            *unacked.numbered.entry(path.destination).and_modify(|last| *last += 1).or_default()
        });
        if request.header().has(Header::DATAGRAM) {
            return self.attempt(platform, port, context);
        }
        *unacked.per_path.entry(path).or_default() += 1;
        let id = unacked.by_id.insert_with_key(|id| UnackedPacket {
            context: TxContext { tracked: Some(id), ..context },
            path,
            losses: 0,
            waited: Duration::ZERO,
            ack_will_be_lost: false,
            lost_ack: None,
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
        if request.path.route.is_some_and(|route| matches!(port.next_slot(route), Err(Blocked::Full))) {
            return TxResult::RouteFull;
        }
        let tracked = context.tracked.map(|id| &mut self.requester.unacked.by_id[id]);
        let attempt = Attempt {
            operation: request.operation(),
            request: request.number.unwrap_or(0),
            offset: context.offset,
            length: context.length,
            retries: request.rnr_retries ^ tracked.as_ref().map_or(0, |tracked| tracked.losses << 16),
        };
        let faults = port.faults(request.path.destination, &attempt);
        tracked.into_iter().for_each(|tracked| tracked.ack_will_be_lost = faults.ack_is_lost);
        if faults.is_lost {
            request.count_dropped(platform, context);
        } else {
            let key = context.tracked.map(|id| id.data().as_ffi());
            let packet_id = key.map(|key| PacketId {
                sender: port.sender(),
                tag: key as u32,
                version: (key >> 32) as u32,
            });
            match self.fill_and_send(platform, port, context, Some(&FaultTrailer { packet_id, faults })) {
                TxResult::Refused(_) if faults.ack_is_lost => {}
                result => return result,
            }
        }
        context.tracked.inspect(|&id| self.requester.unacked.note_loss(platform.now(), id));
        TxResult::Sent
    }

    /// Says whether any piece was due.
    pub(crate) fn retransmit(&mut self, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        let (now, mut any) = (platform.now(), false);
        while let Some(id) = self.requester.unacked.next_due(now) {
            any = true;
            let UnackedPacket { context, path, waited, losses, .. } = self.requester.unacked.by_id[id];
            if self.requester.requests.contains_key(context.request)
                && waited >= port.retry_timeout(path.destination)
            {
                self.give_up_on(platform, context.request);
            }
            let Some(carried) =
                self.requester.requests.get(context.request).map(|request| request.carried(context))
            else {
                self.requester.unacked.remove(id);
                continue;
            };
            match self.attempt(platform, port, context) {
                TxResult::RouteFull => {
                    self.requester.unacked.timers.push(Reverse((now + FIRST_BACK_OFF, id)));
                    continue;
                }
                TxResult::Sent => {}
                TxResult::Refused(nak) => self.handle_ack(platform, context, Err(nak), &[]),
                TxResult::Failed(cause) => {
                    self.requester.unacked.remove(id);
                    self.finish(platform, context.request, Err(cause));
                }
            }
            platform.observer().count(Counter::RetransPkts, 1);
            platform.observer().count(Counter::RetransBytes, carried as u64);
            // The first retransmission is a quick one, as after a gap in the acknowledgements.
            platform.observer().count(Counter::RetransTimeoutEvents, (losses == 2).into());
        }
        any
    }

    /// Reliability belongs to the address handle, so all its requests fail together.
    fn give_up_on(&mut self, platform: &impl Platform, id: RequestId) {
        let ah = self.requester.requests[id].ah();
        let cause =
            if self.address_handles.has_acked(ah) { WcError::Unresponsive } else { WcError::Unreachable };
        platform.observer().count(Counter::UnresponsiveRemoteEvents, 1);
        for request in self.requester.withdraw(|request| request.ah() == ah) {
            self.complete_send(platform, request.wqe_info, Err(cause));
        }
    }

    /// The answer to act on, unless it is lost on the way.
    pub(crate) fn on_tracked_ack(
        &mut self,
        platform: &impl Platform,
        id: UnackedId,
        ack: Ack,
    ) -> Option<Ack> {
        let unacked = &mut self.requester.unacked;
        // The card that gave an earlier answer would remember it, whatever has become of the destination.
        let is_gone = ack.is_err_and(|nak| nak.status() == Status::BadDestQp);
        let (tracked, is_lost) = (unacked.by_id.get_mut(id)?, ack == Err(Nak::Lost));
        if tracked.ack_will_be_lost || is_lost {
            tracked.lost_ack = tracked.lost_ack.or(Some(ack).filter(|_| !is_gone && !is_lost));
            unacked.note_loss(platform.now(), id);
            return None;
        }
        let tracked = unacked.remove(id)?;
        // The data of a read is lost with its answer.
        let is_read = self.requester.requests.get(tracked.context.request)?.operation() == Operation::Read;
        Some(tracked.lost_ack.filter(|_| is_gone && !is_read).unwrap_or(ack))
    }

    /// [`Card::respond`], for a packet that may have been here before.
    pub(crate) fn respond_tracked(
        &mut self,
        platform: &impl Platform,
        packet_id: PacketId,
        header: &Header,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        // Senders that follow each other in one place on the fabric share entries, which bounds them.
        let key = (header.source, (packet_id.sender % PacketId::SENDERS) as u16, packet_id.tag);
        match self.acks.0.get(&key).filter(|(latest, _)| latest.sender == packet_id.sender) {
            Some(&(latest, given)) if latest == packet_id => {
                ack(if given.is_ok() { self.read_again(platform, header, slot) } else { given });
            }
            // Its sender has moved on, and will not look at the answer.
            Some((latest, _)) if (packet_id.version.wrapping_sub(latest.version) as i32) < 0 => {
                ack(Err(Nak::Garbled))
            }
            _ => {
                let mut given = Ok(());
                self.execute_packet(platform, header, slot, |verdict| {
                    given = verdict;
                    ack(verdict);
                });
                self.acks.0.insert(key, (packet_id, given));
            }
        }
    }
}
