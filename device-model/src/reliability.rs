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

use crate::requester::{Launch, Path, RequestId};
use crate::{
    Answer, Attempt, Blocked, Card, Cause, Counter, Gid, Header, Host, Operation, Rejection, SharedBytes,
    Stamp, Status, Ticket, Transit, Wire,
};

/// Unanswered pieces on one path.
const WINDOW: u32 = 64;
const FIRST_BACK_OFF: Duration = Duration::from_micros(200);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(20);

slotmap::new_key_type! {
    /// Its index is the tag, and its version tells the tag's uses apart.
    pub(crate) struct PieceId;
}

struct Piece {
    ticket: Ticket,
    path: Path,
    losses: u32,
    /// The sum of its back-offs. Unlike the clock, that stands still while either end is stopped.
    waited: Duration,
    answer_will_be_lost: bool,
    /// A real card would repeat it even after its program has gone.
    lost_answer: Option<Answer>,
}

#[derive(Default)]
pub(crate) struct Pieces {
    by_id: SlotMap<PieceId, Piece>,
    unanswered: FxHashMap<Path, u32>,
    timers: BinaryHeap<Reverse<(Duration, PieceId)>>,
    /// How many requests have been numbered, for each destination.
    numbered: FxHashMap<Gid, u64>,
}

impl Pieces {
    pub fn await_retransmission(&self) -> bool {
        !self.timers.is_empty()
    }

    fn remove(&mut self, id: PieceId) -> Option<Piece> {
        let piece = self.by_id.remove(id)?;
        match self.unanswered.get_mut(&piece.path) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.unanswered.remove(&piece.path)),
        }
        Some(piece)
    }

    fn note_loss(&mut self, now: Duration, id: PieceId) {
        let piece = &mut self.by_id[id];
        let back_off = (FIRST_BACK_OFF * (1 << piece.losses.min(10))).min(LONGEST_BACK_OFF);
        (piece.losses, piece.waited) = (piece.losses + 1, piece.waited + back_off);
        self.timers.push(Reverse((now + back_off, id)));
    }

    fn next_due(&mut self, now: Duration) -> Option<PieceId> {
        self.timers.peek().filter(|timer| timer.0.0 <= now)?;
        self.timers.pop().map(|timer| timer.0.1)
    }
}

/// The latest use of each sender's tags, and what it was answered.
#[derive(Default)]
pub(crate) struct Answers(FxHashMap<(Gid, u16, u32), (Stamp, Answer)>);

impl Card {
    /// The first attempt at a piece. A datagram has no other.
    pub(crate) fn launch_at_risk(
        &mut self,
        host: &impl Host,
        wire: &mut impl Wire,
        ticket: Ticket,
    ) -> Launch {
        let request = &mut self.requester.requests[ticket.request];
        let (pieces, path) = (&mut self.requester.pieces, request.path);
        if pieces.unanswered.get(&path) >= Some(&WINDOW) {
            return Launch::RouteFull;
        }
        request.number.get_or_insert_with(|| {
            *pieces.numbered.entry(path.destination).and_modify(|last| *last += 1).or_default()
        });
        if request.header().has(Header::DATAGRAM) {
            return self.attempt(host, wire, ticket);
        }
        *pieces.unanswered.entry(path).or_default() += 1;
        let id = pieces.by_id.insert_with_key(|id| Piece {
            ticket: Ticket { piece: Some(id), ..ticket },
            path,
            losses: 0,
            waited: Duration::ZERO,
            answer_will_be_lost: false,
            lost_answer: None,
        });
        let launch = self.attempt(host, wire, self.requester.pieces.by_id[id].ticket);
        if !matches!(launch, Launch::Left) {
            self.requester.pieces.remove(id);
        }
        launch
    }

    fn attempt(&mut self, host: &impl Host, wire: &mut impl Wire, ticket: Ticket) -> Launch {
        let request = &self.requester.requests[ticket.request];
        if request.path.route.is_some_and(|route| matches!(wire.next_slot(route), Err(Blocked::Full))) {
            return Launch::RouteFull;
        }
        let piece = ticket.piece.map(|id| &mut self.requester.pieces.by_id[id]);
        let attempt = Attempt {
            operation: request.operation(),
            request: request.number.unwrap_or(0),
            offset: ticket.offset,
            length: ticket.length,
            retries: request.rnr_retries ^ piece.as_ref().map_or(0, |piece| piece.losses << 16),
        };
        let fate = wire.fate(request.path.destination, &attempt);
        piece.into_iter().for_each(|piece| piece.answer_will_be_lost = fate.answer_is_lost);
        if fate.is_lost {
            request.count_in_vain(host, ticket);
        } else {
            let key = ticket.piece.map(|id| id.data().as_ffi());
            let stamp =
                key.map(|key| Stamp { sender: wire.sender(), tag: key as u32, version: (key >> 32) as u32 });
            match self.launch(host, wire, ticket, Some(&Transit { stamp, fate })) {
                Launch::Refused(_) if fate.answer_is_lost => {}
                launch => return launch,
            }
        }
        ticket.piece.inspect(|&id| self.requester.pieces.note_loss(host.now(), id));
        Launch::Left
    }

