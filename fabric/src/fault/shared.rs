//! The state of the rules that all ports of a process have in common.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use az::SaturatingAs;
use rustc_hash::FxHashMap;
use softefa_device_model::abi::Operation;
use softefa_os::clock;
use softefa_os::shm::Shared;
use softefa_os::sync::locked;

use super::rule::{CardEffect, CardName, Interval, Rule};
use super::table::{ActiveRule, Published, RuleStats};
use crate::topology::CardId;
use softefa_device_model::platform::Condition;

/// No real queue under a `rate` rule holds more than this.
const LONGEST_QUEUE_BITS: f64 = 8e8;

static ARE_RECEIVES_WATCHED: AtomicBool = AtomicBool::new(false);

pub(crate) fn watch_receives() {
    ARE_RECEIVES_WATCHED.store(true, Relaxed);
}

/// Says whether a rule or a trace may care when receives are posted. Unlike asking a port, it needs no lock.
#[inline]
pub fn are_receives_watched() -> bool {
    ARE_RECEIVES_WATCHED.load(Relaxed)
}

/// Hears the text of each rule that comes into force.
pub(crate) type OnStart = Box<dyn Fn(&str) + Send + Sync>;

/// The state of a rule's `after=` and `for=` in this process.
#[derive(Default)]
struct TriggerState {
    seen: u64,
    start: Option<Start>,
    /// This has a bit for each card on which a rule with a [`CardEffect`] has had it.
    struck_cards: u32,
}

/// The point at which a rule came into force.
#[derive(Clone, Copy)]
struct Start {
    count: u64,
    time: u64,
}

pub(crate) struct SharedRules {
    pub published: Shared<Published>,
    pub(crate) rule_stats: Shared<RuleStats>,
    states: Mutex<FxHashMap<u64, TriggerState>>,
    /// These rules act on the process or on its cards, and not on a path.
    pub(super) on_process: Mutex<Vec<ActiveRule>>,
    /// A rule counts the requests that are posted or served.
    watches_requests: AtomicBool,
    /// This has a bit for each card that has been removed. It stays so until whoever used it has let go.
    pub(super) removed_cards: AtomicU32,
    on_start: Option<OnStart>,
}

impl SharedRules {
    pub fn new(
        published: Shared<Published>,
        rule_stats: Shared<RuleStats>,
        on_start: Option<OnStart>,
    ) -> Self {
        let (states, on_process, watches_requests, removed_cards) = Default::default();
        Self { published, rule_stats, states, on_process, watches_requests, removed_cards, on_start }
    }

    /// Takes up a new set of rules.
    pub(super) fn update(&self, rules: &[ActiveRule]) {
        let watches = |it: &ActiveRule| it.rule.kill || it.rule.on_card.is_some();
        let is_on_process = |it: &&ActiveRule| {
            watches(it) || it.rule.late.or(it.rule.admin_timeout).is_some() || it.rule.interrupt.is_some()
        };
        *locked(&self.on_process) = rules.iter().filter(is_on_process).cloned().collect();
        self.watches_requests
            .store(rules.iter().any(watches) || self.removed_cards.load(Relaxed) != 0, Relaxed);
        if rules.iter().any(|it| it.rule.late.is_some()) {
            watch_receives();
        }
        // A later id may be that of a rule which another port has seen first.
        let newest = rules.iter().map(|it| it.id).max();
        locked(&self.states).retain(|id, _| Some(*id) > newest || rules.iter().any(|it| it.id == *id));
    }

    #[inline]
    pub fn watches_requests(&self) -> bool {
        self.watches_requests.load(Relaxed)
    }

    /// Counts a request that the process posts or serves, and returns the text of a rule that kills it there.
    pub fn count_request(&self, card: CardName, operation: Operation) -> Option<String> {
        for it in locked(&self.on_process)
            .iter()
            .filter(|it| it.rule.on_card.is_some() && it.rule.from.covers(card))
        {
            locked(&self.states).entry(it.id).or_default().seen += 1;
        }
        let is_about = |rule: &Rule| rule.kill && rule.from.covers(card) && rule.covers_operation(operation);
        locked(&self.on_process)
            .iter()
            .find(|it| is_about(&it.rule) && self.is_in_force(it))
            .map(|it| it.rule.text.clone())
    }

