//! A process's findings in shared memory. They are written there before the program hears of the error, so
//! they survive its abort.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use az::SaturatingAs;
use softefa_device_model::error::{FindingKind, Severity};
use softefa_os::clock;
use zerocopy::FromBytes;

use super::count::Count;
use super::findings::{Aftermath, Finding, FindingDetail, FindingKey, Relevance};
use crate::topology::{MAX_PORTS, PortIndex, ProcessInfo};

/// Half of this is more than the number of kinds, with the few topics that each has.
pub(super) const MAX_ENTRIES: usize = 256;
const ENTRY_BYTES: usize = 2504;
/// An entry that is too long keeps this many characters of each text.
const SHORTENED: usize = 256;
/// A few requests complete after an error just because they were in flight. This many show that the process
/// has gone on.
const MANY_REQUESTS: u64 = 4096;

/// What a process has got done.
#[derive(FromBytes)]
#[repr(C)]
struct Work {
    requests: AtomicU64,
    objects: AtomicU64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    count: AtomicU64,
    first_at: AtomicU64,
    last_at: AtomicU64,
    /// This is what the process had done at `last_at`.
    work: Work,
    /// Counts the pairs of QPs between which nothing has succeeded since an RNR error.
    stalled_flows: AtomicU64,
    length: AtomicU64,
    bytes: [AtomicU8; ENTRY_BYTES],
}

/// A table of findings, which is filled from its start.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct FindingLog {
    attached_at: AtomicU64,
    objects: Count,
    requests: [PortRequests; MAX_PORTS],
    entries: [Entry; MAX_ENTRIES],
}

/// Each port counts its requests in cache lines of its own.
#[derive(FromBytes)]
#[repr(C, align(128))]
struct PortRequests(Count);

impl FindingLog {
    pub fn open(&self) {
        self.attached_at.store(clock::now(), Relaxed);
    }

    #[inline]
    pub fn count_request(&self, port: PortIndex) {
        self.requests[port.index()].0.add(1);
    }

    fn requests(&self) -> u64 {
        self.requests.iter().fold(0, |sum, PortRequests(count)| sum.wrapping_add(count.get()))
    }

    pub fn count_object(&self) {
        self.objects.add(1);
    }

    pub fn describe(&self, index: usize, key: &FindingKey<&str>, mut detail: FindingDetail, now: u64) {
        let mut buffer = vec![0; ENTRY_BYTES];
        let bytes = loop {
            if let Ok(bytes) = postcard::to_slice(&(key, &detail), &mut buffer) {
                break bytes;
            }
            if detail.sites.pop().is_none() {
                detail.message = detail.message.chars().take(SHORTENED).collect();
                (detail.fix, detail.rule) = (None, None);
            }
        };
        let entry = &self.entries[index];
        entry.bytes.iter().zip(&*bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        entry.length.store(bytes.len() as u64, Relaxed);
        entry.first_at.store(now, Relaxed);
    }

    /// Returns how often the finding has happened.
    pub fn count(&self, index: usize, now: u64) -> u64 {
        let entry = &self.entries[index];
        entry.last_at.store(now, Relaxed);
        entry.work.requests.store(self.requests(), Relaxed);
        entry.work.objects.store(self.objects.get(), Relaxed);
        entry.count.fetch_add(1, Release).wrapping_add(1)
    }

    pub fn stalled_flows(&self, index: usize) -> &AtomicU64 {
        &self.entries[index].stalled_flows
    }

    /// Merges the log into `findings`. It skips corrupt entries, since the process could have written
    /// anything.
    pub fn add_to(&self, findings: &mut Vec<Finding>, info: &ProcessInfo) {
        let used = self.entries.iter().take_while(|entry| entry.count.load(Acquire) > 0);
        let own: Vec<_> = used.filter_map(|entry| Some((entry, entry.read(info)?))).collect();
        let errors = own.iter().map(|(_, finding)| finding).filter(|it| {
            it.group.relevance == Relevance::Always && it.group.kind.severity() == Severity::Error
        });
        let newest_error_at = errors.map(|it| it.first_at).max();
        for (entry, mut finding) in own {
            let has_newer_error = newest_error_at > Some(finding.last_at);
            finding.aftermath = self.aftermath(entry, &finding, has_newer_error);
            finding.merge_into(findings, self.attached_at.load(Relaxed));
        }
    }

    fn aftermath(
        &self,
        entry: &Entry,
        Finding { group, note, .. }: &Finding,
        has_newer_error: bool,
    ) -> Aftermath {
        let since = |now: u64, then: &AtomicU64| now.wrapping_sub(then.load(Relaxed));
        let requests = since(self.requests(), &entry.work.requests);
        let has_made_objects = since(self.objects.get(), &entry.work.objects) > 0;
        // A refusal reaches the program at once, and an error completion only when it polls.
        let has_gone_on = if note.qp.is_none() || has_newer_error {
            requests > 0 || has_made_objects
        } else {
            requests >= MANY_REQUESTS
        };
        match (group.kind, group.relevance) {
            (FindingKind::ReceiverNotReady, _) if entry.stalled_flows.load(Relaxed) == 0 => {
                Aftermath::Recovered
            }
            (FindingKind::ReceiverNotReady, _) => Aftermath::Stopped,
            (_, Relevance::Probe) if has_made_objects => Aftermath::Recovered,
            // The program is never told of misuse, so it goes on in any case.
            (kind, _) if has_gone_on && kind.severity() == Severity::Error => Aftermath::WentOn,
            _ => Aftermath::Stopped,
        }
    }
}

impl Entry {
    fn read(&self, info: &ProcessInfo) -> Option<Finding> {
        let bytes = self.bytes.iter().take(self.length.load(Relaxed).saturating_as());
        let bytes: Vec<_> = bytes.map(|byte| byte.load(Relaxed)).collect();
        let (group, note) = postcard::from_bytes(&bytes).ok()?;
        let ProcessInfo { node, node_use, program, pid, .. } = info.clone();
        Some(Finding {
            group,
            node,
            node_use,
            program,
            pid,
            count: self.count.load(Relaxed),
            first_at: self.first_at.load(Relaxed),
            last_at: self.last_at.load(Relaxed),
            aftermath: Aftermath::Stopped,
            seen_at: clock::now(),
            note,
        })
    }
}
