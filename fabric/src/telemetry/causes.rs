//! The causes that lie outside a card: who has used up its resources, and what keeps its packets from a peer.

use std::fmt;

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Operation;
use softefa_device_model::error::cure_for_shortage;
use softefa_device_model::profile::Resource;

use crate::fault::{ActiveRule, RuleStats, Table};
use crate::topology::{CardId, CardInfo};

/// Why the hub could not grant a resource.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shortage {
    pub resource: Resource,
    pub wanted: u64,
    pub limit: u64,
    /// This is the text of the rule that set the limit, unless that is the card's own.
    pub rule: Option<String>,
    /// Names those who hold the most, each with its amount.
    pub holders: Vec<(String, u64)>,
    /// These are the number of the other holders, and the sum of their amounts.
    pub others: (usize, u64),
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, wanted, limit, rule, holders, others } = self;
        match rule {
            Some(rule) => write!(f, "the rule `{rule}` leaves the card {limit} {resource}"),
            None => write!(f, "the card has {limit} {resource}"),
        }?;
        write!(f, ", and this call needs {wanted}")?;
        for (position, (holder, amount)) in holders.iter().enumerate() {
            write!(f, "{} {holder} holds {amount}", if position == 0 { ";" } else { "," })?;
        }
        match others {
            (0, _) => {}
            (1, amount) => write!(f, ", and another process holds {amount}")?,
            (count, amount) => write!(f, ", and {count} other processes hold {amount}")?,
        }
        write!(f, "; {}", cure_for_shortage(*resource))
    }
}

/// What loses the packets between two cards.
pub(super) struct Blockage {
    pub fix: String,
    pub rule: Option<String>,
}

impl Blockage {
    /// `own` is at `position` on its node. `is_remote` says that `peer` is on another host.
    pub fn find(
        table: &Table,
        stats: &RuleStats,
        operation: Option<Operation>,
        own: &CardInfo,
        position: usize,
        peer: CardId,
        is_remote: bool,
    ) -> Option<Self> {
        const CUT_LINK: &str = "the link to the peer's host is cut, and `softefa status` says why";
        let cut_link = || is_remote.then(|| Self { fix: CUT_LINK.into(), rule: None });
        // The table is empty on a fabric without rules or groups.
        let Some(peer_name @ (peer_node, peer_position)) = table.card_name(peer) else { return cut_link() };
        if !table.groups_allow([own.id, peer]) {
            let [own_group, peer_group] = [own.id, peer].map(|card| match table.group_name(card) {
                Some(name) => format!("the security group `{name}`"),
                None => "no security group".into(),
            });
            let fix = format!(
                "{} is in {own_group} and {peer_node} is in {peer_group}; each must be in a group that \
                 allows all traffic to and from the other's",
                own.node
            );
            return Some(Self { fix, rule: None });
        }
        let losing = table.rules.iter().filter(|ActiveRule { rule, .. }| {
            rule.loses_between((&own.node, position), peer_name)
                && operation.is_none_or(|it| rule.covers_operation(it))
        });
        let Some(ActiveRule { rule, .. }) = losing.max_by_key(|it| it.rule.suspicion(stats.matches(it)))
        else {
            return cut_link();
        };
        let mut fix = format!(
            "the rule `{}` drops packets between card {position} ({}) of {} and card {peer_position} of \
             {peer_node}",
            rule.text,
            own.device_name(),
            own.node
        );
        if is_remote && rule.loss() < 1.0 {
            fix += &format!(", or else {CUT_LINK}");
        }
        Some(Self { fix, rule: Some(rule.text.clone()) })
    }
}
