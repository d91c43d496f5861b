//! Where the card reports what it does: counters, findings and captures.

use super::{Header, SharedBytes};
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

/// Hears of everything that happens on one card, and has no say in it.
pub trait Observer {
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
