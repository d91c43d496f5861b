//! The rules in force, as the hub keeps them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use softefa_device_model::profile::Resource;
use softefa_fabric::fault::{ActiveRule, ListedRule, Location, MAX_RULES, Published, Rule, RuleStats, Table};
use softefa_fabric::topology::{CardId, HostId, NodeName};
use softefa_os::clock;
use softefa_os::shm::{Others, Shared};
use softefa_os::stderr::say;

pub(crate) struct RuleSet {
    table: Table,
    last_id: u64,
    /// Holds the rules of each other host, with their seeds.
    remote_hosts: BTreeMap<HostId, Vec<(Rule, u64)>>,
    pub published: (Shared<Published>, OwnedFd),
    pub rule_stats: (Shared<RuleStats>, OwnedFd),
}

impl RuleSet {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            table: Table::default(),
            last_id: 0,
            remote_hosts: BTreeMap::new(),
            published: Shared::create("softefa-faults", Others::Read)?,
            rule_stats: Shared::create("softefa-rule-stats", Others::Write)?,
        })
    }

    fn publish(&self) -> io::Result<()> {
        let fits = self.published.0.write(&self.table);
        if fits { Ok(()) } else { Err(io::Error::other("the rules and security groups are too many")) }
    }

    /// Enters a node's `cards`, which follow all others or replace those of a node that has gone.
    pub fn set_node(&mut self, node: &NodeName, cards: Range<usize>, location: &Location) -> io::Result<()> {
        self.table.set_node(node, cards, location);
        // Until there is a fault, processes have no use for the table.
        let is_needed = self.published.0.version() > 0 || *location != Location::default();
        if is_needed { self.publish() } else { Ok(()) }
    }

    fn insert(&mut self, rule: Rule, seed: u64, is_imported: bool) -> Option<u64> {
        let stats_index =
            (0..MAX_RULES).find(|&index| self.table.rules.iter().all(|it| it.stats_index != index))?;
        self.last_id += 1;
        let rule =
            ActiveRule { id: self.last_id, stats_index, seed, added_at: clock::now(), is_imported, rule };
        self.rule_stats.0.reset(&rule);
        self.table.rules.push(rule);
        Some(self.last_id)
    }

    pub fn add(&mut self, rule: Rule, seed: u64) -> io::Result<u64> {
        let full = || io::Error::other(format!("a fabric has room for {MAX_RULES} rules"));
        let id = self.insert(rule, seed, false).ok_or_else(full)?;
        if let Err(error) = self.reconcile() {
            self.remove(&[id]);
            return Err(error);
        }
        Ok(id)
    }

    /// Removes rules, and returns their texts.
    pub fn remove(&mut self, ids: &[u64]) -> Vec<String> {
        let removed: Vec<_> =
            self.table.rules.extract_if(.., |it| ids.contains(&it.id)).map(|it| it.rule.text).collect();
        if !removed.is_empty() {
            let _ = self.reconcile();
        }
        removed
    }

    /// Removes the rule with this text, as other hosts have it.
    pub fn drop_remote(&mut self, text: &str) {
        self.remote_hosts.values_mut().for_each(|rules| rules.retain(|(rule, _)| rule.text != text));
        let _ = self.reconcile();
    }

    /// Hosts are often started with the same rules, and each must then act only once.
    fn reconcile(&mut self) -> io::Result<()> {
        let is_own = |rule: &Rule| self.own_rules().any(|it| it.rule.text == rule.text);
        let wanted: Vec<_> =
            self.remote_hosts.values().flatten().filter(|(rule, _)| !is_own(rule)).cloned().collect();
        self.table
            .rules
            .retain(|it| !it.is_imported || wanted.iter().any(|(rule, _)| rule.text == it.rule.text));
        for (rule, seed) in wanted {
            if self.table.rules.iter().all(|it| it.rule.text != rule.text)
                && self.insert(rule, seed, true).is_none()
            {
                say(format_args!("a rule of another host is left out: a fabric has room for {MAX_RULES}"));
                break;
            }
        }
        self.publish()
    }

    pub fn own_rules(&self) -> impl Iterator<Item = &ActiveRule> {
        self.table.rules.iter().filter(|it| !it.is_imported)
    }

    pub fn import(&mut self, host: HostId, rules: Vec<(Rule, u64)>) -> io::Result<()> {
        self.remote_hosts.insert(host, rules);
        self.remote_hosts.retain(|_, rules| !rules.is_empty());
        self.reconcile()
    }

    pub fn list(&self) -> Vec<ListedRule> {
        self.table
            .rules
            .iter()
            .map(|it| ListedRule {
                id: it.id,
                rule: it.rule.clone(),
                seed: it.seed,
                matches: self.rule_stats.0.matches(it),
            })
            .collect()
    }

    /// Returns the text of a rule that sets just this limit.
    pub fn rule_with_limit(&self, card: CardId, resource: Resource, limit: u64) -> Option<&str> {
        self.table.limits(card, resource).find(|&(_, its)| its == limit).map(|(it, _)| it.rule.text.as_str())
    }

    /// Returns the lowest limit that a rule sets. Asking counts as a match of each such rule.
    pub fn limit(&self, card: CardId, resource: Resource) -> Option<u64> {
        let limits =
            self.table.limits(card, resource).inspect(|(rule, _)| self.rule_stats.0.count_match(rule));
        limits.map(|(_, limit)| limit).min()
    }
}
