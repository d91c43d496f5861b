//! Where the card reports what it does: counters, findings, captures and traces.

use serde::{Deserialize, Serialize};

use super::{Ack, Header, SharedBytes};
use crate::abi::admin::Opcode;
use crate::abi::{Counter, Gid, Operation, QpNumber};
use crate::error::{AccessError, FailedWr, Violation};

/// A packet that leaves a card.
pub struct TxPacket<'a> {
    /// The response to a read has the header of the read.
    pub header: &'a Header,
    pub to: Gid,
    pub is_response: bool,
    pub length: usize,
    /// This is empty if the packet will not arrive, since it was then never filled.
    pub payload: &'a SharedBytes,
}

/// What a trace shows of a card. An `ordinal` counts the requests of a QP from 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CardEvent {
    Fetched(FetchedRequest),
    Retransmitted {
        qp: QpNumber,
        ordinal: u64,
        offset: u32,
    },
    Completed {
        qp: QpNumber,
        ordinal: u64,
        vendor_err: u8,
    },
    /// A peer's whole request has taken effect. Only the low byte of its ordinal has come with it.
    Served {
        qp: QpNumber,
        source: Gid,
        source_qp: QpNumber,
        ordinal: u8,
        operation: Operation,
        length: u32,
    },
    Command {
        opcode: Opcode,
        has_failed: bool,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FetchedRequest {
    pub qp: QpNumber,
    pub ordinal: u64,
    pub wr_id: Option<u64>,
    /// This is `None` for an opcode that moves no data.
    pub operation: Option<Operation>,
    pub length: u32,
    pub peer: Option<Gid>,
    pub peer_qp: QpNumber,
    pub is_datagram: bool,
    /// The request needs a receive, and its QP does not wait for one for ever.
    pub may_get_rnr: bool,
}

/// Hears of everything that happens on one card, and says whether a fault rule has silenced it.
pub trait Observer {
    /// Returns what the fault rules have made of the card. They go by what the observer has seen.
    #[inline(always)]
    fn condition(&self) -> super::Condition {
        super::Condition::Working
    }

    fn count(&self, counter: Counter, amount: u64);
    /// A whole operation of the card `requester` has taken effect on this card.
    fn served(&self, requester: Gid, operation: Operation, bytes: u32);
    /// The card calls this once for each packet that `tx_pkts` counts.
    fn sent(&self, packet: &TxPacket);
    /// A request of `qp` for the QP `to` is about to complete without an error.
    fn succeeded(&self, _qp: QpNumber, _to: QpNumber) {}
    /// A work request is about to complete in error.
    fn failed(&self, failure: FailedWr);
    /// The card is about to refuse a peer's RDMA read or write.
    fn denied_access(&self, error: AccessError);
    /// Software has broken the card's protocol.
    fn warn(&self, violation: Violation);
    /// The card is about to answer a packet that has this header.
    fn acknowledged(&self, _header: &Header, _ack: Ack) {}
    /// An observer calls `event` only if it has a use for it.
    fn note(&self, _event: impl FnOnce() -> CardEvent) {}

    #[inline]
    fn count_sent(&self, packet: &TxPacket) {
        self.count(Counter::TxPkts, 1);
        self.count(Counter::TxBytes, packet.length as u64);
        self.sent(packet);
    }

    #[inline]
    fn count_received(&self, payload_length: usize) {
        self.count(Counter::RxPkts, 1);
        self.count(Counter::RxBytes, payload_length as u64);
    }
}
