//! What the hub publishes about faults, and the memory in which processes keep count.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use super::rule::CardName;
use super::{MAX_RULES, Rule};
use crate::topology::{CardId, MAX_CARDS, NodeName};

const MAX_BYTES: usize = 4 << 20;

/// Where EC2 has put a node. Without a zone or a group, it is not restricted by one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub zone: Option<String>,
    pub group: Option<SecurityGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecurityGroup {
    pub name: String,
    /// The groups with which it allows all traffic, in and out.
    pub allows: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActiveRule {
    pub id: u64,
    /// Its place in [`RuleStats::matches`].
    pub slot: usize,
    pub seed: u64,
    pub added_at: u64,
    /// It was added on another host.
    pub is_imported: bool,
    pub rule: Rule,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub rules: Vec<ActiveRule>,
    /// By [`CardId`].
    pub cards: Vec<(NodeName, usize, Placement)>,
}

impl Table {
    pub fn card_name(&self, card: CardId) -> Option<CardName<'_>> {
        self.cards.get(card.index()).map(|(node, position, _)| (node, *position))
    }

    fn placement(&self, card: CardId) -> &Placement {
        self.cards
            .get(card.index())
            .map_or(&Placement { zone: None, group: None }, |(.., placement)| placement)
    }

    pub fn has_groups(&self) -> bool {
        self.cards.iter().any(|(.., placement)| placement.group.is_some())
    }

    pub fn are_in_one_zone(&self, cards: [CardId; 2]) -> bool {
        let [one, other] = cards.map(|card| self.placement(card).zone.as_ref());
        one.zip(other).is_none_or(|(one, other)| one == other)
    }

    /// A card's packets to itself meet no group.
    pub fn groups_allow(&self, cards: [CardId; 2]) -> bool {
        let [one, other] = cards.map(|card| self.placement(card).group.as_ref());
        let allows = |own: Option<&SecurityGroup>, peer: Option<&SecurityGroup>| {
            own.is_none_or(|own| peer.is_some_and(|peer| own.allows.contains(&peer.name)))
        };
        cards[0] == cards[1] || allows(one, other) && allows(other, one)
    }
}

/// A [`Table`] under a sequence lock: the version is odd while the hub writes.
#[derive(FromBytes)]
#[repr(C)]
pub struct Published {
    version: AtomicU32,
    length: AtomicU32,
    bytes: [AtomicU8; MAX_BYTES],
}

impl Published {
    pub fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }

    /// Says whether it fitted.
    pub fn write(&self, table: &Table) -> bool {
        let Some(bytes) = postcard::to_stdvec(table).ok().filter(|bytes| bytes.len() <= MAX_BYTES) else {
            return false;
        };
        self.version.fetch_add(1, Relaxed);
        fence(Release);
        self.length.store(bytes.len() as u32, Relaxed);
        self.bytes.iter().zip(bytes).for_each(|(to, byte)| to.store(byte, Relaxed));
        self.version.fetch_add(1, Release);
        true
    }

    /// With its version. `None` while the hub is writing.
    pub fn read(&self) -> Option<(u32, Table)> {
        let version = Some(self.version.load(Acquire)).filter(|version| version % 2 == 0)?;
        let bytes: Vec<_> = self
            .bytes
            .iter()
            .take(self.length.load(Relaxed) as usize)
            .map(|byte| byte.load(Relaxed))
            .collect();
        fence(Acquire);
        (self.version() == version).then(|| Some((version, postcard::from_bytes(&bytes).ok()?)))?
    }
}

/// Any process may write it.
#[derive(FromBytes)]
#[repr(C)]
pub struct RuleStats {
    pub matches: [AtomicU64; MAX_RULES],
    /// Under a `rate`: when each card will have sent, and received, all that it has taken on.
    pub busy_until: [[AtomicU64; 2]; MAX_CARDS],
}
