//! Turns what one card reports into counters, findings and captured packets, for processes and guests alike.

use softefa_device_model::abi::{Counter, Gid, Operation, QpNumber};
use softefa_device_model::error::{AccessError, FailedWr, Violation};
use softefa_device_model::platform::{Observer, TxPacket};

use super::Telemetry;
use super::counters::CardStats;
use super::findings::{FindingDetail, FindingKey, Relevance};

/// Whoever runs a card, and knows more of the software on it than the card does.
pub trait CardOwner {
    fn telemetry(&self) -> &Telemetry;

    /// Says whether a well-known library made the QP. Such a library recovers from some errors.
    fn is_stock_qp(&self, card: usize, qp: QpNumber) -> bool;

    /// Records a finding. `is_in_call` says that the calling thread has brought it about.
    fn record(
        &self,
        key: FindingKey<&'static str>,
        is_in_call: bool,
        describe: impl FnOnce() -> FindingDetail,
    );

    /// Lets the owner tell the user at once, and not only at the end of the run.
    fn on_violation(&self, _violation: &Violation) {}
}

/// The [`Observer`] of the card at the position `card` on its node.
pub struct CardObserver<'a, O> {
    pub owner: &'a O,
    pub card: usize,
}

impl<O: CardOwner> CardObserver<'_, O> {
    #[inline]
    fn stats(&self) -> &CardStats {
        self.owner.telemetry().card(self.card)
    }
}

impl<O: CardOwner> Observer for CardObserver<'_, O> {
    #[inline]
    fn count(&self, counter: Counter, amount: u64) {
        self.stats().count(counter, amount);
    }

    #[inline]
    fn served(&self, requester: Gid, operation: Operation, bytes: u32) {
        self.owner.telemetry().count_served(self.card, requester, operation, bytes);
    }

    #[inline]
    fn sent(&self, packet: &TxPacket) {
        self.owner.telemetry().capture(self.card, packet);
    }

    fn failed(&self, failure: FailedWr) {
        self.stats().count_failure(&failure);
        let key = FindingKey::of_failure(&failure, self.owner.is_stock_qp(self.card, failure.qp));
        self.owner.record(key, false, || FindingDetail::of_failure(self.card, &failure));
    }

    /// The finding is the requester's, but only this side knows where the MR was registered.
    fn denied_access(&self, error: AccessError) {
        let key = FindingKey { relevance: Relevance::TargetSide, ..FindingKey::of(error.kind()) };
        let detail = || FindingDetail { card: self.card, key: Some(error.key()), ..FindingDetail::default() };
        self.owner.record(key, false, detail);
    }

    fn warn(&self, violation: Violation) {
        tracing::info!("{violation}");
        let is_in_call = matches!(violation, Violation::EarlyAhDestruction { .. });
        let detail = || FindingDetail::of_violation(self.card, &violation);
        self.owner.record(FindingKey::of(violation.kind()), is_in_call, detail);
        self.owner.on_violation(&violation);
    }
}
