//! What the hub knows of other hosts, and tells them of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use az::Az;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use softefa_fabric::fault::{Location, MAX_RULES};
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::telemetry::waits::{FabricWaits, ProcessWaits};
use softefa_fabric::topology::{
    CardId, CardInfo, CardSerial, HostId, MAX_CARDS_PER_NODE, MAX_HOSTS, NodeName, Peer, ProcessInfo, RunId,
};

use super::numbering::Share;
use super::{Registry, RequestError};

/// All that one host must know of another. A new one replaces the last.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostState {
    pub revision: u64,
    /// Each node is given by its cards.
    pub nodes: Vec<(Vec<CardInfo>, Location)>,
    /// Each rule comes with its seed.
    pub rules: Vec<(String, u64)>,
    pub share: Share,
    pub runs: Vec<RunId>,
    /// Each asks for `--check` on a run's processes, or on all.
    pub checks: Vec<Option<RunId>>,
}

#[derive(Default)]
struct RemoteHost {
    address: String,
    is_linked: bool,
    share: Share,
    checks: Vec<Option<RunId>>,
    processes: Vec<ProcessInfo>,
    /// This is what the host last said of its processes.
    waits: Vec<ProcessWaits>,
    /// A user has cleared these rules, and the host has yet to hear of it.
    revoked: Vec<String>,
}

#[derive(Default)]
pub(crate) struct RemoteHosts {
    hosts: BTreeMap<HostId, RemoteHost>,
    nodes: FxHashMap<NodeName, (HostId, Range<usize>)>,
    /// Counts the changes to our own [`HostState`], and the questions.
    pub revision: u64,
    /// Counts the times that a client has asked for the other hosts' reports.
    pub questions: u64,
    /// This is the oldest revision that a linked host has, if any is linked.
    pub acked_revision: Option<u64>,

    pub peers: Vec<Peer>,
}

impl RemoteHosts {
    fn holder_of(&self, node: &NodeName) -> Option<(HostId, &RemoteHost)> {
        self.nodes.get(node).and_then(|(host, _)| Some((*host, self.hosts.get(host)?)))
    }

    pub(crate) fn check_is_free(&self, node: &NodeName) -> Result<(), RequestError> {
        self.holder_of(node)
            .map_or(Ok(()), |(_, host)| Err(RequestError::RemoteNode(node.clone(), host.address.clone())))
    }

    pub(super) fn check_is_ours(&self, node: &NodeName) -> Result<(), RequestError> {
        self.holder_of(node)
            .map_or(Ok(()), |(_, host)| Err(RequestError::NotOurs(node.clone(), host.address.clone())))
    }

    /// Returns the hosts whose links are down, with their addresses.
    pub fn unlinked(&self) -> Vec<(HostId, String)> {
        self.hosts
            .iter()
            .filter(|(_, it)| !it.is_linked)
            .map(|(&host, it)| (host, it.address.clone()))
            .collect()
    }

    pub(super) fn an_unlinked_host(&self) -> Option<HostId> {
        self.unlinked().first().map(|&(host, _)| host)
    }

    pub(super) fn cards_of_unlinked(&self) -> impl Iterator<Item = Range<usize>> {
        self.nodes.values().filter(|(host, _)| !self.hosts[host].is_linked).map(|(_, cards)| cards.clone())
    }

    pub(crate) fn revoke(&mut self, text: String) {
        self.hosts.values_mut().for_each(|host| host.revoked.push(text.clone()));
    }

    pub fn take_revoked(&mut self, host: HostId) -> Vec<String> {
        self.hosts.get_mut(&host).map(|it| std::mem::take(&mut it.revoked)).unwrap_or_default()
    }

    pub fn ask(&mut self) {
        self.questions += 1;
        self.revision += 1;
    }

    pub(super) fn set_processes(&mut self, host: HostId, processes: Vec<ProcessInfo>) {
        self.hosts.entry(host).and_modify(|host| host.processes = processes);
    }

    pub(super) fn processes(&self) -> impl Iterator<Item = &ProcessInfo> {
        self.hosts.values().filter(|it| it.is_linked).flat_map(|it| &it.processes)
    }

