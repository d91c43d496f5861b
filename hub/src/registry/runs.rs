//! Keeps the counters and findings of each run apart from those of others on the same fabric.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use softefa_fabric::control::protocol::RunScope;
use softefa_fabric::telemetry::{CardSnapshot, Finding, StatsSnapshot};
use softefa_fabric::topology::{HostId, NodeName, NodeUse, ProcessId, ProcessInfo, RunId};

use super::nodes::Node;
use super::reports::RemoteFindings;
use super::{Process, Registry};

pub(super) struct Run {
    scope: RunScope,
    began_at: Instant,
    /// This is the host on which the run was started, unless that is this one.
    origin: Option<HostId>,
    /// Holds the counts of the run's processes that have left or are on other hosts, by card.
    pub departed: BTreeMap<usize, CardSnapshot>,
    /// These are the findings of the processes that have left.
    pub findings: Vec<Finding>,
    pub remote_findings: RemoteFindings,
}

impl Run {
    fn new(scope: RunScope, origin: Option<HostId>) -> Self {
        let (departed, findings, remote_findings) = Default::default();
        Self { scope, began_at: Instant::now(), origin, departed, findings, remote_findings }
    }

    pub fn uses(&self, name: &NodeName, node: &Node) -> bool {
        self.scope.names(name) || self.departed.contains_key(&node.cards.start)
    }

    /// Drops the counts of these cards, and returns those of the others.
    pub fn forget_cards(
        &mut self,
        cards: &Range<usize>,
    ) -> impl Iterator<Item = &mut CardSnapshot> + use<'_> {
        self.departed.retain(|card, _| !cards.contains(card));
        self.departed.values_mut()
    }
}

impl Registry {
    pub fn begin_run(&mut self, scope: RunScope) {
        self.runs.insert(scope.id, Run::new(scope, None));
        self.remote_hosts.revision += 1;
    }

    pub fn end_run(&mut self, id: RunId) {
        self.runs.remove(&id);
        self.remote_hosts.revision += 1;
    }

    pub(super) fn runs_begun_on(&self, host: Option<HostId>) -> impl Iterator<Item = RunId> {
        self.runs.values().filter(move |run| run.origin == host).map(|run| run.scope.id)
    }

    /// Another host's run gets only those processes here whose environment names it.
    pub(super) fn import_runs(&mut self, host: HostId, ids: &[RunId]) {
        self.runs.retain(|id, run| run.origin != Some(host) || ids.contains(id));
        for &id in ids {
            let scope = RunScope { id, numbered_nodes: 0, other_nodes: Vec::new(), is_host: false };
            self.runs.entry(id).or_insert_with(|| Run::new(scope, Some(host)));
        }
    }

    /// Turns on `--check` for the processes of a run, or for all.
    pub fn begin_check(&mut self, run: Option<RunId>) {
        self.checks.push(run);
        self.remote_hosts.revision += 1;
    }

    pub fn end_check(&mut self, run: Option<RunId>) {
        if let Some(index) = self.checks.iter().position(|it| *it == run) {
            self.checks.remove(index);
            self.remote_hosts.revision += 1;
        }
    }

    pub fn is_checked(&self, process: ProcessId) -> bool {
        let mut checks = self.checks.iter().chain(self.remote_hosts.checks());
        checks.any(|run| run.is_none_or(|run| self.is_in_run(process, run)))
    }

    /// Returns the runs that a new process belongs to. `info` has those that its environment names.
    pub(super) fn runs_of(&self, info: &ProcessInfo) -> Vec<RunId> {
        // A container inherits no variables, so it can be known only by its node.
        let is_anonymous = !info.runs.iter().any(|id| self.runs.contains_key(id));
        let made_at = self.nodes[&info.node].made_at;
        let belongs = |Run { scope, began_at, origin, .. }: &&Run| {
            let is_on_its_node = scope.names(&info.node);
            info.runs.contains(&scope.id)
                || info.node_use == NodeUse::Exclusive && is_on_its_node
                || is_anonymous
                    && origin.is_none()
                    && (scope.is_host || is_on_its_node || made_at >= *began_at)
        };
        self.runs.values().filter(belongs).map(|run| run.scope.id).collect()
    }

    pub fn is_in_run(&self, process: ProcessId, run: RunId) -> bool {
        self.processes.get(&process).is_some_and(|it| it.info.runs.contains(&run))
    }

    /// Keeps the counts and findings of a process that is leaving.
    pub(super) fn add_to_runs(&mut self, process: &Process) {
        for id in &process.info.runs {
            if let Some(run) = self.runs.get_mut(id) {
                add(&mut run.departed, &self.cards, process);
                process.stats.add_findings_to(&mut run.findings, &process.info);
            }
        }
    }

    fn processes_of(&self, run: RunId) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(move |process| process.info.runs.contains(&run))
    }

    /// Returns the counts of a run's own processes, for each card of the nodes that they have been on.
    pub fn run_snapshot(&self, id: RunId) -> Vec<CardSnapshot> {
        let mut totals = self.runs.get(&id).map(|run| run.departed.clone()).unwrap_or_default();
        self.processes_of(id).for_each(|process| add(&mut totals, &self.cards, process));
        totals.into_values().collect()
    }

    pub fn run_findings(&self, id: RunId) -> Vec<Finding> {
        let Some(run) = self.runs.get(&id) else { return Vec::new() };
        let mut findings = run.findings.clone();
        self.processes_of(id).for_each(|it| it.stats.add_findings_to(&mut findings, &it.info));
        run.remote_findings.after(findings)
    }
}

fn add(totals: &mut BTreeMap<usize, CardSnapshot>, all: &StatsSnapshot, process: &Process) {
    for (position, card) in process.cards.clone().enumerate() {
        let total = totals.entry(card).or_insert_with(|| CardSnapshot::new(all[card].card.clone()));
        process.add_counts(position, total, all.len());
    }
}
