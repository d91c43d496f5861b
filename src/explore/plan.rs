//! Draws the trials from the survey of the first run, and puts the most promising first.
//!
//! Trials go in *rounds*. Round 0 strikes each call site once, and later ones take other nodes, later calls
//! and more seeds. Within a round the kinds take turns, so a short budget covers some of each.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use softefa_device_model::abi::{Operation, Status};

use super::fault::{Effect, Fault, Trial, TrialKind};
use crate::report::survey::{Action, NodeUsage, Occurrence, Point, Survey};

const SEEDS: u64 = 6;
/// So many of the requests from one site are struck. Every command is.
const REQUESTS_OF_SITE: usize = 4;
/// In a longer program a fault that slows packets down lasts for only so many, or the trial would take ages.
const LONGEST_WINDOW: u64 = 500;
const PAUSE: Duration = Duration::from_millis(50);
const PACKET_DELAY: Duration = Duration::from_millis(1);
const RANDOM: [(TrialKind, Effect); 3] = [
    (TrialKind::Reordering, Effect::Random("reorder", 50)),
    (TrialKind::Loss, Effect::Random("loss", 20)),
    (TrialKind::Duplicates, Effect::Random("duplicate", 50)),
];

#[derive(Clone)]
pub struct Planned {
    pub kind: TrialKind,
    pub trial: Trial,
    /// This is the index of the point in the survey that it strikes.
    pub point: Option<usize>,
}

struct Planner {
    seed: u64,
    /// Only a real driver is worth the faults of the card itself.
    has_guests: bool,
    /// This is the most requests that one process has posted.
    requests: u64,
    rounds: Vec<(usize, Planned)>,
}

pub fn draw(survey: &Survey, seed: u64, has_guests: bool) -> Vec<Planned> {
    let requests = survey.points.iter().flat_map(|it| &it.occurrences).map(|it| it.posted).max().unwrap_or(0);
    let mut planner = Planner { seed, has_guests, requests, rounds: Vec::new() };
    if requests > 0 {
        planner.add_seeds();
    }
    let mut sites = HashSet::new();
    for (index, point) in survey.points.iter().enumerate() {
        let first_round = usize::from(!sites.insert((point.action, point.site)));
        let limit = if matches!(point.action, Action::Command(_)) { usize::MAX } else { REQUESTS_OF_SITE };
        for (turn, occurrence) in spread(point.occurrences.iter().copied().collect()).take(limit).enumerate()
        {
            planner.add_occurrence(first_round + turn, index, point, occurrence, turn == 0);
        }
    }
    for (index, node) in survey.nodes.iter().enumerate() {
        planner.add_node(index, node);
    }
    planner.finish()
}

/// Returns the first item, the last, and then ever more of those between.
fn spread<T: Copy>(items: Vec<T>) -> impl Iterator<Item = T> {
    let last = items.len().saturating_sub(1);
    let mut gaps = VecDeque::from([(0, last)]);
    let middles = std::iter::from_fn(move || {
        let (low, high) = std::iter::from_fn(|| gaps.pop_front()).find(|(low, high)| high - low > 1)?;
        gaps.extend([(low, usize::midpoint(low, high)), (usize::midpoint(low, high), high)]);
        Some(usize::midpoint(low, high))
    });
    [0, last].into_iter().take(items.len()).chain(middles).map(move |index| items[index])
}

/// Returns the statuses that a correct request can get because of its peer or the network, the likeliest first.
/// Those that say that the peer has gone are left to `kill`, since a program may rightly believe them.
fn statuses(operation: Operation, may_get_rnr: bool, is_first: bool) -> Vec<Status> {
    use Status::*;
    let of_operation: &[_] = match operation {
        Operation::Send => &[RemoteErrorBadLength],
        Operation::Read | Operation::Write => &[RemoteErrorBadAddress, RemoteErrorUnknownPeer],
    };
    let silence = if is_first { LocalErrorUnreachRemote } else { LocalErrorUnrespRemote };
    let common = [silence].into_iter().chain(may_get_rnr.then_some(RemoteErrorRnr));
    common.chain(of_operation.iter().copied()).collect()
}

impl Planner {
    fn add(&mut self, round: usize, kind: TrialKind, point: Option<usize>, faults: Vec<Fault>) {
        let mut trial = Trial { faults, seed: self.seed };
        if trial.is_random() {
            trial.seed = self.seed.wrapping_add(round as u64);
        }
        self.rounds.push((round, Planned { kind, trial, point }));
    }

    /// Confines a fault to a part of a long program, which starts after so many packets.
    fn confined(&self, fault: Fault, after: u64) -> Fault {
        if self.requests > LONGEST_WINDOW {
            Fault { after, lasting: Some(LONGEST_WINDOW), ..fault }
        } else {
            fault
        }
    }

    fn add_seeds(&mut self) {
        for (round, part) in (0..SEEDS).enumerate() {
            let after = self.requests.saturating_sub(LONGEST_WINDOW) * part / (SEEDS - 1);
            let faults = RANDOM.map(|(kind, effect)| (kind, self.confined(effect.everywhere(), after)));
            for (kind, fault) in faults.clone() {
                self.add(round, kind, None, vec![fault]);
            }
            self.add(round + 1, TrialKind::Combination, None, faults.map(|(_, fault)| fault).into());
        }
    }

