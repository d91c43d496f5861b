//! Gathers what each process is waiting for, and remembers those that have left.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softefa_fabric::telemetry::waits::{FabricWaits, Liveness, ProcessWaits, SAMPLE_INTERVAL, Sample};
use softefa_os::process_state::{Ending, TaskState, WatchedProcess};

use super::{Process, Registry};

const MAX_DEPARTED: usize = 256;
/// A process that has left keeps its last sample this long, for a run that is being interrupted.
const SAMPLE_KEPT: Duration = Duration::from_secs(2);
/// A process that is asleep and has published nothing for this long counts as frozen.
const LONGEST_SILENCE: Duration = Duration::from_millis(1500);

struct Departure {
    /// This describes the process at the moment when it left.
    waits: ProcessWaits,
    at: Instant,
    /// The process is watched until it has ended.
    watched: Option<WatchedProcess>,
    ending: Option<Ending>,
}

/// The latest processes to have left that ever had a QP.
#[derive(Default)]
pub(super) struct Departed(VecDeque<Departure>);

impl Departed {
    pub fn add(&mut self, waits: ProcessWaits, process: Process) {
        self.update();
        if self.0.len() == MAX_DEPARTED {
            // A process that has failed explains more than one that has not.
            let clean = self.0.iter().position(|it| matches!(it.ending, None | Some(Ending::Exited(0))));
            self.0.remove(clean.unwrap_or(0));
        }
        let own_word = process.stats.exit_status().map(Ending::Exited);
        let ending = own_word.or(process.watched.is_none().then_some(Ending::Unknown));
        let watched = process.watched.filter(|_| ending.is_none());
        self.0.push_back(Departure { waits, at: Instant::now(), watched, ending });
    }

    /// Forgets that a process has left, because it has opened a card again.
    pub fn came_back(&mut self, pid: u32) {
        self.update();
        self.0.retain(|it| it.ending.is_some() || it.waits.info.pid != Some(pid));
    }

    fn update(&mut self) {
        for departure in &mut self.0 {
            if let Some(ending) = departure.watched.as_ref().and_then(WatchedProcess::ending) {
                departure.ending = Some(ending);
                departure.watched = None;
            }
            if departure.at.elapsed() > SAMPLE_KEPT {
                departure.waits.sample = Sample::default();
                departure.waits.qps = Vec::new();
            }
        }
    }
}

impl Registry {
    pub(super) fn waits_of(&self, process: &Process) -> ProcessWaits {
        let attached_ago = process.attached_at.elapsed();
        let (sample_age, sample) = process.stats.sample().unwrap_or((attached_ago, Sample::default()));
        // A process that is still publishing needs no look at `/proc`.
        let state =
            process.watched.as_ref().filter(|_| sample_age > SAMPLE_INTERVAL).and_then(|it| it.state());
        let liveness = match state {
            Some(TaskState::Stopped) => Liveness::Stopped,
            Some(TaskState::Asleep) | None if sample_age > LONGEST_SILENCE => Liveness::Frozen,
            _ => Liveness::Running,
        };
        let qps = process.qps.iter().map(|&(card, qp)| (self.cards[card.index()].card.gid, qp)).collect();
        ProcessWaits { info: process.info.clone(), liveness, attached_ago, qps, sample, sample_age }
    }

    /// Describes this host's processes, and those that have left.
    pub fn own_waits(&mut self) -> Vec<ProcessWaits> {
        self.departed.update();
        let departed = self.departed.0.iter().map(|Departure { waits, at, ending, .. }| {
            let ago = at.elapsed();
            ProcessWaits {
                liveness: Liveness::Left { ago, ending: *ending },
                attached_ago: waits.attached_ago + ago,
                ..waits.clone()
            }
        });
        self.processes.values().map(|process| self.waits_of(process)).chain(departed).collect()
    }

    pub fn waits(&mut self) -> FabricWaits {
        let mut waits = self.remote_hosts.waits();
        waits.processes.extend(self.own_waits());
        waits
    }
}