    /// Says whether any piece was due.
    pub(crate) fn retransmit(&mut self, host: &impl Host, wire: &mut impl Wire) -> bool {
        let (now, mut any) = (host.now(), false);
        while let Some(id) = self.requester.pieces.next_due(now) {
            any = true;
            let Piece { ticket, path, waited, losses, .. } = self.requester.pieces.by_id[id];
            if self.requester.requests.contains_key(ticket.request)
                && waited >= wire.patience(path.destination)
            {
                self.give_up_on(host, ticket.request);
            }
            let Some(carried) =
                self.requester.requests.get(ticket.request).map(|request| request.carried(ticket))
            else {
                self.requester.pieces.remove(id);
                continue;
            };
            match self.attempt(host, wire, ticket) {
                Launch::RouteFull => {
                    self.requester.pieces.timers.push(Reverse((now + FIRST_BACK_OFF, id)));
                    continue;
                }
                Launch::Left => {}
                Launch::Refused(rejection) => self.answered(host, ticket, Err(rejection), &[]),
                Launch::Failed(cause) => {
                    self.requester.pieces.remove(id);
                    self.finish(host, ticket.request, Err(cause));
                }
            }
            host.count(Counter::RetransPkts, 1);
            host.count(Counter::RetransBytes, carried as u64);
            // The first retransmission is a quick one, as after a gap in the acknowledgements.
            host.count(Counter::RetransTimeoutEvents, (losses == 2).into());
        }
        any
    }

    /// Reliability belongs to the address handle, so all its requests fail together.
    fn give_up_on(&mut self, host: &impl Host, id: RequestId) {
        let ah = self.requester.requests[id].ah();
        let cause =
            if self.address_handles.has_answered(ah) { Cause::Unresponsive } else { Cause::Unreachable };
        host.count(Counter::UnresponsiveRemoteEvents, 1);
        for request in self.requester.withdraw(|request| request.ah() == ah) {
            self.complete_send(host, request.echo, Err(cause));
        }
    }

    /// The answer to act on, unless it is lost on the way.
    pub(crate) fn settle(&mut self, host: &impl Host, id: PieceId, answer: Answer) -> Option<Answer> {
        let pieces = &mut self.requester.pieces;
        // The card that gave an earlier answer would remember it, whatever has become of the destination.
        let is_gone = answer.is_err_and(|rejection| rejection.status() == Status::BadDestQp);
        let (piece, is_lost) = (pieces.by_id.get_mut(id)?, answer == Err(Rejection::Lost));
        if piece.answer_will_be_lost || is_lost {
            piece.lost_answer = piece.lost_answer.or(Some(answer).filter(|_| !is_gone && !is_lost));
            pieces.note_loss(host.now(), id);
            return None;
        }
        let piece = pieces.remove(id)?;
        // The data of a read is lost with its answer.
        let is_read = self.requester.requests.get(piece.ticket.request)?.operation() == Operation::Read;
        Some(piece.lost_answer.filter(|_| is_gone && !is_read).unwrap_or(answer))
    }

    /// [`Card::respond`], for a packet that may have been here before.
    pub(crate) fn respond_once(
        &mut self,
        host: &impl Host,
        stamp: Stamp,
        header: &Header,
        slot: &SharedBytes,
        answer: impl FnOnce(Answer),
    ) {
        // Senders that follow each other in one place on the fabric share entries, which bounds them.
        let key = (header.source, (stamp.sender % Stamp::SENDERS) as u16, stamp.tag);
        match self.answers.0.get(&key).filter(|(latest, _)| latest.sender == stamp.sender) {
            Some(&(latest, given)) if latest == stamp => {
                answer(if given.is_ok() { self.read_again(host, header, slot) } else { given });
            }
            // Its sender has moved on, and will not look at the answer.
            Some((latest, _)) if (stamp.version.wrapping_sub(latest.version) as i32) < 0 => {
                answer(Err(Rejection::Garbled))
            }
            _ => {
                let mut given = Ok(());
                self.carry_out(host, header, slot, |verdict| {
                    given = verdict;
                    answer(verdict);
                });
                self.answers.0.insert(key, (stamp, given));
            }
        }
    }
}
