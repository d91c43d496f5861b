//! One look at a fabric, narrowed to the processes that concern the caller.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use softefa_device_model::abi::{Gid, QpNumber};
use softefa_device_model::card::Pending;
use softefa_fabric::control::Client;
use softefa_fabric::fault::ListedRule;
use softefa_fabric::telemetry::waits::{FabricWaits, Item, LastPoll, Liveness, ProcessWaits};
use softefa_fabric::telemetry::{CardSnapshot, StatsSnapshot};
use softefa_fabric::topology::{CardInfo, NodeName, RunId};

use super::Scope;

pub struct FabricView<'a> {
    pub scope: &'a Scope<'a>,
    pub live: Vec<ProcessWaits>,
    /// These have left, at a time when a live process could have been waiting for them.
    pub departed: Vec<ProcessWaits>,
    pub rules: Vec<ListedRule>,
    cut_hosts: Vec<String>,
    stats: StatsSnapshot,
    /// Maps each QP to its process in `live`.
    owners: HashMap<(Gid, QpNumber), usize>,
}

impl<'a> FabricView<'a> {
    pub fn fetch(client: &mut Client, scope: &'a Scope<'a>) -> Result<Self> {
        let FabricWaits { mut processes, cut_hosts } = client.waits()?;
        let stats = client.snapshot()?;
        let rules = client.rules()?;
        let nodes = nodes_of_interest(&stats, &processes, scope);
        processes.retain(|it| nodes.contains(&it.info.node));
        if let Some(run) = scope.run {
            leave_out_neighbours(&mut processes, run, scope);
        }
        for process in &mut processes {
            if matches!(process.liveness, Liveness::Left { ago, .. } if ago < scope.interrupted_within) {
                process.liveness = Liveness::Running;
            }
        }
        let (mut departed, mut live): (Vec<_>, Vec<_>) =
            processes.into_iter().partition(|it| matches!(it.liveness, Liveness::Left { .. }));
        // A launcher may open a card and never use it.
        live.retain(|it| !it.qps.is_empty() || it.sample.calls.stalled_command.is_some());
        live.sort_by(|one, other| {
            let [one, other] = [one, other].map(|it| (super::node_order(it.info.node.as_str()), it.info.pid));
            one.cmp(&other)
        });
        let since = live.iter().map(|it| it.attached_ago).max().or(scope.overdue_run).unwrap_or_default();
        departed.retain(|it| matches!(it.liveness, Liveness::Left { ago, .. } if ago < since));
        let owners =
            live.iter().enumerate().flat_map(|(index, it)| it.qps.iter().map(move |&qp| (qp, index)));
        Ok(Self { scope, owners: owners.collect(), live, departed, rules, cut_hosts, stats })
    }

    /// Returns a card and its position on its node.
    pub fn card(&self, gid: Gid) -> Option<(&CardInfo, usize)> {
        let card = &self.stats.iter().find(|it| it.card.gid == gid)?.card;
        Some((card, self.cards_of(&card.node).position(|it| it.gid == gid)?))
    }

    pub fn cards_of(&self, node: &NodeName) -> impl Iterator<Item = &CardInfo> {
        self.stats.iter().map(|it| &it.card).filter(move |it| it.node == *node && !it.is_removed)
    }

    pub fn cards(&self) -> impl Iterator<Item = (&CardInfo, usize)> {
        CardSnapshot::by_node(&self.stats).flat_map(|cards| cards.iter().map(|it| &it.card).zip(0..))
    }

    pub fn owner(&self, card: Gid, qp: QpNumber) -> Option<&ProcessWaits> {
        self.owners.get(&(card, qp)).map(|&index| &self.live[index])
    }

    /// Returns the address of the card's host, if the link to it is down.
    pub fn cut_host<'c>(&self, card: &'c CardInfo) -> Option<&'c str> {
        card.host.as_ref().filter(|host| self.cut_hosts.contains(host)).map(String::as_str)
    }

    /// Returns a card behind a cut link with which the node has exchanged data.
    pub fn lost_peer_of(&self, node: &NodeName) -> Option<&CardInfo> {
        let both_ways = card_pairs(&self.stats).flat_map(|[from, to]| [[from, to], [to, from]]);
        both_ways
            .filter(|[own, peer]| own.node == *node && self.cut_host(peer).is_some())
            .map(|[_, peer]| peer)
            .next()
    }

    /// Returns the items that have stood still for long enough, with their ages as of now.
    pub fn stuck_items(&self, process: &ProcessWaits) -> Vec<Item> {
        // What only one sample has seen may have ended right after it.
        let lasting = process.sample.items.iter().filter(|it| !it.age.is_zero());
        let aged = lasting.map(|it| Item { age: it.age.saturating_add(process.sample_age), ..*it });
        aged.filter(|it| it.age >= self.scope.min_age).collect()
    }

    pub fn quiet_for(process: &ProcessWaits) -> Duration {
        process.sample.quiet_for.saturating_add(process.sample_age)
    }

    pub fn is_quiet(&self, process: &ProcessWaits) -> bool {
        Self::quiet_for(process) >= self.scope.min_age
    }

    pub fn sees_all_calls(&self) -> bool {
        self.live.iter().all(|it| it.sample.calls.last_poll != LastPoll::Unknown)
    }

    pub fn is_data_moving(&self) -> bool {
        self.live.iter().any(|it| it.sample.has_moved_data && !self.is_quiet(it))
    }
}

/// Leaves out the processes that only share a node with the run.
fn leave_out_neighbours(processes: &mut Vec<ProcessWaits>, run: RunId, scope: &Scope) {
    let items = processes.iter().filter(|it| it.info.runs.contains(&run)).flat_map(|it| &it.sample.items);
    let awaited = items.filter_map(|item| match item.pending {
        Pending::Request(request) => Some((request.destination, request.dest_qp)),
        _ => None,
    });
    let awaited: HashSet<_> = awaited.collect();
    processes.retain(|it| {
        it.info.runs.contains(&run)
            || !(scope.is_ours)(&it.info.node)
            || it.qps.iter().any(|qp| awaited.contains(qp))
    });
}

/// Lists the requester and the target of all traffic so far.
fn card_pairs(stats: &StatsSnapshot) -> impl Iterator<Item = [&CardInfo; 2]> {
    stats.iter().flat_map(|to| to.served.keys().map(|from| [&stats[from.index()].card, &to.card]))
}

fn nodes_of_interest(stats: &StatsSnapshot, processes: &[ProcessWaits], scope: &Scope) -> HashSet<NodeName> {
    let node_of: HashMap<_, _> = stats.iter().map(|it| (it.card.gid, &it.card.node)).collect();
    let attempts = processes.iter().flat_map(|process| {
        process.sample.items.iter().filter_map(|item| match item.pending {
            Pending::Request(request) => Some([&process.info.node, *node_of.get(&request.destination)?]),
            _ => None,
        })
    });
    let pairs = card_pairs(stats).map(|cards| cards.map(|card| &card.node)).chain(attempts);
    let peers = pairs.filter(|nodes| nodes.iter().any(|node| (scope.is_ours)(node))).flatten();
    stats.iter().map(|it| &it.card.node).filter(|node| (scope.is_ours)(node)).chain(peers).cloned().collect()
}
