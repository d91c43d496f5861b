//! Turns what one card reports into counters, findings, captures and traces, for processes and guests alike.

use rustix::process::{Signal, getpid, kill_process};
use softefa_device_model::abi::{Counter, Gid, Key, Operation, QpNumber};
use softefa_device_model::error::{AccessError, FailedWr, FindingKind, Nak, Violation, WcError, WrKind};
use softefa_device_model::platform::{Ack, CardEvent, Condition, FetchedRequest, Header, Observer, TxPacket};

use super::Telemetry;
use super::causes::Blockage;
use super::counters::CardStats;
use super::findings::{CallKind, FindingDetail, FindingKey, Relevance, fingerprint};
use super::recorder::Flow;
use super::trace::{Tracer, What};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QpMaker {
    Program,
    /// A well-known library recovers from some errors, and its `wr_id`s mean nothing to the program.
    Library,
    Unknown,
}

/// Whoever runs a card, and knows more of the software on it than the card does.
pub trait CardOwner {
    fn telemetry(&self) -> &Telemetry;

    fn qp_maker(&self, qp: QpNumber) -> QpMaker;

    /// Returns the fingerprint of the site at which an MR was registered, or zero.
    fn site_of(&self, _mr: Key) -> u64 {
        0
    }

    /// Says whether the calling thread is in the call that has posted this request.
    fn is_posting(&self, _qp: QpNumber, _ordinal: u64) -> bool {
        false
    }

    /// Returns the fingerprint of the place from which the program has called, or zero. It tells the tracer of
    /// each new one.
    fn traced_site(&self, _tracer: &Tracer, _call_kind: CallKind) -> u64 {
        0
    }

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
    owner: &'a O,
    card: usize,
    stats: &'a CardStats,
}

impl<'a, O: CardOwner> CardObserver<'a, O> {
    #[inline(always)]
    pub fn new(owner: &'a O, card: usize) -> Self {
        Self { owner, card, stats: owner.telemetry().card(card) }
    }

    #[cold]
    fn trace(&self, event: CardEvent) {
        let Some(tracer) = self.owner.telemetry().tracer() else { return };
        let site = match event {
            CardEvent::Fetched(_) => self.owner.traced_site(tracer, CallKind::Posted),
            CardEvent::Command { .. } => self.owner.traced_site(tracer, CallKind::Called),
            _ => 0,
        };
        tracer.record(What::OnCard { card: self.card, event, site });
    }

    /// Counts a request for the rules, and ends the process if one says that this is its last.
    #[cold]
    fn count_for_rules(&self, event: CardEvent) {
        let (CardEvent::Fetched(FetchedRequest { operation: Some(operation), .. })
        | CardEvent::Served { operation, .. }) = event
        else {
            return;
        };
        let (telemetry, card) = (self.owner.telemetry(), self.card);
        if let Some(rule) =
            telemetry.process.rules.count_request((&telemetry.card_info(card).node, card), operation)
        {
            let message = format!("the rule `{rule}` killed it at a {operation}");
            let key = FindingKey { topic: "kill", ..FindingKey::of(FindingKind::InjectedFault) };
            self.owner.record(key, false, || FindingDetail { message, card, ..FindingDetail::default() });
            telemetry.finish_capture();
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }

    fn key_of_failure(&self, failure: &FailedWr, maker: QpMaker) -> FindingKey<&'static str> {
        use FindingKind::*;
        let kind = failure.cause.kind();
        let relevance = match kind {
            Flushed if failure.cause == WcError::QpDestroyed && maker == QpMaker::Program => {
                Relevance::OnFailure
            }
            Flushed => Relevance::Routine,
            ReceiverNotReady | NoSuchQp | WrongQkey | PeerFailed if maker != QpMaker::Program => {
                Relevance::OnFailure
            }
            _ => Relevance::Always,
        };
        let (site, object) = match failure.cause {
            _ if relevance != Relevance::Always || matches!(kind, ReceiverNotReady | InjectedFault) => (0, 0),
            WcError::Access(error) => (self.owner.site_of(error.key()), object_of(error)),
            WcError::Rejected(Nak::Access(error)) => (0, object_of(error)),
            WcError::Unreachable | WcError::Unresponsive => (0, fingerprint((self.card, failure.peer))),
            _ => (0, failure.qp.0.into()),
        };
        let topic = if matches!(failure.cause, WcError::Rejected(_)) { FindingKey::REMOTE } else { "" };
        FindingKey { kind, relevance, topic, site, object }
    }

    fn describe_failure(&self, failure: &FailedWr, maker: QpMaker) -> FindingDetail {
        let blockage = match (failure.cause, failure.peer) {
            (WcError::Unreachable | WcError::Unresponsive, Some(peer)) => {
                let operation =
                    if let WrKind::Request { operation, .. } = failure.subject { operation } else { None };
                self.owner.telemetry().blockage(self.card, peer, operation)
            }
            _ => None,
        };
        let (fix, rule) = match blockage {
            Some(Blockage { fix, rule }) => (Some(fix), rule),
            None => (failure.fix(maker == QpMaker::Library), None),
        };
        FindingDetail {
            message: failure.to_string(),
            fix,
            card: self.card,
            qp: Some(failure.qp.0),
            wr_id: match failure.subject {
                WrKind::Request { name, .. } => name.wr_id,
                WrKind::Receive => None,
            },
            peer: failure.peer,
            key: match failure.cause {
                WcError::Access(error) | WcError::Rejected(Nak::Access(error)) => Some(error.key()),
                _ => None,
            },
            rule,
            sites: Vec::new(),
        }
    }

