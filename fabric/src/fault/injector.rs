//! Applies the rules to one process's packets, requests and commands.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use az::{SaturatingAs, WrappingAs};
use rustc_hash::FxHashMap;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Operation, Status};
use softefa_device_model::platform::{AdminFault, Attempt, FaultAction};
use softefa_device_model::profile::Resource;
use softefa_os::clock;
use softefa_os::shm::Shared;

use super::rule::{CardName, Interval, Rule};
use super::table::{ActiveRule, Published, RuleStats, Table};
use crate::topology::CardId;

const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
/// A reordered packet is held long enough for the next message of a busy program to pass it.
const SHORTEST_HOLD: Duration = Duration::from_micros(50);
const LONGEST_HOLD: Duration = Duration::from_micros(500);

/// No real queue under a `rate` rule holds more than this.
const LONGEST_QUEUE_BITS: f64 = 8e8;

/// The state of a rule's `after=` and `for=` in this process.
#[derive(Default)]
struct TriggerState {
    seen: u64,
    start: Option<Start>,
}

/// The point at which a rule came into force.
#[derive(Clone, Copy)]
struct Start {
    count: u64,
    time: u64,
}

struct Triggers {
    rule_stats: Shared<RuleStats>,
    states: FxHashMap<u64, TriggerState>,
}

impl Triggers {
    /// Counts one more packet, request or command in the rule's scope, and says whether the rule applies to
    /// it.
    fn is_in_force(&mut self, active: &ActiveRule) -> bool {
        let state = self.states.entry(active.id).or_default();
        let now = clock::now();
        let seen = state.seen;
        state.seen += 1;
        if state.start.is_none() {
            state.start = match active.rule.after.unwrap_or(Interval::Time(Duration::ZERO)) {
                Interval::Count(count) => (seen >= count).then_some(Start { count: seen, time: now }),
                Interval::Time(delay) => {
                    let time = active.added_at + delay.as_nanos().saturating_as::<u64>();
                    (now >= time).then_some(Start { count: seen, time })
                }
            };
        }
        let in_force = state.start.is_some_and(|start| match active.rule.lasting {
            Some(Interval::Count(count)) => seen - start.count < count,
            Some(Interval::Time(time)) => u128::from(now - start.time) < time.as_nanos(),
            None => true,
        });
        if in_force {
            self.rule_stats.count_match(active);
        }
        in_force
    }

