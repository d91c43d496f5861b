//! Keeps the counters of each run apart from those of others on the same fabric.

use std::collections::BTreeMap;
use std::ops::Range;

use softefa_fabric::control::protocol::RunScope;
use softefa_fabric::telemetry::{CardSnapshot, ProcessStats, StatsSnapshot};
use softefa_fabric::topology::{NodeUse, ProcessInfo, RunId};

use super::Registry;

pub(super) struct Run {
    scope: RunScope,
    /// Cards from this one on were made after the run began.
    first_new_card: usize,
    /// Holds the counts of the run's processes that have left, by card.
    departed: BTreeMap<usize, CardSnapshot>,
}

impl Registry {
    pub fn begin_run(&mut self, scope: RunScope) {
        let run = Run { first_new_card: self.cards.len(), departed: BTreeMap::new(), scope };
        self.runs.insert(run.scope.id, run);
    }

    pub fn end_run(&mut self, id: RunId) {
        self.runs.remove(&id);
    }

    /// Returns the runs that a new process belongs to. `inherited` are those that its environment names.
    pub(super) fn runs_of(
        &self,
        info: &ProcessInfo,
        cards: &Range<usize>,
        inherited: &[RunId],
    ) -> Vec<RunId> {
        // A container inherits no variables, so it can be known only by its node.
        let is_anonymous = !inherited.iter().any(|id| self.runs.contains_key(id));
        let belongs = |Run { scope, first_new_card, .. }: &&Run| {
            let is_on_its_node = scope.nodes.contains(&info.node);
            inherited.contains(&scope.id)
                || info.node_use == NodeUse::Exclusive && is_on_its_node
                || is_anonymous && (scope.is_host || is_on_its_node || cards.start >= *first_new_card)
        };
        self.runs.values().filter(belongs).map(|run| run.scope.id).collect()
    }

    /// Keeps the counts of a process that is leaving.
    pub(super) fn add_to_runs(&mut self, runs: &[RunId], cards: Range<usize>, stats: &ProcessStats) {
        for id in runs {
            if let Some(run) = self.runs.get_mut(id) {
                add(&mut run.departed, &self.cards, cards.clone(), stats);
            }
        }
    }

    /// Returns the counts of a run's own processes, for each card of the nodes that they have been on.
    pub fn run_snapshot(&self, id: RunId) -> Vec<CardSnapshot> {
        let mut totals = self.runs.get(&id).map(|run| run.departed.clone()).unwrap_or_default();
        for process in self.processes.values().filter(|process| process.runs.contains(&id)) {
            add(&mut totals, &self.cards, process.cards.clone(), &process.stats);
        }
        totals.into_values().collect()
    }
}

fn add(
    totals: &mut BTreeMap<usize, CardSnapshot>,
    all: &StatsSnapshot,
    cards: Range<usize>,
    stats: &ProcessStats,
) {
    for (position, card) in cards.enumerate() {
        let total = totals.entry(card).or_insert_with(|| CardSnapshot::new(all[card].card.clone()));
        stats.add_to(position, total, all.len());
    }
}