    pub(super) fn checks(&self) -> impl Iterator<Item = &Option<RunId>> {
        self.hosts.values().flat_map(|it| &it.checks)
    }

    pub fn set_waits(&mut self, host: HostId, waits: Vec<ProcessWaits>) {
        if let Some(host) = self.hosts.get_mut(&host) {
            host.waits = waits;
        }
    }

    /// Nothing is known of the processes behind a link that is down.
    pub(super) fn waits(&self) -> FabricWaits {
        let (linked, cut): (Vec<_>, Vec<_>) = self.hosts.values().partition(|it| it.is_linked);
        FabricWaits {
            processes: linked.into_iter().flat_map(|it| it.waits.clone()).collect(),
            cut_hosts: cut.into_iter().map(|it| it.address.clone()).collect(),
        }
    }

    pub fn have_acked(&self, revision: u64) -> bool {
        self.acked_revision.is_none_or(|acked_revision| acked_revision >= revision)
    }
}

impl Registry {
    pub fn host_state(&self) -> HostState {
        let own = CardSnapshot::by_node(&self.cards);
        let node = |cards: &[CardSnapshot]| {
            (cards.iter().map(|it| it.card.clone()).collect(), self.location(&cards[0].card.node))
        };
        HostState {
            revision: self.remote_hosts.revision,
            nodes: own.filter(|cards| cards[0].card.host.is_none()).map(node).collect(),
            rules: self.rule_set.own_rules().map(|it| (it.rule.text.clone(), it.seed)).collect(),
            share: self.share.unwrap_or_default(),
            runs: self.runs_begun_on(None).collect(),
            checks: self.checks.clone(),
        }
    }

    /// Takes in another host's state. It changes nothing if a node's name is taken.
    pub fn import(&mut self, host: HostId, address: &str, host_state: HostState) -> Result<(), RequestError> {
        let rules = host_state.rules.iter().map(|(text, seed)| Some((text.parse().ok()?, *seed)));
        let rules = rules
            .collect::<Option<Vec<_>>>()
            .filter(|it| it.len() <= MAX_RULES)
            .ok_or(RequestError::OutOfTurn)?;
        let mut replaced = Vec::new();
        for (cards, _) in &host_state.nodes {
            let is_its_own = |it: &CardInfo| {
                it.gid == host.gid(CardSerial::of(it.gid)) && it.node == cards[0].node && !it.is_removed
            };
            if !((1..=MAX_CARDS_PER_NODE).contains(&cards.len()) && cards.iter().all(is_its_own)) {
                return Err(RequestError::OutOfTurn);
            }
            let name = &cards[0].node;
            match self.remote_hosts.holder_of(name).filter(|(holder, _)| *holder != host) {
                _ if self.has_node(name) => return Err(RequestError::NameUsedTwice(name.clone())),
                Some((_, RemoteHost { is_linked: true, .. })) => {
                    return Err(RequestError::NameUsedTwice(name.clone()));
                }
                // That host has started anew, under another id.
                Some((holder, _)) => replaced.push(holder),
                None => {}
            }
        }
        replaced.into_iter().for_each(|host| self.forget(host));
        self.make_room_for(host)?;
        let known = self.remote_hosts.hosts.entry(host).or_default();
        (known.address, known.is_linked) = (address.into(), true);
        (known.share, known.checks) = (host_state.share, host_state.checks);
        self.settle_share();
        self.import_runs(host, &host_state.runs);
        self.routes.0.add_host(host);
        let current: FxHashSet<_> = host_state.nodes.iter().map(|(cards, _)| cards[0].gid).collect();
        self.remove_nodes_of(host, |first_card| !current.contains(&first_card.gid));
        for (cards, location) in host_state.nodes {
            self.import_node(host, address, cards, &location)?;
        }
        Ok(self.rule_set.import(host, rules)?)
    }

    fn settle_share(&mut self) {
        let others: Vec<_> = self.remote_hosts.hosts.iter().map(|(&host, it)| (host, it.share)).collect();
        if let Some(moved) = self.share.and_then(|it| it.after_meeting(self.routes.0.own_host(), &others)) {
            self.share = Some(moved);
            self.remote_hosts.revision += 1;
        }
    }