    fn key_of_violation(&self, violation: &Violation) -> FindingKey<&'static str> {
        let kind = violation.kind();
        let object = match violation {
            Violation::Refused(opcode, _) | Violation::PassedOn(opcode, _) => {
                let site = *opcode as u64;
                let object = fingerprint(violation.to_string());
                return FindingKey { topic: violation.into(), site, object, ..FindingKey::of(kind) };
            }
            Violation::LeftOnCard(origin) | Violation::UnmappedInUse { origin, .. } => {
                return FindingKey {
                    topic: violation.into(),
                    site: origin.opcode as u64,
                    ..FindingKey::of(kind)
                };
            }
            Violation::CqOverflow { cq, .. } => fingerprint((self.card, cq)),
            _ => violation.key().map_or(0, fingerprint),
        };
        let site = violation.key().map_or(0, |mr| self.owner.site_of(mr));
        let relevance = if violation.is_hazard() { Relevance::OnFailure } else { Relevance::Always };
        FindingKey { relevance, topic: violation.into(), site, object, ..FindingKey::of(kind) }
    }

    fn describe_violation(&self, violation: &Violation) -> FindingDetail {
        FindingDetail {
            message: violation.to_string(),
            fix: match violation {
                Violation::OverlongBatch { limit, .. } => Some(format!(
                    "ring the doorbell after every {limit} WQEs, which is max_batch in efadv_query_qp_wqs"
                )),
                Violation::PassedOn(_, error) => self.owner.telemetry().fix_for_refusal(self.card, error),
                _ => None,
            },
            card: self.card,
            wr_id: match violation {
                Violation::BufferChanged { request, .. } => request.wr_id,
                _ => None,
            },
            key: violation.key(),
            ..FindingDetail::default()
        }
    }
}

/// Two buffers that miss one MR are two mistakes.
fn object_of(error: AccessError) -> u64 {
    match error {
        AccessError::OutOfBounds { key, address, length, .. } => fingerprint((key, address, length)),
        _ => fingerprint(error.key()),
    }
}

impl<O: CardOwner> Observer for CardObserver<'_, O> {
    #[inline(always)]
    fn condition(&self) -> Condition {
        let telemetry = self.owner.telemetry();
        if telemetry.process.rules.watches_requests() {
            telemetry.process.rules.condition((&telemetry.card_info(self.card).node, self.card))
        } else {
            Condition::Working
        }
    }

    #[inline]
    fn count(&self, counter: Counter, amount: u64) {
        self.stats.count(counter, amount);
    }

    #[inline(always)]
    fn served(&self, requester: Gid, operation: Operation, bytes: u32) {
        self.owner.telemetry().count_served(self.card, requester, operation, bytes);
    }

    #[inline]
    fn sent(&self, packet: &TxPacket) {
        self.owner.telemetry().capture(self.card, packet);
    }

    #[inline]
    fn acknowledged(&self, header: &Header, ack: Ack) {
        self.owner.telemetry().capture_ack(self.card, header, ack);
    }

    #[inline(always)]
    fn note(&self, event: impl FnOnce() -> CardEvent) {
        let process = &self.owner.telemetry().process;
        if process.traces_events | process.rules.watches_requests() {
            let event = event();
            if process.traces_events {
                self.trace(event);
            }
            self.count_for_rules(event);
        }
    }

    #[inline]
    fn succeeded(&self, qp: QpNumber, to: QpNumber) {
        self.owner.telemetry().count_success(Flow { from: qp, to });
    }

    fn failed(&self, mut failure: FailedWr) {
        let maker = self.owner.qp_maker(failure.qp);
        if let (WrKind::Request { name, .. }, QpMaker::Library) = (&mut failure.subject, maker) {
            name.wr_id = None;
        }
        self.stats.count_failure(&failure);
        let key = self.key_of_failure(&failure, maker);
        let describe = || self.describe_failure(&failure, maker);
        match failure.subject {
            WrKind::Request { to, .. } if key.kind == FindingKind::ReceiverNotReady => {
                self.owner.telemetry().record_stall(key, Flow { from: failure.qp, to }, describe);
            }
            // The other errors come with a NAK, and the thread that hears of them is a matter of chance.
            WrKind::Request { name, .. }
                if maker == QpMaker::Program
                    && !matches!(failure.cause, WcError::Rejected(_) | WcError::Injected(_)) =>
            {
                self.owner.record(key, self.owner.is_posting(failure.qp, name.ordinal), describe);
            }
            _ => self.owner.record(key, false, describe),
        }
    }

    /// The finding is the requester's, but only this side knows where the MR was registered.
    fn denied_access(&self, error: AccessError) {
        let key = FindingKey {
            relevance: Relevance::TargetSide,
            site: self.owner.site_of(error.key()),
            object: fingerprint(error.key()),
            ..FindingKey::of(error.kind())
        };
        let detail = || FindingDetail { card: self.card, key: Some(error.key()), ..FindingDetail::default() };
        self.owner.record(key, false, detail);
    }

    fn warn(&self, mut violation: Violation) {
        if let Violation::BufferChanged { qp, request, .. } = &mut violation
            && self.owner.qp_maker(*qp) == QpMaker::Library
        {
            request.wr_id = None;
        }
        tracing::info!("{violation}");
        let is_in_call = matches!(violation, Violation::EarlyAhDestruction { .. });
        self.owner
            .record(self.key_of_violation(&violation), is_in_call, || self.describe_violation(&violation));
        if !violation.is_hazard() {
            self.owner.on_violation(&violation);
        }
    }
}