    /// Counts a call that posts receives, and returns how long it is held up.
    pub fn receive_delay(&self, card: CardName) -> Duration {
        let delay =
            |it: &ActiveRule| it.rule.late.filter(|_| it.rule.from.covers(card) && self.is_in_force(it));
        locked(&self.on_process).iter().filter_map(delay).sum()
    }

    /// Calls `apply` with the effect of each rule that is in force for a card, and with whether it has struck that
    /// card before. `apply` returns whether it now has.
    pub(super) fn apply_to_card(&self, card: CardName, mut apply: impl FnMut(CardEffect, bool) -> bool) {
        for active in locked(&self.on_process).iter().filter(|it| it.rule.from.covers(card)) {
            let Some(effect) = active.rule.on_card else { continue };
            let states = &mut locked(&self.states);
            let (state, bit) = (states.entry(active.id).or_default(), 1 << card.1);
            let has_struck = state.struck_cards & bit != 0;
            if self.is_due(active, state) && apply(effect, has_struck) && !has_struck {
                state.struck_cards |= bit;
                self.rule_stats.count_match(active);
            }
        }
    }

    pub(super) fn condition_by_rules(&self, card: CardName) -> Condition {
        let mut worst = Condition::Working;
        self.apply_to_card(card, |effect, _| {
            let CardEffect::Condition(condition) = effect else { return false };
            worst = worst.max(condition);
            true
        });
        worst
    }

    #[cold]
    pub fn condition(&self, card: CardName) -> Condition {
        let (condition, bit) = (self.condition_by_rules(card), 1 << card.1);
        if condition == Condition::Removed {
            self.removed_cards.fetch_or(bit, Relaxed);
        }
        if self.removed_cards.load(Relaxed) & bit == 0 { condition } else { Condition::Removed }
    }

    /// Counts one more packet, request or command in the rule's scope, and says whether the rule applies to
    /// it.
    pub(super) fn is_in_force(&self, active: &ActiveRule) -> bool {
        let has_timing = active.rule.after.or(active.rule.lasting).is_some();
        let in_force = !has_timing && self.on_start.is_none() || self.is_triggered(active);
        if in_force {
            self.rule_stats.count_match(active);
        }
        in_force
    }

    fn is_triggered(&self, active: &ActiveRule) -> bool {
        let states = &mut locked(&self.states);
        let state = states.entry(active.id).or_default();
        let is_due = self.is_due(active, state);
        state.seen += 1;
        is_due
    }

    fn is_due(&self, active: &ActiveRule, state: &mut TriggerState) -> bool {
        let (now, seen) = (clock::now(), state.seen);
        if state.start.is_none() {
            state.start = match active.rule.after.unwrap_or(Interval::Time(Duration::ZERO)) {
                Interval::Count(count) => (seen >= count).then_some(Start { count: seen, time: now }),
                Interval::Time(delay) => {
                    let time = active.added_at + delay.as_nanos().saturating_as::<u64>();
                    (now >= time).then_some(Start { count: seen, time })
                }
            };
            if let Some(on_start) = self.on_start.as_ref().filter(|_| state.start.is_some()) {
                on_start(&active.rule.text);
            }
        }
        state.start.is_some_and(|start| match active.rule.lasting {
            Some(Interval::Count(count)) => seen - start.count < count,
            Some(Interval::Time(time)) => u128::from(now - start.time) < time.as_nanos(),
            None => true,
        })
    }

    /// Queues `bits` on a card whose rate is limited, and returns the time until the last of them has
    /// passed.
    pub(super) fn queue(&self, card: CardId, is_arriving: bool, bits: f64, per_second: f64) -> Duration {
        let nanoseconds = |bits: f64| (bits / per_second * 1e9).saturating_as::<u64>();
        let now = clock::now();
        let needed = nanoseconds(bits);
        // Any process can write that time, so one that no real queue would reach is not believed.
        let horizon = now.saturating_add(nanoseconds(LONGEST_QUEUE_BITS));
        let book = |busy_until: u64| {
            if (now..horizon).contains(&busy_until) { busy_until } else { now }.saturating_add(needed)
        };
        let queues = &self.rule_stats.busy_until[card.index()];
        let busy_until = if is_arriving { &queues.rx } else { &queues.tx };
        let before = busy_until.fetch_update(Relaxed, Relaxed, |it| Some(book(it))).unwrap_or(0);
        Duration::from_nanos(book(before) - now)
    }
}
