//! Makes this host's nodes, removes them, and finds room for new ones.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Instant;

use az::Az;
use softefa_device_model::profile::Instance;
use softefa_fabric::gpus::GpuFile;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::topology::{CardId, CardInfo, CardSerial, NodeInfo, NodeName, NodeSpec, ProcessId};

use super::{Registry, RequestError};
use crate::identity;

pub(super) struct Node {
    pub cards: Range<usize>,
    /// This is the place of its first card among this host's own. Only a hub with links needs it.
    pub first_of_host: usize,
    pub instance: Instance,
    /// A node that was only made on first use may go when the fabric needs its room.
    is_kept: bool,
    pub made_at: Instant,
    pub used_at: Instant,
    /// The first process that uses a GPU causes this to be made.
    gpu_memory: Option<GpuFile>,
}

impl Node {
    pub fn note_departure(&mut self) {
        self.used_at = Instant::now();
        // What this misses, because the process has not quite ended, goes at the next departure.
        let _ = self.gpu_memory.as_ref().map(GpuFile::sweep);
    }

    fn check_matches(&self, name: &NodeName, wanted: &NodeSpec) -> Result<(), RequestError> {
        let own = (&self.instance.name, &self.instance.card);
        if let Some(other) = wanted.instance.as_ref().filter(|it| (&it.name, &it.card) != own) {
            return Err(RequestError::OtherInstance(name.clone(), other.name.clone().unwrap_or_default()));
        }
        if wanted.system.or(&self.instance.system) != self.instance.system {
            return Err(RequestError::OtherSystem(name.clone()));
        }
        let fits = wanted.cards.is_none_or(|count| count == self.cards.len());
        if fits { Ok(()) } else { Err(RequestError::OtherCards(name.clone(), self.cards.len())) }
    }
}

impl Registry {
    /// Returns the node's cards, and makes it if it is new.
    pub(super) fn node(&mut self, name: &NodeName, wanted: &NodeSpec) -> Result<Range<usize>, RequestError> {
        let Some(node) = self.nodes.get_mut(name) else { return self.make_node(name, wanted) };
        node.used_at = Instant::now();
        node.check_matches(name, wanted).map(|()| node.cards.clone())
    }

    /// Makes the node if it is new, and keeps it until it is removed.
    pub fn add_node(&mut self, name: &NodeName, wanted: &NodeSpec) -> Result<(), RequestError> {
        self.node(name, wanted)?;
        self.nodes.entry(name.clone()).and_modify(|node| node.is_kept = true);
        Ok(())
    }

    pub fn gpu_memory(&mut self, name: &NodeName) -> Result<OwnedFd, RequestError> {
        let node = self.nodes.get_mut(name).ok_or_else(|| RequestError::NoSuchNode(name.clone()))?;
        let file = node.gpu_memory.take().map_or_else(GpuFile::create, Ok)?;
        Ok(GpuFile::reopen(node.gpu_memory.insert(file))?.into())
    }

    fn make_node(&mut self, name: &NodeName, wanted: &NodeSpec) -> Result<Range<usize>, RequestError> {
        self.remote_hosts.check_is_free(name)?;
        let instance = wanted.or(&self.default_spec).to_instance();
        instance.check().map_err(RequestError::Profile)?;
        let numbers = self.make_room(instance.cards().count())?;
        let serials = std::iter::successors(Some(self.next_serial), |serial| Some(serial.next()));
        let serials = serials.filter(|&serial| self.routes.0.is_free(serial));
        let card = |((number, serial), (pci, place)): ((usize, CardSerial), _)| {
            CardSnapshot::new(CardInfo {
                id: CardId(number.az()),
                node: name.clone(),
                gid: self.routes.0.own_host().gid(serial),
                pci,
                instance: instance.name.clone(),
                profile: instance.card.clone(),
                place,
                system: instance.system.clone(),
                host: None,
                is_removed: false,
            })
        };
        let places = instance.cards().zip(instance.places_in_guids());
        let cards: Vec<_> = numbers.clone().zip(serials).zip(places).map(card).collect();
        let written =
            self.files.create(&instance, &cards).and_then(|()| identity::write(&self.fabric, &cards[0].card));
        let written = written.map_err(|cause| RequestError::Files(self.fabric.path().into(), cause));
        let entered =
            written.and_then(|()| Ok(self.rule_set.set_node(name, numbers.clone(), &self.location(name))?));
        entered.inspect_err(|_| self.remove_files(&cards[0].card))?;

        self.next_serial = CardSerial::of(cards[cards.len() - 1].card.gid).next();
        self.enter_cards(cards);
        self.remote_hosts.revision += 1;
        let now = Instant::now();
        let node = Node {
            cards: numbers.clone(),
            first_of_host: self.share.map_or(0, |_| self.first_gap(numbers.len())),
            instance,
            is_kept: false,
            made_at: now,
            used_at: now,
            gpu_memory: None,
        };
        self.nodes.insert(name.clone(), node);
        tracing::debug!(node = %name, count = numbers.len(), "made a node");
        Ok(numbers)
    }

