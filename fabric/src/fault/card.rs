//! The rules that concern a card as a device, and not the paths that lead to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softefa_device_model::platform::{Condition, Mishap};
use softefa_os::sync::locked;

use super::rule::{CardEffect, CardName, Incident};
use super::shared::SharedRules;
use super::table::ActiveRule;
use crate::topology::NodeName;

pub struct CardRules {
    pub(crate) rules: Arc<SharedRules>,
    pub(crate) node: NodeName,
    pub(crate) card: usize,
}

impl CardRules {
    fn name(&self) -> CardName<'_> {
        (&self.node, self.card)
    }

    pub fn condition(&self) -> Condition {
        if self.rules.watches_requests() { self.rules.condition(self.name()) } else { Condition::Working }
    }

    /// Ends a removal, unless its rule is still in force, and says whether it did.
    pub fn plug_in(&self) -> bool {
        let may_return = self.rules.condition_by_rules(self.name()) != Condition::Removed;
        self.rules.removed_cards.fetch_and(!(u32::from(may_return) << self.card), Relaxed);
        may_return
    }

    /// Offers `happen` each incident that is due, until it returns true for that one.
    pub fn offer_incidents(&self, mut happen: impl FnMut(Incident) -> bool) {
        let mut due = Vec::new();
        if self.rules.watches_requests() {
            self.rules.apply_to_card(self.name(), |effect, has_struck| {
                due.extend(if let (CardEffect::Once(incident), false) = (effect, has_struck) {
                    Some(incident)
                } else {
                    None
                });
                false
            });
        }
        // An incident raises an interrupt, for which the rules are asked again.
        for incident in due.into_iter().filter(|&it| happen(it)) {
            let mut is_new = true;
            self.rules.apply_to_card(self.name(), |effect, has_struck| {
                effect == CardEffect::Once(incident) && !has_struck && std::mem::take(&mut is_new)
            });
        }
    }

    pub fn drops_keep_alive(&self) -> bool {
        let mut drops = false;
        self.rules.apply_to_card(self.name(), |effect, _| {
            drops |= effect == CardEffect::NoKeepAlives;
            effect == CardEffect::NoKeepAlives
        });
        drops
    }

    /// Counts an interrupt, and returns what happens to it.
    pub fn interrupt(&self) -> Option<Mishap> {
        let mishap = |it: &ActiveRule| {
            it.rule.interrupt.filter(|_| it.rule.from.covers(self.name()) && self.rules.is_in_force(it))
        };
        // Every rule counts the interrupt, and the last that is in force decides.
        locked(&self.rules.on_process).iter().filter_map(mishap).reduce(|_, later| later)
    }

    pub fn admin_timeout(&self) -> Option<Duration> {
        let rules = locked(&self.rules.on_process);
        let latest =
            rules.iter().rfind(|it| it.rule.admin_timeout.is_some() && it.rule.from.covers(self.name()))?;
        if latest.rule.sets_only_timeouts() {
            self.rules.rule_stats.matches[latest.stats_index].fetch_max(1, Relaxed);
        }
        latest.rule.admin_timeout
    }
}
