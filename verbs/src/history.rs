//! Turns what went wrong into findings, with what is remembered of the objects concerned.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use softefa_device_model::{AccessError, Failure, FindingKind, Key, Mistake, QpNumber};
use softefa_fabric::{Deed, Group, Ledger, Note, Relevance};

use crate::Error;
use crate::trace::Trace;

thread_local! {
    /// Tells a hook whether a verb was refused here, or by the library alone.
    pub(crate) static HAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct History {
    ledger: Arc<Ledger>,
    regions: FxHashMap<Key, Vec<(Deed, Trace)>>,
    /// Those of `regions` that are gone, the oldest first.
    deregistered: VecDeque<Key>,
    /// By card: those that a well-known library made.
    stock_qps: FxHashSet<(usize, QpNumber)>,
}

impl History {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        let (regions, deregistered, stock_qps) = Default::default();
        Self { ledger, regions, deregistered, stock_qps }
    }

    pub fn registered(&mut self, key: Key) {
        self.regions.insert(key, vec![(Deed::Registered, Trace::here())]);
    }

    pub fn deregistering(&mut self, key: Key) {
        self.regions.entry(key).or_default().push((Deed::Deregistered, Trace::here()));
        self.deregistered.push_back(key);
        if self.deregistered.len() > Key::REMEMBERED
            && let Some(oldest) = self.deregistered.pop_front()
            // The key may be in use again.
            && self.regions.get(&oldest).is_some_and(|deeds| deeds.len() > 1)
        {
            self.regions.remove(&oldest);
        }
    }

    pub fn made_qp(&mut self, card: usize, qp: QpNumber) {
        match Trace::here().is_from_stock_library() {
            true => self.stock_qps.insert((card, qp)),
            false => self.stock_qps.remove(&(card, qp)),
        };
    }

    /// `is_in_call` if the calling thread has brought it about.
    pub fn record(&self, group: Group<&'static str>, is_in_call: bool, describe: impl FnOnce() -> Note) {
        self.ledger.record(group, || {
            let mut note = describe();
            let deeds = note.key.and_then(|key| self.regions.get(&key)).into_iter().flatten();
            note.sites.extend(deeds.map(|(deed, trace)| trace.site(*deed)));
            note.sites.extend(is_in_call.then(|| Trace::here().site(Deed::Called)));
            note
        });
    }

    pub fn failed(&self, card: usize, failure: &Failure) {
        let group = Group::of_failure(failure, self.stock_qps.contains(&(card, failure.qp)));
        self.record(group, false, || Note::of_failure(card, failure));
    }

    /// A peer's request was turned away. The finding is the peer's, and the region's sites are here.
    pub fn witnessed(&self, card: usize, error: AccessError) {
        let group = Group { relevance: Relevance::Witness, ..Group::of(error.kind()) };
        self.record(group, false, || Note { card, key: Some(error.key()), ..Note::default() });
    }

    pub fn mistaken(&self, card: usize, mistake: &Mistake) {
        let is_in_call = matches!(mistake, Mistake::EarlyAhDestruction { .. });
        self.record(Group::of(mistake.kind()), is_in_call, || Note::of_mistake(card, mistake));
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
        // libibverbs itself tries the newest methods first.
        let relevance = match error {
            Error::UnknownToAbi(_) => Relevance::Routine,
            // So it learns whether there are ioctls at all. No verb is behind that.
            Error::ShortBuffers => return,
            _ if may_be_probe && Trace::here().is_from_stock_library() => Relevance::Routine,
            Error::QueueFull => Relevance::OnFailure,
            _ => Relevance::Always,
        };
        let message = || format!("{verb} was refused with {}: {error}", error.errno_name());
        tracing::info!("{}", message());
        self.record(Group { kind, relevance, topic: verb }, true, || Note {
            message: message(),
            card,
            ..Note::default()
        });
    }
}
