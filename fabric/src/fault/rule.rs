//! What a rule does, to whom, and when.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Operation;
use softefa_device_model::error::Errno;
use softefa_device_model::platform::{Condition, Mishap};
use softefa_device_model::profile::Resource;
use strum::EnumCount;

use crate::topology::NodeName;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    /// This is the rule as its user wrote it.
    pub text: String,
    pub(crate) path: PathEffects,
    /// Requests in the rule's scope fail with this `vendor_err`.
    pub(crate) status: Option<u8>,
    pub(crate) admin: Option<AdminEffects>,
    pub(crate) limits: [Option<u64>; Resource::COUNT],
    pub(crate) memlock: bool,
    pub kill: bool,
    /// A call that posts receives is held up for this long.
    pub(crate) late: Option<Duration>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) on_card: Option<CardEffect>,
    pub(crate) interrupt: Option<Mishap>,
    pub(crate) admin_timeout: Option<Duration>,

    pub(crate) from: End,
    pub(crate) to: End,
    pub(crate) both_ways: bool,
    pub(crate) operation: Option<Operation>,
    pub(crate) after: Option<Interval>,
    pub(crate) lasting: Option<Interval>,
}

/// What a rule does to packets. `loss`, `duplicate` and `reorder` are probabilities.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PathEffects {
    pub loss: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub delay: Duration,
    pub jitter: Duration,
    pub bits_per_second: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AdminEffects {
    /// `None` matches every command.
    pub opcode: Option<u8>,
    pub fail: Option<Errno>,
    pub stall: Duration,
    pub completion: Option<Mishap>,
}

/// What a rule does to a card as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CardEffect {
    Condition(Condition),
    NoKeepAlives,
    Once(Incident),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Incident {
    Reset,
    FatalError,
    Warning,
}

/// The value of `after=` or `for=`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Interval {
    Count(u64),
    Time(Duration),
}

/// One end of a path. A field that is `None` matches any node or card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct End {
    pub node: Option<NodeName>,
    pub card: Option<usize>,
}

/// Names a card by its node and its position there.
pub(crate) type CardName<'a> = (&'a NodeName, usize);

impl End {
    pub fn covers(&self, (node, card): CardName) -> bool {
        self.node.as_ref().is_none_or(|it| it == node) && self.card.is_none_or(|it| it == card)
    }
}

impl Rule {
    pub(crate) fn covers_path(&self, from: CardName, to: CardName) -> bool {
        self.from.covers(from) && self.to.covers(to)
            || self.both_ways && self.from.covers(to) && self.to.covers(from)
    }

    /// Says whether the rule loses packets or ACKs between two cards, each given by its node and position.
    pub fn loses_between(&self, one: (&NodeName, usize), other: (&NodeName, usize)) -> bool {
        (self.path.loss > 0.0 || self.silences())
            && (self.covers_path(one, other) || self.covers_path(other, one))
    }

    /// Says whether the rule slows down packets or ACKs between two cards.
    pub fn delays_between(&self, one: (&NodeName, usize), other: (&NodeName, usize)) -> bool {
        let PathEffects { delay, jitter, bits_per_second, .. } = self.path;
        (!(delay + jitter).is_zero() || bits_per_second.is_some())
            && (self.covers_path(one, other) || self.covers_path(other, one))
    }

    /// Returns the probability with which the rule loses a packet.
    pub fn loss(&self) -> f64 {
        if self.silences() { 1.0 } else { self.path.loss }
    }

    /// Ranks the rules that could explain lost packets. Another host's rule is counted there, so one without
    /// `matches` is still the last choice.
    pub fn suspicion(&self, matches: u64) -> impl Ord + use<> {
        (matches > 0, self.loss().to_bits())
    }

    /// Says whether the rule does nothing but set time-outs. Only such a rule matches when its time-out is used.
    pub(crate) fn sets_only_timeouts(&self) -> bool {
        !(self.acts_on_packets() || self.kill || self.memlock)
            && self.status.is_none()
            && self.admin.is_none()
            && self.late.is_none()
            && self.on_card.is_none()
            && self.interrupt.is_none()
            && self.limits.iter().all(Option::is_none)
    }

    /// Says whether the rule stalls any admin command on a node.
    pub fn stalls(&self, node: &NodeName) -> bool {
        self.admin.as_ref().is_some_and(|it| !it.stall.is_zero())
            && self.from.node.as_ref().is_none_or(|it| it == node)
    }

    pub fn covers_operation(&self, operation: Operation) -> bool {
        self.operation.is_none_or(|it| it == operation)
    }

    /// Returns the limit that the rule sets on a card's use of `resource`.
    pub(crate) fn limit(&self, card: CardName, resource: Resource) -> Option<u64> {
        self.limits[resource as usize].filter(|_| self.from.covers(card))
    }

    /// Says whether the rule may make a card drop what it is sent.
    pub(crate) fn silences(&self) -> bool {
        matches!(self.on_card, Some(CardEffect::Condition(_)))
    }

    pub(crate) fn acts_on_packets(&self) -> bool {
        self.path != PathEffects::default()
    }

    /// Says whether the rule's effect depends on the seed.
    pub fn is_random(&self) -> bool {
        let PathEffects { loss, duplicate, reorder, jitter, .. } = self.path;
        [loss, duplicate].iter().any(|&chance| chance > 0.0 && chance < 1.0)
            || reorder > 0.0
            || !jitter.is_zero()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedRule {
    pub id: u64,
    pub rule: Rule,
    pub seed: u64,
    /// Counts the packets, requests or commands for which the rule was in force.
    pub matches: u64,
}

impl ListedRule {
    /// Says whether the rule has put a card out of action for as long as the rule stays.
    pub fn has_killed(&self, card: (&NodeName, usize)) -> bool {
        let Self { rule, matches, .. } = self;
        rule.silences()
            && rule.from.covers(card)
            && rule.lasting.is_none()
            && (rule.after.is_none() || *matches > 0)
    }
}
