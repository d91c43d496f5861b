//! What a process is waiting for.
//!
//! Each process publishes a [`Sample`] of its cards a few times a second. So the hub can tell what it was
//! doing without asking, even after it has been stopped or killed.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Counter, Gid, QpNumber};
use softefa_device_model::card::{Card, Mark, Pending, QpSummary};
use softefa_device_model::platform::Memory;
use softefa_os::clock;
use softefa_os::process_state::Ending;
use zerocopy::FromBytes;

use super::findings::CallSite;
use crate::seqlock::SeqLock;
use crate::topology::ProcessInfo;

pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
const SAMPLE_BYTES: usize = 128 << 10;
/// A sample has this many of the oldest items at most, so that it always fits.
const MAX_ITEMS: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub items: Vec<Item>,
    /// Each QP comes with the position of its card.
    pub qps: Vec<(usize, QpSummary)>,
    /// No data has reached or left the process for this long.
    pub quiet_for: Duration,
    pub has_moved_data: bool,
    pub has_armed_cq: bool,
    pub calls: Calls,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Item {
    /// This is the card's position on its node.
    pub card: usize,
    /// The item has made no progress for at least this long.
    pub age: Duration,
    pub pending: Pending,
}

/// What the hooks have seen of a program. Nothing is seen of a guest's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    pub last_poll: LastPoll,
    /// The program has lately polled from here.
    pub poll_site: Option<CallSite>,
    /// A fault rule is stalling this admin command.
    pub stalled_command: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LastPoll {
    /// The program could poll without softefa seeing it.
    #[default]
    Unknown,
    Never,
    Ago(Duration),
}

/// Holds a process's two latest samples, since the process may be stopped while it writes one.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Samples([SeqLock<SAMPLE_BYTES>; 2]);

impl Samples {
    fn write(&self, sample: &Sample) {
        let older = self.0.iter().min_by_key(|it| it.version()).expect("there are two");
        older.write(&(clock::now(), sample));
    }

    /// Returns the latest sample and its age.
    pub fn read(&self) -> Option<(Duration, Sample)> {
        let both = self.0.iter().filter_map(|it| Some(it.read::<(u64, Sample)>()?.1));
        let (taken_at, sample) = both.max_by_key(|(taken_at, _)| *taken_at)?;
        Some((clock::since(taken_at), sample))
    }
}

/// Finds how long things have stayed the same, by comparing each sample with the last.
#[derive(Default)]
pub struct Sampler {
    first_seen: FxHashMap<(usize, Mark), u64>,
    /// This is the sum of the traffic counters. It is no `Option`, because the compiler would compare the
    /// payload of a `None`, and Valgrind would report that to the user.
    traffic: u64,
    traffic_seen_at: u64,
    next: Sample,
    next_marks: Vec<Mark>,
    next_traffic: u64,
    sampled_at: u64,
}

impl Sampler {
    pub fn is_due(&self) -> bool {
        clock::since(self.sampled_at) >= SAMPLE_INTERVAL
    }

    /// Returns how long no data has reached or left the process, as of the last sample.
    pub fn quiet_for(&self) -> Duration {
        Duration::from_nanos(self.sampled_at - self.traffic_seen_at)
    }

    /// Adds one card to the next sample.
    pub fn add_card(&mut self, stats: &super::CardStats, position: usize, card: &Card, memory: &impl Memory) {
        stats.set_depths(card.depths(memory));
        for (mark, pending) in card.pending(memory) {
            self.add_item(position, mark, pending);
        }
        self.next.qps.extend(card.qp_summaries(memory).map(|qp| (position, qp)));
        self.next.has_armed_cq |= card.has_armed_cq();
        // These count only what succeeds, so retries are not taken for progress.
        for counter in [Counter::RxPkts, Counter::SendBytes, Counter::RdmaWriteBytes] {
            self.next_traffic = self.next_traffic.wrapping_add(stats.total(counter));
        }
    }

    pub fn add_item(&mut self, card: usize, mark: Mark, pending: Pending) {
        self.next.items.push(Item { card, age: Duration::ZERO, pending });
        self.next_marks.push(mark);
    }

    /// Gives the next sample's items, so that the caller can amend them with what only it knows.
    pub fn items(&mut self) -> &mut [Item] {
        &mut self.next.items
    }

    pub fn publish(&mut self, telemetry: &super::Telemetry, calls: Calls) {
        let now = clock::now();
        let is_first = std::mem::replace(&mut self.sampled_at, now) == 0;
        let traffic = std::mem::take(&mut self.next_traffic);
        if is_first || traffic != self.traffic {
            (self.traffic, self.traffic_seen_at) = (traffic, now);
        }

        let mut sample = Sample {
            quiet_for: self.quiet_for(),
            has_moved_data: traffic != 0,
            calls,
            ..std::mem::take(&mut self.next)
        };
        let earlier = std::mem::take(&mut self.first_seen);
        for (item, mark) in sample.items.iter_mut().zip(self.next_marks.drain(..)) {
            let first_seen = earlier.get(&(item.card, mark)).copied().unwrap_or(now);
            self.first_seen.insert((item.card, mark), first_seen);
            item.age = Duration::from_nanos(now - first_seen);
        }
        sample.items.sort_by_key(|item| std::cmp::Reverse(item.age));
        sample.items.truncate(MAX_ITEMS);
        telemetry.process.stats.samples.write(&sample);
    }
}

/// What a hub knows of one process, of its own host or of another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessWaits {
    pub info: ProcessInfo,
    pub liveness: Liveness,
    pub attached_ago: Duration,
    pub qps: Vec<(Gid, QpNumber)>,
    pub sample: Sample,
    pub sample_age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Liveness {
    Running,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// It publishes no samples, although it is neither stopped nor waiting for a core.
    Frozen,
    /// It has closed its cards. `ending` is `None` if the process itself lives on.
    Left {
        ago: Duration,
        ending: Option<Ending>,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FabricWaits {
    pub processes: Vec<ProcessWaits>,
    /// These are the addresses of the hosts whose link is down.
    pub cut_hosts: Vec<String>,
}
