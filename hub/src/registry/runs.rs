//! Keeps the counters and findings of each run apart from those of others on the same fabric.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use softefa_fabric::control::protocol::RunScope;
use softefa_fabric::telemetry::{CardSnapshot, Finding, StatsSnapshot};
use softefa_fabric::topology::{NodeName, NodeUse, ProcessId, ProcessInfo, RunId};

use super::nodes::Node;
use super::{Process, Registry};

pub(super) struct Run {
    scope: RunScope,
    began_at: Instant,
    /// Holds the counts of the run's processes that have left, by card.
    departed: BTreeMap<usize, CardSnapshot>,
    /// These are the findings of those processes.
    pub findings: Vec<Finding>,
}

impl Run {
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
        let run = Run { scope, began_at: Instant::now(), departed: BTreeMap::new(), findings: Vec::new() };
        self.runs.insert(run.scope.id, run);
    }

    pub fn end_run(&mut self, id: RunId) {
        self.runs.remove(&id);
    }

    /// Returns the runs that a new process belongs to. `info` has those that its environment names.
    pub(super) fn runs_of(&self, info: &ProcessInfo) -> Vec<RunId> {
        // A container inherits no variables, so it can be known only by its node.
        let is_anonymous = !info.runs.iter().any(|id| self.runs.contains_key(id));
        let made_at = self.nodes[&info.node].made_at;
        let belongs = |Run { scope, began_at, .. }: &&Run| {
            let is_on_its_node = scope.names(&info.node);
            info.runs.contains(&scope.id)
                || info.node_use == NodeUse::Exclusive && is_on_its_node
                || is_anonymous && (scope.is_host || is_on_its_node || made_at >= *began_at)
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
        let mut findings = self.runs.get(&id).map(|run| run.findings.clone()).unwrap_or_default();
        self.processes_of(id).for_each(|it| it.stats.add_findings_to(&mut findings, &it.info));
        findings
    }
}

fn add(totals: &mut BTreeMap<usize, CardSnapshot>, all: &StatsSnapshot, process: &Process) {
    for (position, card) in process.cards.clone().enumerate() {
        let total = totals.entry(card).or_insert_with(|| CardSnapshot::new(all[card].card.clone()));
        process.add_counts(position, total, all.len());
    }
}