    /// Queues `bits` on a card whose rate is limited, and returns the time until the last of them has
    /// passed.
    fn queue(&self, card: CardId, is_arriving: bool, bits: f64, per_second: f64) -> Duration {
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

/// A packet's random numbers. They depend on nothing that timing could change.
struct Rng(u64);

impl Rng {
    fn new(active: &ActiveRule, ends: [CardName; 2], attempt: &Attempt) -> Self {
        let mut rng = Self(active.seed);
        // Cards go in by name, because a card's number depends on the order in which nodes and hosts came.
        let cards = ends.map(|(node, position)| node.as_str().bytes().chain([position.wrapping_as::<u8>()]));
        let text = cards.into_iter().flatten().chain(active.rule.text.bytes()).map(u64::from);
        for word in [attempt.request, attempt.offset.into(), attempt.retries.into()].into_iter().chain(text) {
            rng.0 = rng.next() ^ word;
        }
        rng
    }

    /// This is SplitMix64, written out so that a seed means the same in every release.
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Returns a number that is at least 0 and less than 1.
    fn next_fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

pub(crate) struct Injector {
    published: Shared<Published>,
    version: u32,
    table: Table,
    has_faults: bool,
    triggers: Triggers,
}

impl Injector {
    pub fn new(published: Shared<Published>, rule_stats: Shared<RuleStats>) -> Self {
        let triggers = Triggers { rule_stats, states: FxHashMap::default() };
        Self { published, version: 0, table: Table::default(), has_faults: false, triggers }
    }

    /// Reloads the rules if they have changed. Otherwise it costs one load.
    #[inline]
    pub fn refresh(&mut self) {
        if self.published.version() != self.version {
            self.reload();
        }
    }

    #[cold]
    fn reload(&mut self) {
        // A hub that was killed while it wrote never finishes.
        let mut attempts = (0..1000).map(|_| self.published.read().ok_or_else(std::thread::yield_now));
        let Some(read) = attempts.find_map(Result::ok) else { return };
        (self.version, self.table) = read;
        let rules = &self.table.rules;
        self.triggers.states.retain(|id, _| rules.iter().any(|it| it.id == *id));
        self.has_faults = self.table.has_groups()
            || rules.iter().any(|it| it.rule.acts_on_packets() || it.rule.status.is_some());
    }

    pub fn has_faults(&self) -> bool {
        self.has_faults
    }

    pub fn are_in_one_zone(&self, cards: [CardId; 2]) -> bool {
        self.table.are_in_one_zone(cards)
    }

    pub fn fault_action(&mut self, cards @ [from, to]: [CardId; 2], attempt: &Attempt) -> FaultAction {
        let mut action = FaultAction { is_lost: !self.table.groups_allow(cards), ..FaultAction::default() };
        let Some((source, target)) = self.table.card_name(from).zip(self.table.card_name(to)) else {
            return action;
        };
        for active @ ActiveRule { rule, .. } in &self.table.rules {
            let (there, back) = (rule.covers_path(source, target), rule.covers_path(target, source));
            if !((there || back)
                && rule.acts_on_packets()
                && rule.covers_operation(attempt.operation)
                && self.triggers.is_in_force(active))
            {
                continue;
            }
            let mut rng = Rng::new(active, [source, target], attempt);
            let path = &rule.path;
            let [loss, loss_back, duplicate, reorder, hold, jitter, jitter_back] =
                std::array::from_fn(|_| rng.next_fraction());
            if there {
                action.is_lost |= loss < path.loss;
                action.is_repeated |= duplicate < path.duplicate;
                let held = if reorder < path.reorder {
                    SHORTEST_HOLD + (LONGEST_HOLD - SHORTEST_HOLD).mul_f64(hold)
                } else {
                    Duration::ZERO
                };
                action.delay += path.delay + path.jitter.mul_f64(jitter) + held;
            }
            if back {
                action.ack_is_lost |= loss_back < path.loss;
                action.ack_delay += path.delay + path.jitter.mul_f64(jitter_back);
            }
            // The data of a read travels back. It queues on the card that the rule names.
            let is_read = attempt.operation == Operation::Read;
            if let Some(rate) = path.bits_per_second.filter(|_| if is_read { back } else { there }) {
                let (sender, card_name, receiver) =
                    if is_read { (to, target, from) } else { (from, source, to) };
                let is_arriving = !rule.from.covers(card_name)
                    || rule.from == Default::default() && rule.to != Default::default();
                action.delay += self.triggers.queue(
                    if is_arriving { receiver } else { sender },
                    is_arriving,
                    8.0 * f64::from(attempt.length),
                    rate,
                );
            }
        }
        action
    }

    /// Returns the matching rules in order, whether or not they are in force.
    fn select(table: &Table, is_about: impl Fn(&Rule) -> bool) -> impl Iterator<Item = &ActiveRule> {
        table.rules.iter().filter(move |it| is_about(&it.rule))
    }

    pub fn injected_status(&mut self, [from, to]: [CardId; 2], operation: Operation) -> Option<Status> {
        let (from, to) = self.table.card_name(from).zip(self.table.card_name(to))?;
        let rules = Self::select(&self.table, |rule| {
            rule.status.is_some() && rule.covers_path(from, to) && rule.covers_operation(operation)
        });
        // Every rule counts the request, and the last that is in force decides.
        Status::from_repr(
            rules.filter(|it| self.triggers.is_in_force(it)).fold(None, |_, it| it.rule.status)?,
        )
    }

    pub fn retry_timeout(&mut self, [from, to]: [CardId; 2]) -> Duration {
        let covers = |rule: &Rule| {
            self.table
                .card_name(from)
                .zip(self.table.card_name(to))
                .is_some_and(|(from, to)| rule.covers_path(from, to))
        };
        let latest = Self::select(&self.table, |rule| rule.timeout.is_some() && covers(rule)).last();
        let Some(latest) = latest else { return DEFAULT_RETRY_TIMEOUT };
        self.triggers.rule_stats.matches[latest.stats_index].fetch_max(1, Relaxed);
        latest.rule.timeout.unwrap_or(DEFAULT_RETRY_TIMEOUT)
    }

    pub fn admin_fault(&mut self, card: CardId, opcode: Opcode) -> AdminFault {
        let mut total = AdminFault::default();
        let Some(card_name) = self.table.card_name(card) else { return total };
        for active in Self::select(&self.table, |rule| rule.from.covers(card_name)) {
            if let Some(admin) =
                active.rule.admin.as_ref().filter(|admin| admin.opcode.is_none_or(|it| it == opcode as u8))
                && self.triggers.is_in_force(active)
            {
                total = AdminFault { stall: total.stall + admin.stall, fail: total.fail.or(admin.fail) };
            }
        }
        total
    }

    pub fn has_limit(&self, card: CardId, resource: Resource) -> bool {
        self.table.card_name(card).is_some_and(|card_name| {
            self.table.rules.iter().any(|it| it.rule.limit(card_name, resource).is_some())
        })
    }

    pub fn enforces_memlock(&mut self, card: CardId) -> bool {
        let Some(card_name) = self.table.card_name(card) else { return false };
        // This must not stop at the first rule, because each counts the request.
        Self::select(&self.table, |rule| rule.memlock && rule.from.covers(card_name))
            .filter(|it| self.triggers.is_in_force(it))
            .count()
            > 0
    }
}