    fn add_occurrence(
        &mut self,
        round: usize,
        index: usize,
        point: &Point,
        occurrence: Occurrence,
        is_first: bool,
    ) {
        let (node, at, Occurrence { nth, posted, handled }) = (&point.node, Some(index), occurrence);
        let has_guests = self.has_guests;
        let mut add = |later, kind, faults| self.add(round + later, kind, at, faults);
        match point.action {
            Action::Command(opcode) => {
                add(0, TrialKind::FailedCommand, vec![Effect::Fail(opcode, "ENOMEM").on(node).nth(nth)]);
                if is_first {
                    add(1, TrialKind::SlowCommand, vec![Effect::Stall(opcode, PAUSE).on(node).nth(nth)]);
                    add(3, TrialKind::FailedCommand, vec![Effect::Fail(opcode, "EINVAL").on(node).nth(nth)]);
                }
                for (later, mishap) in ["lost", "repeated", "malformed"]
                    .into_iter()
                    .enumerate()
                    .filter(|_| is_first && has_guests)
                {
                    add(
                        later + 1,
                        TrialKind::FailedCard,
                        vec![Effect::Completion(opcode, mishap).on(node).nth(nth)],
                    );
                }
            }
            Action::PostingReceives => {
                add(0, TrialKind::LateReceives, vec![Effect::Late(PAUSE).on(node).nth(nth)])
            }
            Action::Serving(_) => add(0, TrialKind::KilledPeer, vec![Effect::Kill.on(node).nth(handled)]),
            Action::Request { operation, is_datagram, may_get_rnr } => {
                let request =
                    |effect: Effect| Fault { operation: Some(operation), ..effect.on(node).nth(nth) };
                let from_here = |effect: Effect| Fault { after: posted - 1, ..effect.on(node) };
                add(0, TrialKind::KilledPeer, vec![Effect::Kill.on(node).nth(handled)]);
                add(0, TrialKind::LostNode, vec![from_here(Effect::Block)]);
                add(0, TrialKind::Partition, vec![from_here(Effect::Partition(PAUSE))]);
                add(0, TrialKind::Delay, vec![request(Effect::Delay(PAUSE))]);
                if has_guests {
                    add(0, TrialKind::FailedCard, vec![from_here(Effect::Remove)]);
                }
                let statuses =
                    if is_datagram { Vec::new() } else { statuses(operation, may_get_rnr, posted == 1) };
                for (later, &status) in statuses.iter().enumerate() {
                    add(later.min(2), TrialKind::ErrorStatus, vec![request(Effect::Status(status as u8))]);
                }
                // An error path must also cope with the requests that are still on their way.
                if let Some(&status) = statuses.first() {
                    let delay = self.confined(
                        Effect::Delay(PACKET_DELAY).everywhere(),
                        posted.saturating_sub(LONGEST_WINDOW / 2),
                    );
                    self.add(
                        round + 1,
                        TrialKind::Combination,
                        at,
                        vec![request(Effect::Status(status as u8)), delay],
                    );
                }
            }
        }
    }

    fn add_node(&mut self, index: usize, NodeUsage { name, rails, peaks }: &NodeUsage) {
        let first_round = index.min(2);
        for (key, &peak) in peaks {
            for (later, limit) in [peak - 1, peak / 2].into_iter().enumerate() {
                self.add(
                    first_round + 2 * later,
                    TrialKind::LowerLimit,
                    None,
                    vec![Effect::Limit(key.clone(), limit).on(name)],
                );
            }
        }
        if !rails.is_empty() {
            let delay = self.confined(Effect::Delay(PACKET_DELAY).on(name), 0);
            self.add(first_round, TrialKind::Delay, None, vec![delay]);
            self.add(first_round, TrialKind::LostNode, None, vec![Effect::Block.on(name)]);
        }
        for (turn, (&card, &requests)) in
            spread(rails.iter().collect()).enumerate().filter(|_| rails.len() > 1)
        {
            let (round, on_rail) =
                (first_round + turn, |effect: Effect| Fault { card: Some(card), ..effect.on(name) });
            self.add(
                round,
                TrialKind::SlowRail,
                None,
                vec![self.confined(on_rail(Effect::Delay(5 * PACKET_DELAY)), 0)],
            );
            self.add(round, TrialKind::DeadRail, None, vec![on_rail(Effect::Block)]);
            self.add(
                round + 1,
                TrialKind::DeadRail,
                None,
                vec![Fault { after: requests / 2, ..on_rail(Effect::Block) }],
            );
        }
    }

    fn finish(mut self) -> Vec<Planned> {
        let (mut seen, mut turns) = (HashSet::new(), HashMap::new());
        self.rounds.sort_by_key(|&(round, _)| round);
        self.rounds.retain(|(_, planned)| seen.insert(planned.trial.clone()));
        let mut with_turn = |(round, planned): (usize, Planned)| {
            let turn = *turns.entry((round, planned.kind)).and_modify(|it| *it += 1).or_insert(0);
            ((round, turn, planned.kind), planned)
        };
        let mut all: Vec<_> = self.rounds.into_iter().map(&mut with_turn).collect();
        all.sort_by_key(|&(order, _)| order);
        all.into_iter().map(|(_, planned)| planned).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_spread_starts_with_both_ends_and_has_each_item_once() {
        let spread = |count: u8| super::spread((0..count).collect()).collect::<Vec<_>>();
        assert_eq!(
            [spread(0), spread(1), spread(2), spread(6)],
            [vec![], vec![0], vec![0, 1], vec![0, 5, 2, 1, 3, 4]]
        );
    }
}
