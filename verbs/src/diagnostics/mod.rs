//! Turns what went wrong into findings, with what is remembered of the objects concerned.

pub(crate) mod backtrace;
pub(crate) mod crash;
pub(crate) mod libefa;
mod mr_history;
mod post;
pub(crate) mod python;
mod traced_sites;

use std::cell::{Cell, RefCell};
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::{Key, QpNumber};
use softefa_device_model::error::{AdminError, FindingKind};
use softefa_fabric::telemetry::trace::{Detail, Tracer, What};
use softefa_fabric::telemetry::{
    CallKind, CardOwner, FindingDetail, FindingKey, QpMaker, Relevance, Telemetry, fingerprint,
};

use self::backtrace::Backtrace;
pub(crate) use self::mr_history::MrHistory;
use self::post::Post;
use self::traced_sites::TracedSites;
use crate::Error;

thread_local! {
    /// Tells a hook whether a verb was refused here, or by the library alone.
    pub(crate) static HAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Diagnostics {
    telemetry: Arc<Telemetry>,
    pub mr_history: Arc<MrHistory>,
    /// Holds the card and the maker of each QP. No two cards of a node have the same QP numbers.
    qps: FxHashMap<QpNumber, (usize, QpMaker)>,
    pub post: Post,
    traced_sites: RefCell<TracedSites>,
}

impl Diagnostics {
    pub fn new(telemetry: Arc<Telemetry>, mr_history: Arc<MrHistory>) -> Self {
        let (qps, post, traced_sites) = Default::default();
        Self { telemetry, mr_history, qps, post, traced_sites }
    }

    pub fn card_of(&self, qp: QpNumber) -> Option<usize> {
        self.qps.get(&qp).map(|&(card, _)| card)
    }

    pub fn made_qp(&mut self, card: usize, qp: QpNumber) {
        let maker =
            if Backtrace::here().is_from_stock_library() { QpMaker::Library } else { QpMaker::Program };
        self.qps.insert(qp, (card, maker));
    }

    /// Notes a call that posts receives, and returns how long the rules hold it up.
    pub fn posting_receives(&self, qp: QpNumber) -> Option<Duration> {
        let card = self.card_of(qp)?;
        if let Some(tracer) = self.telemetry.tracer().filter(|it| it.detail == Detail::Sites) {
            tracer.record(What::PostingReceives { card, site: self.traced_site(tracer, CallKind::Posted) });
        }
        Some(self.telemetry.receive_delay(card))
    }

    pub fn key_for_mr(&self, kind: FindingKind, mr: Key) -> FindingKey<&'static str> {
        FindingKey { site: self.site_of(mr), object: fingerprint(mr), ..FindingKey::of(kind) }
    }

    pub fn refused(&self, card: usize, verb: &'static str, error: &Error) {
        HAS_REFUSED.set(true);
        // That is how libibverbs learns whether there are ioctls at all. No verb is behind it.
        if matches!(error, Error::ShortBuffers) {
            return;
        }
        let (kind, trace) = (error.kind(), Backtrace::here());
        let may_be_expected = matches!(
            kind,
            FindingKind::Unsupported
                | FindingKind::InvalidArgument
                | FindingKind::UnpinnableMemory
                | FindingKind::ObjectInUse
        );
        let relevance = match error {
            // libibverbs itself tries the newest methods first.
            Error::UnknownToAbi(_) => Relevance::Routine,
            _ if !may_be_expected || !trace.is_from_stock_library() => Relevance::Always,
            // libfabric frees its PDs at exit, whatever the program has left in them.
            _ if kind == FindingKind::ObjectInUse => Relevance::Routine,
            // The library may copy the buffer instead, or hand the error to the program.
            _ if error.is_about_host_memory() => Relevance::OnFailure,
            _ => Relevance::Probe,
        };
        let (site, object) = (trace.fingerprint(), fingerprint(discriminant(error)));
        let key = FindingKey { kind, relevance, topic: verb, site, object };
        // The hub's reason must be taken now, or it could be mistaken for that of a later refusal.
        let fix = match error {
            Error::Card(error) => self.telemetry.fix_for_refusal(card, error),
            _ => error.fix(),
        };
        let instance = match (error, &self.telemetry.card_info(card).instance) {
            (Error::Card(AdminError::Unsupported(_)), Some(instance)) => format!(" on {instance}"),
            _ => String::new(),
        };
        let message = format!("{verb} was refused with {}: {error}{instance}", error.errno_name());
        tracing::info!("{message}");
        self.telemetry.record(key, || FindingDetail {
            message,
            fix,
            card,
            sites: vec![trace.site(CallKind::Called)],
            ..FindingDetail::default()
        });
    }

    /// A full queue is ordinary flow control, so only the first refusal of each QP unwinds the stack.
    pub fn refused_post(&self, qp: QpNumber, verb: &'static str, error: &Error) {
        let Some(&(card, maker)) = self.qps.get(&qp) else { return };
        if !matches!(error, Error::QueueFull) {
            return self.refused(card, verb, error);
        }
        let relevance = if maker == QpMaker::Library { Relevance::Routine } else { Relevance::OnFailure };
        let key = FindingKey { relevance, topic: verb, object: qp.0.into(), ..FindingKey::of(error.kind()) };
        let message = || format!("{verb} on {qp} was refused with {}: {error}", error.errno_name());
        tracing::info!("{}", message());
        self.telemetry.record(key, || FindingDetail {
            message: message(),
            card,
            qp: Some(qp.0),
            sites: vec![Backtrace::here().site(CallKind::Called)],
            ..FindingDetail::default()
        });
    }
}

impl CardOwner for Diagnostics {
    #[inline]
    fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    fn qp_maker(&self, qp: QpNumber) -> QpMaker {
        self.qps.get(&qp).map_or(QpMaker::Unknown, |&(_, maker)| maker)
    }

    fn site_of(&self, mr: Key) -> u64 {
        self.mr_history.site_of(mr)
    }

    fn traced_site(&self, tracer: &Tracer, call_kind: CallKind) -> u64 {
        self.traced_sites.borrow_mut().here(tracer, call_kind)
    }

    fn is_posting(&self, qp: QpNumber, ordinal: u64) -> bool {
        self.post.has(qp, ordinal)
    }

    fn record(
        &self,
        mut key: FindingKey<&'static str>,
        is_in_call: bool,
        describe: impl FnOnce() -> FindingDetail,
    ) {
        let trace = is_in_call.then(Backtrace::here);
        if let Some(trace) = &trace {
            key.site = fingerprint((key.site, trace.fingerprint()));
        }
        self.telemetry.record(key, || {
            let mut detail = describe();
            let call_kind = if detail.qp.is_some() { CallKind::Posted } else { CallKind::Called };
            detail.sites.extend(detail.key.into_iter().flat_map(|key| self.mr_history.sites(key)));
            detail.sites.extend(trace.map(|trace| trace.site(call_kind)));
            detail
        });
    }
}