    fn make_room_for(&mut self, host: HostId) -> Result<(), RequestError> {
        if !self.remote_hosts.hosts.contains_key(&host) && self.remote_hosts.hosts.len() + 1 == MAX_HOSTS {
            self.forget(self.remote_hosts.an_unlinked_host().ok_or(RequestError::TooManyHosts)?);
        }
        Ok(())
    }

    fn import_node(
        &mut self,
        host: HostId,
        address: &str,
        cards: Vec<CardInfo>,
        location: &Location,
    ) -> Result<(), RequestError> {
        let name = cards[0].node.clone();
        if self.remote_hosts.nodes.contains_key(&name) {
            return Ok(());
        }
        let numbers = self.make_room(cards.len())?;
        self.rule_set.set_node(&name, numbers.clone(), location)?;
        let renumbered = numbers.clone().zip(cards).map(|(number, card)| {
            CardSnapshot::new(CardInfo { id: CardId(number.az()), host: Some(address.into()), ..card })
        });
        self.enter_cards(renumbered.collect());
        self.remote_hosts.nodes.insert(name, (host, numbers));
        Ok(())
    }

    fn remove_nodes_of(&mut self, host: HostId, is_gone: impl Fn(&CardInfo) -> bool) {
        let nodes = &mut self.remote_hosts.nodes;
        let gone =
            nodes.extract_if(|_, (holder, cards)| *holder == host && is_gone(&self.cards[cards.start].card));
        for (_, (_, cards)) in gone.collect::<Vec<_>>() {
            self.remove_cards(cards);
        }
    }

    /// Notes that a host's link is down. Its nodes' names stay taken, since a link may heal.
    pub fn unlink(&mut self, host: HostId) {
        self.remote_hosts.hosts.entry(host).and_modify(|host| host.is_linked = false);
    }

    pub fn forget(&mut self, host: HostId) {
        if self.remote_hosts.hosts.remove(&host).is_some() {
            self.remove_nodes_of(host, |_| true);
            self.routes.0.remove_host(host);
            self.import_runs(host, &[]);
            let _ = self.rule_set.import(host, Vec::new());
        }
    }

    /// Removes a rule that a user has cleared, on this host or another.
    pub fn revoke(&mut self, text: &str) {
        let ids: Vec<_> =
            self.rule_set.own_rules().filter(|it| it.rule.text == text).map(|it| it.id).collect();
        self.rule_set.drop_remote(text);
        self.remove_rules(&ids);
    }
}

#[cfg(test)]
mod tests {
    use softefa_fabric::topology::{FabricDir, NodeSpec};

    use super::*;
    use crate::config::HubConfig;
    use crate::node_files::NoFiles;

    /// Each host brings 256 cards, so a fabric has room for 31 beside one node of its own.
    #[test]
    fn the_cards_of_hosts_that_have_left_are_used_again() {
        for leave in [Registry::forget, Registry::unlink] {
            let directory = tempfile::tempdir().unwrap();
            let mut registry =
                Registry::new(FabricDir::new(directory.path()), Box::new(NoFiles), &HubConfig::default())
                    .unwrap();
            registry.add_node(&NodeName::numbered(0), &NodeSpec::default()).unwrap();
            let model = registry.cards[0].card.clone();
            for number in 1..=100 {
                let host = HostId::from_random([0, 0, 0, number]);
                let card = |serial: u16| CardInfo {
                    node: format!("host{number}-{}", serial / 32).parse().unwrap(),
                    gid: host.gid(CardSerial(serial)),
                    ..model.clone()
                };
                let cards: Vec<_> = (0..256).map(card).collect();
                let nodes = cards.chunks(32).map(|cards| (cards.to_vec(), Location::default())).collect();
                registry.import(host, "there", HostState { nodes, ..HostState::default() }).unwrap();
                assert!(cards.iter().all(|card| registry.routes.0.card(card.gid).is_some()));
                leave(&mut registry, host);
            }
            assert!(registry.has_node(&NodeName::numbered(0)));
        }
    }
}
