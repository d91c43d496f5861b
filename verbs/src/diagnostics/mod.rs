//! Turns what went wrong into findings, with what is remembered of the objects concerned.

pub(crate) mod backtrace;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use softefa_device_model::abi::{Key, QpNumber};
use softefa_device_model::error::FindingKind;
use softefa_fabric::telemetry::{CallKind, CardOwner, FindingDetail, FindingKey, Relevance, Telemetry};

use self::backtrace::Backtrace;
use crate::Error;

thread_local! {
    /// Tells a hook whether a verb was refused here, or by the library alone.
    pub(crate) static HAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Diagnostics {
    telemetry: Arc<Telemetry>,
    /// Records where each MR was registered and deregistered.
    mr_calls: FxHashMap<Key, Vec<(CallKind, Backtrace)>>,
    /// Lists the keys in `mr_calls` whose MRs are gone, the oldest first.
    deregistered: VecDeque<Key>,
    /// Holds the card and number of each QP that a well-known library made.
    stock_qps: FxHashSet<(usize, QpNumber)>,
}

impl Diagnostics {
    pub fn new(telemetry: Arc<Telemetry>) -> Self {
        Self {
            telemetry,
            mr_calls: FxHashMap::default(),
            deregistered: VecDeque::new(),
            stock_qps: FxHashSet::default(),
        }
    }

    pub fn registered(&mut self, key: Key) {
        self.mr_calls.insert(key, vec![(CallKind::Registered, Backtrace::here())]);
    }

    pub fn deregistering(&mut self, key: Key) {
        self.mr_calls.entry(key).or_default().push((CallKind::Deregistered, Backtrace::here()));
        self.deregistered.push_back(key);
        if self.deregistered.len() > Key::REMEMBERED
            && let Some(oldest) = self.deregistered.pop_front()
            // The key may be in use again.
            && self.mr_calls.get(&oldest).is_some_and(|calls| calls.len() > 1)
        {
            self.mr_calls.remove(&oldest);
        }
    }

    pub fn made_qp(&mut self, card: usize, qp: QpNumber) {
        if Backtrace::here().is_from_stock_library() {
            self.stock_qps.insert((card, qp));
        } else {
            self.stock_qps.remove(&(card, qp));
        }
    }

    pub fn refused(&self, card: usize, verb: &'static str, error: &Error) {
        HAS_REFUSED.set(true);
        let kind = error.kind();
        let may_be_probe = matches!(
            kind,
            FindingKind::Unsupported
                | FindingKind::InvalidArgument
                | FindingKind::UnpinnableMemory
                | FindingKind::QueueFull
        );
        let relevance = match error {
            // libibverbs itself tries the newest methods first.
            Error::UnknownToAbi(_) => Relevance::Routine,
            // That is how libibverbs learns whether there are ioctls at all. No verb is behind it.
            Error::ShortBuffers => return,
            _ if may_be_probe && Backtrace::here().is_from_stock_library() => Relevance::Routine,
            Error::QueueFull => Relevance::OnFailure,
            _ => Relevance::Always,
        };
        let message = || format!("{verb} was refused with {}: {error}", error.errno_name());
        tracing::info!("{}", message());
        self.record(FindingKey { kind, relevance, topic: verb }, true, || FindingDetail {
            message: message(),
            card,
            ..FindingDetail::default()
        });
    }
}

impl CardOwner for Diagnostics {
    #[inline]
    fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    fn is_stock_qp(&self, card: usize, qp: QpNumber) -> bool {
        self.stock_qps.contains(&(card, qp))
    }

    fn record(
        &self,
        key: FindingKey<&'static str>,
        is_in_call: bool,
        describe: impl FnOnce() -> FindingDetail,
    ) {
        self.telemetry.record(key, || {
            let mut detail = describe();
            let calls = detail.key.and_then(|key| self.mr_calls.get(&key)).into_iter().flatten();
            detail.sites.extend(calls.map(|(call_kind, trace)| trace.site(*call_kind)));
            if is_in_call {
                detail.sites.push(Backtrace::here().site(CallKind::Called));
            }
            detail
        });
    }
}