    /// Returns the lowest place among this host's cards from which `count` are free.
    fn first_gap(&self, count: usize) -> usize {
        let mut taken: Vec<_> = self.nodes.values().map(|it| (it.first_of_host, it.cards.len())).collect();
        taken.sort_unstable();
        taken
            .into_iter()
            .fold(0, |gap, (first, length)| if gap + count <= first { gap } else { first + length })
    }

    /// The cards have the numbers that [`Registry::make_room`] has returned.
    pub(super) fn enter_cards(&mut self, cards: Vec<CardSnapshot>) {
        for snapshot in cards {
            let (gid, id) = (snapshot.card.gid, snapshot.card.id);
            self.card_numbers.take(id.index()..id.index() + 1);
            self.routes.0.add_card(gid, id);
            match self.cards.get_mut(id.index()) {
                Some(earlier) => *earlier = snapshot,
                None => self.cards.push(snapshot),
            }
        }
    }

    /// Returns free numbers for `count` cards. It gives up removed nodes first, then unused ones, and then
    /// hosts that have lost their link. It gives up nothing unless that will make room.
    pub(super) fn make_room(&mut self, count: usize) -> Result<Range<usize>, RequestError> {
        if let Some(numbers) = self.card_numbers.find(count) {
            return Ok(numbers);
        }
        let mut unused: Vec<_> =
            self.nodes.iter().filter(|(name, node)| self.is_unused(name, node)).collect();
        let spare = unused.iter().map(|(_, node)| node.cards.clone());
        if !self.card_numbers.would_fit(count, spare.chain(self.remote_hosts.cards_of_unlinked())) {
            return Err(RequestError::TooManyCards);
        }
        unused.sort_by_key(|(_, node)| node.used_at);
        let mut unused = unused.into_iter().map(|(name, _)| name.clone()).collect::<Vec<_>>().into_iter();
        loop {
            if let Some(numbers) = self.card_numbers.find(count) {
                return Ok(numbers);
            } else if let Some(numbers) = self.card_numbers.free_oldest() {
                self.forget_counts(numbers);
            } else if let Some(name) = unused.next() {
                self.remove_node(&name)?;
            } else {
                self.forget(self.remote_hosts.an_unlinked_host().ok_or(RequestError::TooManyCards)?);
            }
        }
    }

    fn is_unused(&self, name: &NodeName, node: &Node) -> bool {
        !node.is_kept
            && self.processes.values().all(|process| process.cards != node.cards)
            && !self.runs.values().any(|run| run.uses(name, node))
    }

    /// Returns the processes that were on the node. Each keeps its id until [`Registry::release_id`].
    pub fn remove_node(&mut self, name: &NodeName) -> Result<Vec<ProcessId>, RequestError> {
        self.remote_hosts.check_is_ours(name)?;
        let cards = self.nodes.remove(name).ok_or_else(|| RequestError::NoSuchNode(name.clone()))?.cards;
        self.remove_files(&self.cards[cards.start].card.clone());
        // A peer that finds a QP gone must already find its card gone, or it would give the wrong status.
        self.remove_cards(cards.clone());
        let evicted = self.processes.iter().filter(|(_, it)| it.cards == cards).map(|(&process, _)| process);
        let evicted: Vec<_> = evicted.collect();
        for &process in &evicted {
            self.routes.0.mark_evicted(process);
            self.withdraw(process);
            self.alert(process);
        }
        self.remote_hosts.revision += 1;
        tracing::debug!(node = %name, "removed a node");
        Ok(evicted)
    }

    fn remove_files(&mut self, first_card: &CardInfo) {
        self.files.remove(&first_card.node);
        identity::remove(&self.fabric, first_card);
    }

