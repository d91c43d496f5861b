//! The counters, processes and findings that hosts send each other when a user asks for them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Gid;
use softefa_fabric::telemetry::{CardSnapshot, Finding};
use softefa_fabric::topology::{CardId, HostId, MAX_HOSTS, NodeName, ProcessInfo, RunId};
use softefa_os::clock;

use super::Registry;

/// A new report of a host replaces its last.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostReport {
    /// The sender's clock said this.
    sent_at: u64,
    /// The sender's [`CardId`]s index this.
    gids: Vec<Gid>,
    processes: Vec<ProcessInfo>,
    /// Each is for a run of the recipient's, or for the whole host.
    tallies: Vec<(Option<RunId>, Tally)>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Tally {
    cards: Vec<CardSnapshot>,
    findings: Vec<Finding>,
}

impl HostReport {
    /// Makes the report smaller. The findings go last, since a verdict depends on them.
    pub fn shorten(&mut self) {
        let has_cards = self.tallies.iter().any(|(_, it)| !it.cards.is_empty());
        for (_, Tally { cards, findings }) in &mut self.tallies {
            cards.truncate(cards.len() / 2);
            if !has_cards {
                findings.truncate(findings.len() / 2);
                self.processes.truncate(self.processes.len() / 2);
            }
        }
    }
}

/// Each host's findings outlast it, as a process's do.
#[derive(Default)]
pub(super) struct RemoteFindings(VecDeque<(HostId, Vec<Finding>)>);

impl RemoteFindings {
    fn set(&mut self, host: HostId, findings: Vec<Finding>) {
        self.0.retain(|(other, _)| *other != host);
        self.0.push_front((host, findings));
        self.0.truncate(2 * MAX_HOSTS);
    }

    /// Returns this host's `own` findings, and then these.
    pub fn after(&self, own: Vec<Finding>) -> Vec<Finding> {
        own.into_iter().chain(self.0.iter().flat_map(|(_, findings)| findings.clone())).collect()
    }

    pub fn forget_node(&mut self, node: &NodeName) {
        self.0.iter_mut().for_each(|(_, findings)| findings.retain(|it| it.node != *node));
    }
}

impl Registry {
    pub fn report_for(&self, host: HostId) -> HostReport {
        let mut cards = self.snapshot_of(0..self.cards.len());
        cards.retain(|it| it.card.host.is_none() && it.has_been_used());
        let of_run = |id| (Some(id), Tally { cards: self.run_snapshot(id), findings: self.run_findings(id) });
        let whole = (None, Tally { cards, findings: self.own_findings() });
        HostReport {
            gids: self.cards.iter().map(|it| it.card.gid).collect(),
            processes: self.own_processes(),
            tallies: self.runs_begun_on(Some(host)).map(of_run).chain([whole]).collect(),
            sent_at: clock::now(),
        }
    }

    pub fn take_report(&mut self, host: HostId, report: HostReport) {
        let HostReport { sent_at, gids, processes, tallies } = report;
        let clocks = [sent_at, clock::now()];
        let ids: FxHashMap<_, _> = self.cards.iter().map(|it| (it.card.gid, it.card.id)).collect();
        let own_id = |theirs: CardId| ids.get(gids.get(theirs.index())?).copied();
        self.remote_hosts.set_processes(host, processes);
        for (run, Tally { cards, mut findings }) in tallies {
            let renumber = |mut counts: CardSnapshot| {
                let id = ids.get(&counts.card.gid).filter(|_| HostId::of(counts.card.gid) == host)?;
                counts.card = self.cards[id.index()].card.clone();
                let served = std::mem::take(&mut counts.served).into_iter();
                counts.served = served.filter_map(|(from, volumes)| Some((own_id(from)?, volumes))).collect();
                Some((id.index(), counts))
            };
            let cards: Vec<_> = cards.into_iter().filter_map(renumber).collect();
            findings.iter_mut().for_each(|it| it.shift_times(clocks));
            match run.map(|id| self.runs.get_mut(&id)) {
                None => {
                    cards.into_iter().for_each(|(index, counts)| self.cards[index] = counts);
                    self.remote_findings.set(host, findings);
                }
                Some(Some(run)) => {
                    run.departed.extend(cards);
                    run.remote_findings.set(host, findings);
                }
                Some(None) => {}
            }
        }
    }
}
