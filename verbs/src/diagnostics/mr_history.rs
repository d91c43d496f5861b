//! Where each of a process's MRs was registered and deregistered.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Instant;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::Key;
use softefa_device_model::error::AccessError;
use softefa_fabric::telemetry::{CallKind, CallSite};
use softefa_os::sync::locked;

use super::backtrace::Backtrace;

struct Record {
    card: usize,
    registered: Backtrace,
    deregistered: Option<Box<(Backtrace, Instant)>>,
}

#[derive(Default)]
struct Records {
    by_key: FxHashMap<Key, Record>,
    /// Lists the keys whose MRs are gone, the oldest first.
    deregistered: VecDeque<Key>,
}

/// Only commands and failures use it, so one lock serves all engines.
#[derive(Default)]
pub(crate) struct MrHistory(Mutex<Records>);

impl MrHistory {
    pub fn registered(&self, card: usize, key: Key) {
        let record = Record { card, registered: Backtrace::here(), deregistered: None };
        locked(&self.0).by_key.insert(key, record);
    }

    /// Takes back [`Self::deregistering`], when the command has failed.
    pub fn kept(&self, key: Key) {
        locked(&self.0).by_key.entry(key).and_modify(|record| record.deregistered = None);
    }

    pub fn deregistering(&self, key: Key) {
        let call = Box::new((Backtrace::here(), Instant::now()));
        let Records { by_key, deregistered } = &mut *locked(&self.0);
        by_key.entry(key).and_modify(|record| record.deregistered = Some(call));
        deregistered.push_back(key);
        if deregistered.len() > Key::REMEMBERED
            && let Some(oldest) = deregistered.pop_front()
            // The key may be in use again.
            && by_key.get(&oldest).is_some_and(|record| record.deregistered.is_some())
        {
            by_key.remove(&oldest);
        }
    }

    /// Says what is wrong with a key that one engine's part of `card` does not have.
    pub fn explain(&self, card: usize, key: Key) -> Option<AccessError> {
        let records = locked(&self.0);
        Some(match records.by_key.get(&key).filter(|record| record.card == card)?.deregistered.as_deref() {
            Some((_, at)) => AccessError::Deregistered { key, ago: at.elapsed() },
            None => AccessError::ForeignKey(key),
        })
    }

    /// Returns the fingerprint of the site at which an MR was registered, or zero.
    pub(super) fn site_of(&self, key: Key) -> u64 {
        locked(&self.0).by_key.get(&key).map_or(0, |record| record.registered.fingerprint())
    }

    pub(super) fn sites(&self, key: Key) -> Vec<CallSite> {
        let records = locked(&self.0);
        let Some(Record { registered, deregistered, .. }) = records.by_key.get(&key) else {
            return Vec::new();
        };
        let deregistered = deregistered.as_deref().map(|(trace, _)| trace.site(CallKind::Deregistered));
        [registered.site(CallKind::Registered)].into_iter().chain(deregistered).collect()
    }
}
