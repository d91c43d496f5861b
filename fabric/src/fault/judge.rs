//! Applies the rules to one process's packets, requests and commands.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softefa_device_model::admin::Interference;
use softefa_device_model::function::wire::Opcode;
use softefa_device_model::{Attempt, Fate, Operation, Resource, Status};

use super::rule::{Rule, Site, Span};
use super::table::{ActiveRule, Published, Scores, Table};
use crate::CardId;
use crate::shared::Shared;

const DEFAULT_PATIENCE: Duration = Duration::from_secs(2);
/// Long enough for the next message of a busy program to pass.
const SHORTEST_HOLD: Duration = Duration::from_micros(50);
const LONGEST_HOLD: Duration = Duration::from_micros(500);

const LONGEST_QUEUE_BITS: f64 = 8e8;

/// How far a rule has come in this process.
#[derive(Default)]
struct Progress {
    seen: u64,
    /// The count and the time at which it came into force.
    began: Option<(u64, u64)>,
}

struct Referee {
    scores: Shared<Scores>,
    progress: FxHashMap<u64, Progress>,
}

impl Referee {
    /// Counts one more thing in the rule's scope.
    fn is_in_force(&mut self, active: &ActiveRule) -> bool {
        let (progress, now) = (self.progress.entry(active.id).or_default(), super::now());
        let seen = progress.seen;
        progress.seen += 1;
        progress.began = progress.began.or(match active.rule.after.unwrap_or(Span::Time(Duration::ZERO)) {
            Span::Count(count) => (seen >= count).then_some((seen, now)),
            Span::Time(time) => {
                Some((seen, active.added_at + time.as_nanos() as u64)).filter(|&(_, start)| now >= start)
            }
        });
        let in_force = progress.began.is_some_and(|(first, start)| match active.rule.lasting {
            Some(Span::Count(count)) => seen - first < count,
            Some(Span::Time(time)) => now - start < time.as_nanos() as u64,
            None => true,
        });
        self.scores.matches[active.slot].fetch_add(in_force.into(), Relaxed);
        in_force
    }

    /// How long the bits must wait for their turn on a card's link, and then take.
    fn queue(&self, card: CardId, is_arriving: bool, bits: f64, per_second: f64) -> Duration {
        let (now, needed) = (super::now(), (bits / per_second * 1e9) as u64);
        // Any process can write that time, so one that no real queue would reach is not believed.
        let horizon = now.saturating_add((LONGEST_QUEUE_BITS / per_second * 1e9) as u64);
        let book = |busy_until: u64| {
            if (now..horizon).contains(&busy_until) { busy_until } else { now }.saturating_add(needed)
        };
        let link = &self.scores.busy_until[card.index()][usize::from(is_arriving)];
        Duration::from_nanos(
            book(link.fetch_update(Relaxed, Relaxed, |it| Some(book(it))).unwrap_or(0)) - now,
        )
    }
}

/// A packet's random numbers. They depend on nothing that timing could change.
struct Dice(u64);

impl Dice {
    fn new(active: &ActiveRule, ends: [Site; 2], attempt: &Attempt) -> Self {
        let mut dice = Self(active.seed);
        // By name, since a card's number depends on the order in which nodes and hosts came.
        let cards = ends.map(|(node, position)| node.as_str().bytes().chain([position as u8]));
        let text = cards.into_iter().flatten().chain(active.rule.text.bytes()).map(u64::from);
        for word in [attempt.request, attempt.offset.into(), attempt.retries.into()].into_iter().chain(text) {
            dice.0 = dice.next() ^ word;
        }
        dice
    }

