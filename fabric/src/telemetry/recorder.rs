//! Chooses the entry of the log in which a finding is counted. Each site and each object gets its own, up to
//! a bound. Only a new entry is described, so a finding that recurs costs little.

use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::QpNumber;
use softefa_device_model::error::FindingKind;
use softefa_os::clock;

use super::findings::{FindingDetail, FindingKey, Relevance};
use super::log::{FindingLog, MAX_ENTRIES};

/// A site has entries for this many objects. The last counts all further objects too.
pub const MAX_OBJECTS_OF_SITE: usize = 4;
const MAX_ENTRIES_OF_TOPIC: usize = 32;
/// RNR errors beyond this many flows are counted, but not watched for recovery.
const MAX_STALLED_FLOWS: usize = 4096;
/// An RNR error whose example has recovered gets a new one at once, while it is no more frequent than this.
const FEW_RECURRENCES: u64 = 64;
/// After that, it gets one in this many nanoseconds at most.
const EXAMPLE_INTERVAL: u64 = 100_000_000;

/// The requests from one QP to another. QP numbers differ between cards.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Flow {
    pub from: QpNumber,
    pub to: QpNumber,
}

struct Known {
    site: u64,
    object: u64,
    index: usize,
}

#[derive(Default)]
pub(super) struct Recorder {
    topics: FxHashMap<(FindingKind, Relevance, &'static str), Vec<Known>>,
    entries_used: usize,
    /// Maps each flow in which nothing has succeeded since an RNR error to the entry of that error.
    stalled_flows: FxHashMap<Flow, usize>,
    /// Maps the entry of an RNR error to the flow that it describes, and to the time of the description.
    examples: FxHashMap<usize, (Flow, u64)>,
}

impl Recorder {
    /// Returns the finding's entry and, if that is new, the key under which to describe it.
    fn place(&mut self, key: &FindingKey<&'static str>) -> Option<(usize, Option<FindingKey<&'static str>>)> {
        let known = self.topics.entry((key.kind, key.relevance, key.topic)).or_default();
        let of_site = || known.iter().filter(|it| it.site == key.site);
        if let Some(same) = of_site().find(|it| it.object == key.object) {
            return Some((same.index, None));
        }
        let objects = of_site().count();
        // Half of the log is kept for the first finding of each topic.
        let is_full = objects == MAX_OBJECTS_OF_SITE
            || known.len() == MAX_ENTRIES_OF_TOPIC
            || self.entries_used >= MAX_ENTRIES / 2;
        if is_full && let Some(nearest) = of_site().next_back().or(known.last()) {
            return Some((nearest.index, None));
        }
        let index = Some(self.entries_used).filter(|&index| index < MAX_ENTRIES)?;
        self.entries_used += 1;
        known.push(Known { site: key.site, object: key.object, index });
        Some((index, Some(FindingKey { object: objects as u64, ..key.clone() })))
    }

    pub fn record(
        &mut self,
        log: &FindingLog,
        key: &FindingKey<&'static str>,
        describe: impl FnOnce() -> FindingDetail,
    ) {
        let Some((index, new_key)) = self.place(key) else { return };
        let now = clock::now();
        if let Some(new_key) = new_key {
            log.describe(index, &new_key, describe(), now);
        }
        log.count(index, now);
    }

    /// Records an RNR error, whose key has no site and no object. Libraries recover from most, so the entry
    /// is described anew when that keeps its example among those that are still stalled.
    pub fn record_stall(
        &mut self,
        log: &FindingLog,
        key: &FindingKey<&'static str>,
        flow: Flow,
        describe: impl FnOnce() -> FindingDetail,
    ) {
        let Some((index, _)) = self.place(key) else { return };
        let now = clock::now();
        let count = log.count(index, now);
        let needs_example = self.examples.get(&index).is_none_or(|(example, described_at)| {
            (count <= FEW_RECURRENCES || now - described_at >= EXAMPLE_INTERVAL)
                && !self.stalled_flows.contains_key(example)
        });
        if needs_example {
            log.describe(index, key, describe(), now);
            self.examples.insert(index, (flow, now));
        }
        if self.stalled_flows.len() < MAX_STALLED_FLOWS && !self.stalled_flows.contains_key(&flow) {
            self.stalled_flows.insert(flow, index);
            log.stalled_flows(index).fetch_add(1, Relaxed);
        }
    }

    /// Notes that a request has succeeded, and says whether any flow is still stalled.
    pub fn recover(&mut self, log: &FindingLog, flow: Flow) -> bool {
        if let Some(index) = self.stalled_flows.remove(&flow) {
            log.stalled_flows(index).fetch_sub(1, Relaxed);
        }
        !self.stalled_flows.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry_of(recorder: &mut Recorder, kind: FindingKind, site: u64, object: u64) -> usize {
        recorder.place(&FindingKey { site, object, ..FindingKey::of(kind) }).unwrap().0
    }

    #[test]
    fn a_loop_over_objects_leaves_room_for_another_site() {
        let mut recorder = Recorder::default();
        let last = (0..10_000).map(|object| entry_of(&mut recorder, FindingKind::StaleKey, 1, object)).max();
        assert_eq!(last, Some(MAX_OBJECTS_OF_SITE - 1));
        assert_eq!(entry_of(&mut recorder, FindingKind::StaleKey, 2, 0), MAX_OBJECTS_OF_SITE);
    }

    #[test]
    fn many_sites_leave_room_for_another_kind() {
        let mut recorder = Recorder::default();
        let last = (0..10_000).map(|site| entry_of(&mut recorder, FindingKind::StaleKey, site, 0)).max();
        assert_eq!(last, Some(MAX_ENTRIES_OF_TOPIC - 1));
        assert_eq!(entry_of(&mut recorder, FindingKind::CqOverflow, 0, 0), MAX_ENTRIES_OF_TOPIC);
    }
}
