//! The rules in force, as the hub keeps them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use softefa_device_model::Resource;

use super::table::{ActiveRule, Network, Published, Scores, Table};
use super::{MAX_RULES, Rule};
use crate::shared::{Others, Shared};
use crate::{CardId, CardInfo};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedRule {
    pub id: u64,
    pub rule: Rule,
    pub seed: u64,
    /// The packets, requests or commands that it was in force for.
    pub matches: u64,
}

pub(crate) struct Board {
    network: Network,
    table: Table,
    last_id: u64,
    pub published: (Shared<Published>, OwnedFd),
    pub scores: (Shared<Scores>, OwnedFd),
}

impl Board {
    pub fn new(network: Network) -> io::Result<Self> {
        Ok(Self {
            table: Table { groups: network.groups.clone(), ..Table::default() },
            network,
            last_id: 0,
            published: Shared::create("softefa-faults", Others::Read)?,
            scores: Shared::create("softefa-scores", Others::Write)?,
        })
    }

    fn publish(&self) -> io::Result<()> {
        let fits = self.published.0.write(&self.table);
        if fits { Ok(()) } else { Err(io::Error::other("the rules and security groups are too many")) }
    }

    pub fn add_node(&mut self, first_card: &CardInfo, cards: usize) -> io::Result<()> {
        let node = &first_card.node;
        let placement =
            self.network.placements.iter().find(|(it, _)| it == node).map(|(_, placement)| *placement);
        self.table
            .cards
            .extend((0..cards).map(|position| (node.clone(), position, placement.unwrap_or_default())));
        // Until there is a fault, processes have no use for the table.
        let is_needed =
            self.last_id > 0 || self.network.placements.iter().any(|(_, it)| *it != Default::default());
        if is_needed { self.publish() } else { Ok(()) }
    }

    pub fn add(&mut self, rule: Rule, seed: u64) -> io::Result<u64> {
        let free = (0..MAX_RULES).find(|&slot| self.table.rules.iter().all(|it| it.slot != slot));
        let slot =
            free.ok_or_else(|| io::Error::other(format!("a fabric has room for {MAX_RULES} rules")))?;
        self.scores.0.matches[slot].store(0, Relaxed);
        self.last_id += 1;
        self.table.rules.push(ActiveRule { id: self.last_id, slot, seed, added_at: super::now(), rule });
        self.publish().inspect_err(|_| drop(self.table.rules.pop())).map(|()| self.last_id)
    }

    pub fn remove(&mut self, ids: &[u64]) {
        if self.table.rules.extract_if(.., |it| ids.contains(&it.id)).count() > 0 {
            let _ = self.publish();
        }
    }

    pub fn list(&self) -> Vec<ListedRule> {
        let matches = |slot: usize| self.scores.0.matches[slot].load(Relaxed);
        self.table
            .rules
            .iter()
            .map(|it| ListedRule {
                id: it.id,
                rule: it.rule.clone(),
                seed: it.seed,
                matches: matches(it.slot),
            })
            .collect()
    }

    /// The lowest that a rule sets. Asking counts as a match.
    pub fn limit(&self, card: CardId, resource: Resource) -> Option<u64> {
        let site = self.table.site(card)?;
        let covering = self.table.rules.iter().filter(|it| it.rule.from.covers(site));
        let limits = covering.filter_map(|it| {
            it.rule.limits[resource as usize]
                .inspect(|_| _ = self.scores.0.matches[it.slot].fetch_add(1, Relaxed))
        });
        limits.min()
    }
}
