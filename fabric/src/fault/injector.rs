//! Applies the rules to one port's packets, requests and commands.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use az::{Az, WrappingAs};
use rustc_hash::FxHashMap;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Operation, Status};
use softefa_device_model::platform::{AdminFault, Attempt, FaultAction};
use softefa_device_model::profile::Resource;

use super::rule::{CardName, Rule};
use super::shared::SharedRules;
use super::table::{ActiveRule, Table};
use crate::topology::CardId;

const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
/// A packet that is reordered or lost is overtaken by 1, 2, 4, 8 or 16 others.
const OVERTAKINGS: f64 = 5.0;
/// If they do not come, a reordered packet is still held for a time in this range, and the card may add to it.
const SHORTEST_HOLD: Duration = Duration::from_micros(50);
const LONGEST_HOLD: Duration = Duration::from_micros(500);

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

/// A rule that covers the path between two cards, in one direction or in both.
struct Match {
    /// This is the rule's index in the table.
    rule: usize,
    there: bool,
    back: bool,
    is_random: bool,
}

/// What the table says of the path from one card to another. It is worked out once, so that a packet pays
/// only for the rules that concern it.
#[derive(Default)]
struct PathRules {
    is_blocked: bool,
    on_packets: Vec<Match>,
    with_status: Vec<usize>,
    with_timeout: Option<usize>,
}

impl PathRules {
    fn find(table: &Table, cards @ [from, to]: [CardId; 2]) -> Self {
        let mut found = Self { is_blocked: !table.groups_allow(cards), ..Self::default() };
        let Some((source, target)) = table.card_name(from).zip(table.card_name(to)) else { return found };
        for (index, ActiveRule { rule, .. }) in table.rules.iter().enumerate() {
            let (there, back) = (rule.covers_path(source, target), rule.covers_path(target, source));
            if (there || back) && rule.acts_on_packets() {
                found.on_packets.push(Match { rule: index, there, back, is_random: rule.is_random() });
            }
            found.with_status.extend((there && rule.status.is_some()).then_some(index));
            found.with_timeout = (there && rule.timeout.is_some()).then_some(index).or(found.with_timeout);
        }
        found
    }
}

#[derive(Default)]
struct Paths(FxHashMap<[CardId; 2], PathRules>);

impl Paths {
    fn between(&mut self, table: &Table, cards: [CardId; 2]) -> &PathRules {
        self.0.entry(cards).or_insert_with(|| PathRules::find(table, cards))
    }
}

pub(crate) struct Injector {
    shared: Arc<SharedRules>,
    version: u32,
    table: Table,
    paths: Paths,
    has_faults: bool,
}

impl Injector {
    pub fn new(shared: Arc<SharedRules>) -> Self {
        Self { shared, version: 0, table: Table::default(), paths: Paths::default(), has_faults: false }
    }

    /// Reloads the rules if they have changed. Otherwise it costs one load.
    #[inline]
    pub fn refresh(&mut self) {
        if self.shared.published.version() != self.version {
            self.reload();
        }
    }

    #[cold]
    fn reload(&mut self) {
        // A hub that was killed while it wrote never finishes.
        let mut attempts = (0..1000).map(|_| self.shared.published.read().ok_or_else(std::thread::yield_now));
        let Some(read) = attempts.find_map(Result::ok) else { return };
        (self.version, self.table) = read;
        let rules = &self.table.rules;
        self.shared.update(rules);
        self.paths.0.clear();
        self.has_faults = self.table.has_groups()
            || rules
                .iter()
                .any(|it| it.rule.acts_on_packets() || it.rule.status.is_some() || it.rule.silences());
    }

    #[inline]
    pub fn has_faults(&self) -> bool {
        self.has_faults
    }

    pub fn are_in_one_zone(&self, cards: [CardId; 2]) -> bool {
        self.table.are_in_one_zone(cards)
    }

