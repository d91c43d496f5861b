//! What the hub publishes about faults, and the memory in which processes keep count.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use softefa_device_model::profile::Resource;
use zerocopy::FromBytes;

use super::rule::CardName;
use super::{MAX_RULES, Rule};
use crate::seqlock::SeqLock;
use crate::topology::{CardId, MAX_CARDS, NodeName};

const MAX_BYTES: usize = 4 << 20;

/// Where EC2 has put a node. Without a zone or a group, it is not restricted by one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub zone: Option<String>,
    pub group: Option<SecurityGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecurityGroup {
    pub name: String,
    /// The group allows all traffic to and from these groups.
    pub allows: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActiveRule {
    pub id: u64,
    /// This is the index of the rule's counter in [`RuleStats`].
    pub stats_index: usize,
    pub seed: u64,
    pub added_at: u64,
    /// Says whether the rule was added on another host.
    pub is_imported: bool,
    pub rule: Rule,
}

#[derive(Serialize, Deserialize)]
struct TableNode {
    name: NodeName,
    cards: Range<usize>,
    location: Location,
}

/// The rules, and what a process must know of each card to apply them.
#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub rules: Vec<ActiveRule>,
    /// These are in the order of their cards.
    nodes: Vec<TableNode>,
}

impl Table {
    /// Enters a node's `cards`, which follow all others or replace those of a node that has gone.
    pub fn set_node(&mut self, node: &NodeName, cards: Range<usize>, location: &Location) {
        self.nodes.retain(|it| it.cards.end <= cards.start || cards.end <= it.cards.start);
        let position = self.nodes.partition_point(|it| it.cards.start < cards.start);
        self.nodes.insert(position, TableNode { name: node.clone(), cards, location: location.clone() });
    }

    fn node_of(&self, card: CardId) -> Option<&TableNode> {
        let position = self.nodes.partition_point(|it| it.cards.end <= card.index());
        self.nodes.get(position).filter(|it| it.cards.contains(&card.index()))
    }

    /// Returns each rule that limits a card's use of `resource`, with its limit.
    pub fn limits(&self, card: CardId, resource: Resource) -> impl Iterator<Item = (&ActiveRule, u64)> {
        let card_name = self.card_name(card);
        self.rules.iter().filter_map(move |it| Some((it, it.rule.limit(card_name?, resource)?)))
    }

    pub(crate) fn card_name(&self, card: CardId) -> Option<CardName<'_>> {
        self.node_of(card).map(|it| (&it.name, card.index() - it.cards.start))
    }

    fn location(&self, card: CardId) -> &Location {
        self.node_of(card).map_or(&Location { zone: None, group: None }, |it| &it.location)
    }

    pub(crate) fn group_name(&self, card: CardId) -> Option<&str> {
        self.location(card).group.as_ref().map(|group| group.name.as_str())
    }

    pub(super) fn has_groups(&self) -> bool {
        self.nodes.iter().any(|it| it.location.group.is_some())
    }

    pub(super) fn are_in_one_zone(&self, cards: [CardId; 2]) -> bool {
        let [one, other] = cards.map(|card| self.location(card).zone.as_ref());
        one.zip(other).is_none_or(|(one, other)| one == other)
    }

    /// Says whether the security groups let two cards talk. A card can always reach itself.
    pub(crate) fn groups_allow(&self, cards: [CardId; 2]) -> bool {
        let [one, other] = cards.map(|card| self.location(card).group.as_ref());
        let allows = |own: Option<&SecurityGroup>, peer: Option<&SecurityGroup>| {
            own.is_none_or(|own| peer.is_some_and(|peer| own.allows.contains(&peer.name)))
        };
        cards[0] == cards[1] || allows(one, other) && allows(other, one)
    }
}

/// The hub publishes its [`Table`] here.
pub type Published = SeqLock<MAX_BYTES>;

/// The state of the rules that all processes of a host share. Any of them may write it.
#[derive(FromBytes)]
#[repr(C)]
pub struct RuleStats {
    pub(super) matches: [AtomicU64; MAX_RULES],
    pub(super) busy_until: [BusyUntil; MAX_CARDS],
}

/// The times at which a card under a `rate` rule will have sent and received all that it has queued.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct BusyUntil {
    pub tx: AtomicU64,
    pub rx: AtomicU64,
}

impl RuleStats {
    pub fn matches(&self, rule: &ActiveRule) -> u64 {
        self.matches[rule.stats_index].load(Relaxed)
    }

    pub fn count_match(&self, rule: &ActiveRule) {
        self.matches[rule.stats_index].fetch_add(1, Relaxed);
    }

    pub fn reset(&self, rule: &ActiveRule) {
        self.matches[rule.stats_index].store(0, Relaxed);
    }
}
