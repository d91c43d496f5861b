//! What the hub knows of other hosts, and tells them of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::registry::{Denial, Registry};
use crate::fault::{MAX_RULES, Placement};
use crate::topology::{HostId, MAX_HOSTS};
use crate::{CardId, CardInfo, CardTally, MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, Peer};

/// All that one host must know of another. A new one replaces the last.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub revision: u64,
    /// The cards of each.
    pub nodes: Vec<(Vec<CardInfo>, Placement)>,
    /// Each with its seed.
    pub rules: Vec<(String, u64)>,
}

struct Host {
    address: String,
    is_linked: bool,
}

#[derive(Default)]
pub(crate) struct Abroad {
    hosts: BTreeMap<HostId, Host>,
    /// Those of a forgotten host stay, so that their numbers are used again if it comes back.
    nodes: FxHashMap<NodeName, (HostId, Range<usize>)>,
    /// Of this host's roster.
    pub revision: u64,
    /// The oldest revision that a linked host has, if any is linked.
    pub noted: Option<u64>,
    /// The texts of rules that a user has cleared, and other hosts have yet to hear of.
    pub repealed: Vec<String>,
    pub peers: Vec<Peer>,
}

impl Abroad {
    fn holder_of(&self, node: &NodeName) -> Option<(HostId, &Host)> {
        self.nodes.get(node).and_then(|(host, _)| Some((*host, self.hosts.get(host)?)))
    }

    pub(super) fn check_is_free(&self, node: &NodeName) -> Result<(), Denial> {
        self.holder_of(node)
            .map_or(Ok(()), |(_, host)| Err(Denial::Abroad(node.clone(), host.address.clone())))
    }

    pub(super) fn repeal(&mut self, text: String) {
        self.repealed.extend((!self.hosts.is_empty()).then_some(text));
    }

    pub fn has_heard(&self, revision: u64) -> bool {
        self.noted.is_none_or(|noted| noted >= revision)
    }
}

impl Registry {
    pub fn roster(&self) -> Roster {
        let own = self
            .settled
            .chunk_by(|one, next| one.card.node == next.card.node && one.card.host == next.card.host);
        let node = |cards: &[CardTally]| {
            (cards.iter().map(|it| it.card.clone()).collect(), self.placement(&cards[0].card.node))
        };
        Roster {
            revision: self.abroad.revision,
            nodes: own.filter(|cards| cards[0].card.host.is_none()).map(node).collect(),
            rules: self.board.own_rules().map(|it| (it.rule.text.clone(), it.seed)).collect(),
        }
    }

    /// Changes nothing if a name is taken.
    pub fn adopt(&mut self, host: HostId, address: &str, roster: Roster) -> Result<(), Denial> {
        let rules = roster.rules.iter().map(|(text, seed)| Some((text.parse().ok()?, *seed)));
        let rules =
            rules.collect::<Option<Vec<_>>>().filter(|it| it.len() <= MAX_RULES).ok_or(Denial::OutOfTurn)?;
        let mut replaced = Vec::new();
        for (cards, _) in &roster.nodes {
            let is_its_own = |it: &CardInfo| {
                it.id.index() < MAX_CARDS && it.gid == host.gid(it.id) && it.node == cards[0].node
            };
            if !((1..=MAX_CARDS_PER_NODE).contains(&cards.len()) && cards.iter().all(is_its_own)) {
                return Err(Denial::OutOfTurn);
            }
            let name = &cards[0].node;
            match self.abroad.holder_of(name).filter(|(holder, _)| *holder != host) {
                _ if self.has_node(name) => return Err(Denial::NameUsedTwice(name.clone())),
                Some((_, Host { is_linked: true, .. })) => return Err(Denial::NameUsedTwice(name.clone())),
                // That host has started anew, under another id.
                Some((holder, _)) => replaced.push(holder),
                None => {}
            }
        }
        replaced.into_iter().for_each(|host| self.forget(host));
        self.make_room_for(host)?;
        self.abroad.hosts.insert(host, Host { address: address.into(), is_linked: true });
        self.directory.0.add_host(host);
        for (cards, placement) in roster.nodes {
            self.adopt_node(host, address, cards, &placement)?;
        }
        Ok(self.board.adopt(host, rules)?)
    }

    fn make_room_for(&mut self, host: HostId) -> Result<(), Denial> {
        if !self.abroad.hosts.contains_key(&host) && self.abroad.hosts.len() + 1 == MAX_HOSTS {
            let (&unlinked, _) =
                self.abroad.hosts.iter().find(|(_, it)| !it.is_linked).ok_or(Denial::TooManyHosts)?;
            self.forget(unlinked);
        }
        Ok(())
    }

    fn adopt_node(
        &mut self,
        host: HostId,
        address: &str,
        cards: Vec<CardInfo>,
        placement: &Placement,
    ) -> Result<(), Denial> {
        let (name, end) = (cards[0].node.clone(), self.settled.len());
        let numbers = match self.abroad.nodes.get(&name) {
            Some((holder, _)) if *holder == host && self.directory.0.card(cards[0].gid).is_some() => {
                return Ok(());
            }
            Some((_, numbers)) if numbers.len() == cards.len() => numbers.clone(),
            _ if end + cards.len() > MAX_CARDS => return Err(Denial::TooManyCards),
            _ => end..end + cards.len(),
        };
        self.board.set_node(&name, numbers.clone(), placement)?;
        for (number, card) in numbers.clone().zip(cards) {
            let card = CardInfo { id: CardId(number as u16), host: Some(address.into()), ..card };
            self.directory.0.add_card(card.gid, card.id);
            match self.settled.get_mut(number) {
                Some(tally) => tally.card = card,
                None => self.settled.push(CardTally::new(card)),
            }
        }
        self.abroad.nodes.insert(name, (host, numbers));
        Ok(())
    }

    /// Its names stay taken, since a link may heal.
    pub fn unlink(&mut self, host: HostId) {
        self.abroad.hosts.entry(host).and_modify(|host| host.is_linked = false);
    }

    pub fn forget(&mut self, host: HostId) {
        if self.abroad.hosts.remove(&host).is_some() {
            self.directory.0.remove_host(host);
            let _ = self.board.adopt(host, Vec::new());
        }
    }

    /// A user has cleared it, on this host or another.
    pub fn repeal(&mut self, text: &str) {
        let ids: Vec<_> = self.board.own_rules().filter(|it| it.rule.text == text).map(|it| it.id).collect();
        self.board.disown(text);
        self.remove_rules(&ids);
    }
}