    pub(super) fn remove_cards(&mut self, numbers: Range<usize>) {
        for CardSnapshot { card, .. } in &mut self.cards[numbers.clone()] {
            card.is_removed = true;
            self.routes.0.remove_card(card.id);
        }
        self.card_numbers.rest(numbers);
        if self.card_numbers.are_too_many_resting()
            && let Some(oldest) = self.card_numbers.free_oldest()
        {
            self.forget_counts(oldest);
        }
    }

    /// Forgets all that removed cards have done, so that none of it is put down to those that come next.
    fn forget_counts(&mut self, numbers: Range<usize>) {
        let name = self.cards[numbers.start].card.node.clone();
        if !self.has_node(&name) {
            self.findings.retain(|finding| finding.node != name);
            self.remote_findings.forget_node(&name);
        }
        for snapshot in &mut self.cards[numbers.clone()] {
            *snapshot = CardSnapshot::new(snapshot.card.clone());
        }
        let of_runs = self.runs.values_mut().flat_map(|run| run.forget_cards(&numbers));
        for snapshot in self.cards.iter_mut().chain(of_runs) {
            snapshot.served.retain(|requester, _| !numbers.contains(&requester.index()));
        }
        self.processes.values_mut().for_each(|process| process.forget_requesters(&numbers, &self.cards));
        self.exports.forget(&numbers);
    }

    /// Lists the nodes of all hosts.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        let processes = self.processes();
        let describe = |cards: &[CardSnapshot]| {
            let CardInfo { node, instance, host, .. } = cards[0].card.clone();
            NodeInfo {
                cards: cards.len(),
                processes: processes.iter().filter(|it| it.node == node).count(),
                is_reclaimable: self.nodes.get(&node).is_some_and(|it| !it.is_kept),
                name: node,
                instance,
                host,
            }
        };
        CardSnapshot::by_node(&self.cards).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use softefa_fabric::control::protocol::RunScope;
    use softefa_fabric::topology::{FabricDir, MAX_CARDS, RunId};

    use super::*;
    use crate::config::HubConfig;
    use crate::node_files::NoFiles;

    fn large() -> NodeSpec {
        NodeSpec { cards: Some(32), ..NodeSpec::default() }
    }

    fn with_registry(test: impl FnOnce(&mut Registry)) {
        let directory = tempfile::tempdir().unwrap();
        let fabric = FabricDir::new(directory.path());
        test(&mut Registry::new(fabric, Box::new(NoFiles), &HubConfig::default()).unwrap());
    }

    #[test]
    fn a_full_fabric_gives_up_the_node_that_has_been_unused_longest() {
        with_registry(|registry| {
            let node = NodeName::numbered;
            registry.begin_run(RunScope {
                id: RunId(1),
                numbered_nodes: 1,
                other_nodes: vec![],
                is_host: false,
            });
            (0..256).for_each(|number| _ = registry.node(&node(number), &large()).unwrap());
            registry.add_node(&node(1), &large()).unwrap();
            (2..256).rev().for_each(|number| _ = registry.node(&node(number), &large()).unwrap());

            registry.node(&node(256), &large()).unwrap();
            let gone: Vec<_> = (0..=256).filter(|&number| !registry.has_node(&node(number))).collect();
            assert_eq!((gone, registry.cards.len()), (vec![255], MAX_CARDS));
        });
    }

    #[test]
    fn a_fabric_of_kept_nodes_refuses_another_and_loses_none() {
        with_registry(|registry| {
            let small = NodeSpec::default();
            (0..255).for_each(|number| registry.add_node(&NodeName::numbered(number), &large()).unwrap());
            registry.add_node(&NodeName::numbered(255), &small).unwrap();
            registry.node(&NodeName::numbered(256), &small).unwrap();
            let refused = registry.node(&NodeName::numbered(257), &large());
            assert!(matches!(refused, Err(RequestError::TooManyCards)));
            assert_eq!(registry.nodes().len(), 257);
        });
    }

    #[test]
    fn numbers_are_used_again_and_gids_are_not() {
        with_registry(|registry| {
            let (name, mut gids) = (NodeName::numbered(0), Vec::new());
            for _ in 0..1000 {
                gids.push(registry.describe(&name, &NodeSpec::default()).unwrap()[0].gid);
                assert_eq!(gids.iter().filter(|&&gid| registry.routes.0.card(gid).is_some()).count(), 1);
                registry.remove_node(&name).unwrap();
            }
            assert_eq!(registry.cards.len(), 65);
        });
    }
}