    pub fn fault_action(&mut self, cards @ [from, to]: [CardId; 2], attempt: &Attempt) -> FaultAction {
        let PathRules { is_blocked, on_packets, .. } = self.paths.between(&self.table, cards);
        let mut action = FaultAction { is_lost: *is_blocked, ..FaultAction::default() };
        action.overtaking.is_first_attempt = attempt.retries == 0;
        let Some((source, target)) = self.table.card_name(from).zip(self.table.card_name(to)) else {
            return action;
        };
        for &Match { rule, there, back, is_random } in on_packets {
            let active @ ActiveRule { rule, .. } = &self.table.rules[rule];
            if !(rule.covers_operation(attempt.operation) && self.shared.is_in_force(active)) {
                continue;
            }
            let path = &rule.path;
            let [loss, loss_back, duplicate, reorder, hold, jitter, jitter_back, overtaking] = if is_random {
                let mut rng = Rng::new(active, [source, target], attempt);
                std::array::from_fn(|_| rng.next_fraction())
            } else {
                Default::default()
            };
            let part_of = |whole: Duration, part| if whole.is_zero() { whole } else { whole.mul_f64(part) };
            if there {
                action.is_lost |= loss < path.loss;
                action.is_repeated |= duplicate < path.duplicate;
                action.delay += path.delay + part_of(path.jitter, jitter);
                if reorder < path.reorder {
                    action.overtaking.longest_wait +=
                        SHORTEST_HOLD + part_of(LONGEST_HOLD - SHORTEST_HOLD, hold);
                }
                if reorder < path.reorder || loss < path.loss && path.loss < 1.0 {
                    action.overtaking.packets = 1 << (overtaking * OVERTAKINGS).az::<u8>();
                }
            }
            if back {
                action.ack_is_lost |= loss_back < path.loss;
                action.ack_delay += path.delay + part_of(path.jitter, jitter_back);
            }
            // The data of a read travels back. It queues on the card that the rule names.
            let is_read = attempt.operation == Operation::Read;
            if let Some(rate) = path.bits_per_second.filter(|_| if is_read { back } else { there }) {
                let (sender, card_name, receiver) =
                    if is_read { (to, target, from) } else { (from, source, to) };
                let is_arriving = !rule.from.covers(card_name)
                    || rule.from == Default::default() && rule.to != Default::default();
                action.delay += self.shared.queue(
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

    pub fn injected_status(&mut self, cards: [CardId; 2], operation: Operation) -> Option<Status> {
        let rules =
            self.paths.between(&self.table, cards).with_status.iter().map(|&it| &self.table.rules[it]);
        // Every rule counts the request, and the last that is in force decides.
        let in_force = rules.filter(|it| it.rule.covers_operation(operation) && self.shared.is_in_force(it));
        Status::from_repr(in_force.fold(None, |_, it| it.rule.status)?)
    }

    pub fn retry_timeout(&mut self, cards: [CardId; 2]) -> Duration {
        let latest = self.paths.between(&self.table, cards).with_timeout.map(|it| &self.table.rules[it]);
        let Some(latest) = latest else { return DEFAULT_RETRY_TIMEOUT };
        if latest.rule.sets_only_timeouts() {
            self.shared.rule_stats.matches[latest.stats_index].fetch_max(1, Relaxed);
        }
        latest.rule.timeout.unwrap_or(DEFAULT_RETRY_TIMEOUT)
    }

    pub fn admin_fault(&mut self, card: CardId, opcode: Opcode) -> AdminFault {
        let mut total = AdminFault::default();
        let Some(card_name) = self.table.card_name(card) else { return total };
        for active in Self::select(&self.table, |rule| rule.from.covers(card_name)) {
            if let Some(admin) =
                active.rule.admin.as_ref().filter(|admin| admin.opcode.is_none_or(|it| it == opcode as u8))
                && self.shared.is_in_force(active)
            {
                total = AdminFault {
                    stall: total.stall + admin.stall,
                    fail: total.fail.or(admin.fail),
                    completion: total.completion.or(admin.completion),
                };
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
            .filter(|it| self.shared.is_in_force(it))
            .count()
            > 0
    }
}