    /// SplitMix64, so that a seed means the same in every release.
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0, up to but not 1.
    fn roll(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

pub(crate) struct Judge {
    published: Shared<Published>,
    version: u32,
    table: Table,
    has_faults: bool,
    referee: Referee,
}

impl Judge {
    pub fn new(published: Shared<Published>, scores: Shared<Scores>) -> Self {
        let referee = Referee { scores, progress: FxHashMap::default() };
        Self { published, version: 0, table: Table::default(), has_faults: false, referee }
    }

    /// One load, unless the rules have changed.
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
        self.referee.progress.retain(|id, _| rules.iter().any(|it| it.id == *id));
        self.has_faults = self.table.has_groups()
            || rules.iter().any(|it| it.rule.acts_on_packets() || it.rule.status.is_some());
    }

    pub fn has_faults(&self) -> bool {
        self.has_faults
    }

    pub fn are_in_one_zone(&self, cards: [CardId; 2]) -> bool {
        self.table.are_in_one_zone(cards)
    }

    pub fn fate(&mut self, cards @ [from, to]: [CardId; 2], attempt: &Attempt) -> Fate {
        let mut fate = Fate { is_lost: !self.table.groups_allow(cards), ..Fate::default() };
        let Some((source, target)) = self.table.site(from).zip(self.table.site(to)) else { return fate };
        for active @ ActiveRule { rule, .. } in &self.table.rules {
            let (there, back) = (rule.covers_path(source, target), rule.covers_path(target, source));
            if !((there || back)
                && rule.acts_on_packets()
                && rule.covers_operation(attempt.operation)
                && self.referee.is_in_force(active))
            {
                continue;
            }
            let (mut dice, path) = (Dice::new(active, [source, target], attempt), &rule.path);
            let [loss, loss_back, duplicate, reorder, hold, jitter, jitter_back] =
                std::array::from_fn(|_| dice.roll());
            if there {
                fate.is_lost |= loss < path.loss;
                fate.is_repeated |= duplicate < path.duplicate;
                let held = if reorder < path.reorder {
                    SHORTEST_HOLD + (LONGEST_HOLD - SHORTEST_HOLD).mul_f64(hold)
                } else {
                    Duration::ZERO
                };
                fate.delay += path.delay + path.jitter.mul_f64(jitter) + held;
            }
            if back {
                fate.answer_is_lost |= loss_back < path.loss;
                fate.answer_delay += path.delay + path.jitter.mul_f64(jitter_back);
            }
            // The data of a read travels back. It takes the link of the card that the rule names.
            let is_read = attempt.operation == Operation::Read;
            if let Some(rate) = path.bits_per_second.filter(|_| if is_read { back } else { there }) {
                let (sender, site, receiver) = if is_read { (to, target, from) } else { (from, source, to) };
                let is_arriving = !rule.from.covers(site)
                    || rule.from == Default::default() && rule.to != Default::default();
                fate.delay += self.referee.queue(
                    if is_arriving { receiver } else { sender },
                    is_arriving,
                    8.0 * f64::from(attempt.length),
                    rate,
                );
            }
        }
        fate
    }

    /// The rules that are about this, in their order, and have not yet been asked whether they are in force.
    fn select(table: &Table, is_about: impl Fn(&Rule) -> bool) -> impl Iterator<Item = &ActiveRule> {
        table.rules.iter().filter(move |it| is_about(&it.rule))
    }

    pub fn injected_status(&mut self, [from, to]: [CardId; 2], operation: Operation) -> Option<Status> {
        let (from, to) = self.table.site(from).zip(self.table.site(to))?;
        let rules = Self::select(&self.table, |rule| {
            rule.status.is_some() && rule.covers_path(from, to) && rule.covers_operation(operation)
        });
        // Each rule counts the request, whichever has the last word.
        Status::from_repr(rules.filter(|it| self.referee.is_in_force(it)).fold(None, |_, it| it.rule.status)?)
    }

    pub fn patience(&mut self, [from, to]: [CardId; 2]) -> Duration {
        let covers = |rule: &Rule| {
            self.table
                .site(from)
                .zip(self.table.site(to))
                .is_some_and(|(from, to)| rule.covers_path(from, to))
        };
        let latest = Self::select(&self.table, |rule| rule.timeout.is_some() && covers(rule)).last();
        latest
            .inspect(|it| _ = self.referee.scores.matches[it.slot].fetch_max(1, Relaxed))
            .and_then(|it| it.rule.timeout)
            .unwrap_or(DEFAULT_PATIENCE)
    }

    pub fn interference(&mut self, card: CardId, opcode: Opcode) -> Interference {
        let mut total = Interference::default();
        let Some(site) = self.table.site(card) else { return total };
        for active in Self::select(&self.table, |rule| rule.from.covers(site)) {
            if let Some(admin) =
                active.rule.admin.as_ref().filter(|admin| admin.opcode.is_none_or(|it| it == opcode as u8))
                && self.referee.is_in_force(active)
            {
                total = Interference { stall: total.stall + admin.stall, fail: total.fail.or(admin.fail) };
            }
        }
        total
    }

    pub fn has_limit(&self, card: CardId, resource: Resource) -> bool {
        self.table.site(card).is_some_and(|site| {
            Self::select(&self.table, |rule| {
                rule.limits[resource as usize].is_some() && rule.from.covers(site)
            })
            .count()
                > 0
        })
    }

    pub fn enforces_memlock(&mut self, card: CardId) -> bool {
        let Some(site) = self.table.site(card) else { return false };
        Self::select(&self.table, |rule| rule.memlock && rule.from.covers(site))
            .filter(|it| self.referee.is_in_force(it))
            .count()
            > 0
    }
}
