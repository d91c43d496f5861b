//! Lists the work that has begun on a card and not ended, for the report of a hang.
//!
//! The data path keeps no clock for this. The card's owner calls [`Card::pending`] now and then, and takes
//! for an item's age the time for which its [`Mark`] has stayed the same.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Card;
use crate::abi::{CqNumber, Gid, Operation, QpNumber, QpState, Transport};
use crate::error::Nak;
use crate::objects::{Request, WqeInfo};
use crate::platform::Memory;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pending {
    Request(PendingRequest),
    /// The doorbell has announced requests, and the card fetches none in this state.
    NotReady {
        qp: QpNumber,
        state: QpState,
    },
    /// Software has written requests, and has not rung the doorbell for them.
    NoDoorbell {
        qp: QpNumber,
    },
    /// A UD QP has dropped a datagram, and has received none since.
    DroppedDatagram {
        qp: QpNumber,
        reason: Nak,
    },
    /// The doorbell says that software has not read these CQEs.
    Unread {
        cq: CqNumber,
        count: u16,
        arming: Arming,
    },
}

/// The oldest request of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingRequest {
    pub qp: QpNumber,
    /// Counts the QP's requests from 1.
    pub ordinal: u64,
    /// This is the id that software gave the request, where it is known.
    pub wr_id: Option<u64>,
    pub operation: Operation,
    pub length: u32,
    pub destination: Gid,
    pub dest_qp: QpNumber,
    /// The QP has this many requests outstanding in all.
    pub outstanding: u32,
    pub obstacle: Obstacle,
}

/// Why a request has not completed, as far as its own card can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// It has had no ACK yet, or waits behind packets that have had none.
    NoAck,
    /// A packet on its path has been lost again and again.
    Loss,
    /// It is being sent again after an RNR NAK.
    Rnr,
    /// It has failed with RNR, and no other request of its QP has completed since. libfabric takes that
    /// failure for flow control, and posts the request again for ever.
    RnrFailure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arming {
    /// The CQ was made without a completion channel.
    NoEvents,
    Armed,
    Unarmed,
}

/// Identifies an item, and changes when the item makes progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mark {
    Request { qp: QpNumber, ordinal: u64, bytes_sent: u32 },
    RnrFailure { qp: QpNumber, completed: u64 },
    SendRing { qp: QpNumber, fetched: u64 },
    ReceiveRing { qp: QpNumber, fetched: u16 },
    Cq { cq: CqNumber, consumed: u16 },
}

/// What the report of a hang needs to know of a QP that has no work of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpSummary {
    pub number: QpNumber,
    pub transport: Transport,
    pub has_receives: bool,
}

impl Card {
    pub fn pending(&self, memory: &impl Memory) -> Vec<(Mark, Pending)> {
        let mut oldest = FxHashMap::<QpNumber, &Request>::default();
        for request in self.requester.requests.values() {
            let entry = oldest.entry(request.wqe_info.qp).or_insert(request);
            if request.sequence < entry.sequence {
                *entry = request;
            }
        }
        let mut pending = Vec::new();
        for (&number, qp) in self.qps.iter() {
            if let Some(request) = oldest.get(&number) {
                pending.extend(self.describe_outstanding(request));
            }
            if let Some((failure, completed)) = qp.latest_rnr_failure() {
                let request = self.describe(failure.wqe_info, failure.destination, Obstacle::RnrFailure);
                pending.extend(request.map(|it| (Mark::RnrFailure { qp: number, completed }, it)));
            }
            let send_ring = Mark::SendRing { qp: number, fetched: qp.requests_fetched() };
            if qp.state != QpState::Rts && qp.sends_posted(memory, number).is_ok_and(|posted| posted > 0) {
                pending.push((send_ring, Pending::NotReady { qp: number, state: qp.state }));
            } else if qp.has_unannounced_send(memory) {
                pending.push((send_ring, Pending::NoDoorbell { qp: number }));
            }
            if let Some((reason, fetched)) = qp.latest_drop() {
                let mark = Mark::ReceiveRing { qp: number, fetched };
                pending.push((mark, Pending::DroppedDatagram { qp: number, reason }));
            }
        }
        for (&number, cq) in self.cqs.iter() {
            if let (count @ 1.., consumed) = cq.unread(memory) {
                let arming = match (cq.config.interrupts, cq.is_armed()) {
                    (false, _) => Arming::NoEvents,
                    (true, true) => Arming::Armed,
                    (true, false) => Arming::Unarmed,
                };
                pending
                    .push((Mark::Cq { cq: number, consumed }, Pending::Unread { cq: number, count, arming }));
            }
        }
        pending
    }

    /// Returns the item for a QP whose library holds back requests that the card cannot see yet.
    pub fn pending_batch(&self, qp: QpNumber) -> Option<(Mark, Pending)> {
        let fetched = self.qps.get(&qp)?.requests_fetched();
        Some((Mark::SendRing { qp, fetched }, Pending::NoDoorbell { qp }))
    }

    pub fn qp_summaries(&self, memory: &impl Memory) -> impl Iterator<Item = QpSummary> {
        self.qps.iter().map(|(&number, qp)| QpSummary {
            number,
            transport: qp.config.transport,
            has_receives: qp.receives_posted(memory) > 0,
        })
    }

    /// Takes the CQEs so far for read, because software has polled in a way that may not ring the doorbell.
    pub fn assume_cq_read(&mut self, cq: CqNumber) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.assume_read();
        }
    }

    fn describe_outstanding(&self, request: &Request) -> Option<(Mark, Pending)> {
        let obstacle = if self.requester.unacked.keeps_losing(request.path) {
            Obstacle::Loss
        } else if request.rnr_retries > 0 {
            Obstacle::Rnr
        } else {
            Obstacle::NoAck
        };
        // A retry after RNR sends the last packet again, which is no progress.
        let bytes_sent = if request.rnr_retries > 0 { 0 } else { request.bytes_sent };
        let WqeInfo { qp, ordinal, .. } = request.wqe_info;
        let pending = self.describe(request.wqe_info, request.path.destination, obstacle)?;
        Some((Mark::Request { qp, ordinal, bytes_sent }, pending))
    }

    fn describe(&self, wqe_info: WqeInfo, destination: Gid, obstacle: Obstacle) -> Option<Pending> {
        let WqeInfo { qp, ordinal, length, to: dest_qp, opcode, wr_id, .. } = wqe_info;
        Some(Pending::Request(PendingRequest {
            qp,
            ordinal,
            wr_id,
            operation: Operation::from_repr(opcode)?,
            length,
            destination,
            dest_qp,
            outstanding: self.qps[&qp].outstanding,
            obstacle,
        }))
    }
}
