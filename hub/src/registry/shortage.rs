//! Tells a process that is refused a resource what the limit is, and who holds how much.

use std::cmp::Reverse;

use softefa_device_model::profile::Resource;
use softefa_fabric::telemetry::Shortage;
use softefa_fabric::topology::{CardId, NodeUse, ProcessId};

use super::{Process, Registry, RequestError};

const HOLDERS_NAMED: usize = 3;
/// The texts that clients chose are cut to this many characters, so that the reply fits in a message.
const MAX_TEXT: usize = 200;

fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

impl Process {
    /// Unused credit has been taken back by now, so all that is granted is in use.
    fn amount_held(&self, card: CardId, resource: Resource) -> u64 {
        match resource {
            Resource::Qp => self.qps.iter().filter(|(on, _)| *on == card).count() as u64,
            _ => self.granted[card.index() - self.cards.start][resource as usize],
        }
    }

    fn name(&self, is_asking: bool) -> String {
        let program = shortened(&self.info.program);
        match self.info.pid {
            _ if self.info.node_use == NodeUse::Exclusive => "the guest".into(),
            _ if is_asking => "this process".into(),
            Some(pid) => format!("{program} {pid}"),
            None => program,
        }
    }
}

impl Registry {
    /// Returns the error for `asking`, which cannot have `wanted` more under the card's `limit`.
    pub(super) fn shortage(
        &self,
        asking: ProcessId,
        card: CardId,
        resource: Resource,
        wanted: u64,
        limit: u64,
    ) -> RequestError {
        let users = self.processes.iter().filter(|(_, user)| user.cards.contains(&card.index()));
        let mut holders: Vec<_> = users
            .map(|(&id, user)| (user.name(id == asking), user.amount_held(card, resource)))
            .filter(|&(_, amount)| amount > 0)
            .collect();
        holders.sort_by_key(|&(_, amount)| Reverse(amount));
        let others = holders.split_off(holders.len().min(HOLDERS_NAMED));
        let shortage = Shortage {
            resource,
            wanted,
            limit,
            rule: self.rule_set.rule_with_limit(card, resource, limit).map(shortened),
            holders,
            others: (others.len(), others.iter().map(|(_, amount)| amount).sum()),
        };
        RequestError::Exhausted(resource, Some(Box::new(shortage)))
    }
}
