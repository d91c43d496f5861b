//! Holds the traffic of one run against what `--require-traffic` and `--require` demand.

use std::collections::{BTreeMap, HashMap, HashSet};

use softefa_device_model::abi::{Counter, Operation};
use softefa_fabric::telemetry::{CardSnapshot, GpuCounter, Volume};
use softefa_fabric::topology::{CardId, CardInfo, NodeName};

use super::summary::describe_volumes;
use super::text::{counted, size};
use crate::options::demands::{Demand, DemandOptions};

/// These count a card's requests and their bytes, in the order of [`Operation`].
const OPERATIONS: [(Counter, Counter); 3] = [
    (Counter::SendWrs, Counter::SendBytes),
    (Counter::RdmaReadWrs, Counter::RdmaReadBytes),
    (Counter::RdmaWriteWrs, Counter::RdmaWriteBytes),
];
/// Libraries that fall back to another transport may still exchange addresses over the cards. That takes
/// less than this much for each node, or than the second figure for each pair of nodes.
const WIRE_UP_BYTES: [u64; 2] = [1024, 128];
/// A message names this many of the nodes or cards that had no traffic.
const MAX_NAMED: usize = 4;

/// An [`Operation`] indexes this.
type Volumes = [Volume; OPERATIONS.len()];

/// The operations that a run's own processes have requested or served.
pub struct RunTraffic<'a> {
    /// These are the counts of the whole fabric since the run began.
    fabric: &'a [CardSnapshot],
    /// These are the counts of the run's processes alone.
    own: &'a [CardSnapshot],
    nodes: &'a [NodeName],
    /// The key is the requesting card and the target.
    pairs: BTreeMap<[CardId; 2], Volumes>,
}

impl<'a> RunTraffic<'a> {
    pub fn new(fabric: &'a [CardSnapshot], own: &'a [CardSnapshot], nodes: &'a [NodeName]) -> Self {
        let served = own.iter().flat_map(|to| to.served.iter().map(|(&from, &it)| ([from, to.card.id], it)));
        let mut pairs: BTreeMap<_, _> = served.collect();
        // Traffic is counted at its target. Where that is outside the run, it is ours only as far as our
        // own processes have requested that much.
        let mut unexplained: HashMap<_, _> = own.iter().map(|it| (it.card.id, requested(it))).collect();
        for ([from, _], volumes) in &pairs {
            if let Some(left) = unexplained.get_mut(from) {
                take(left, volumes);
            }
        }
        for to in fabric {
            for (&from, &all) in &to.served {
                let Some(left) = unexplained.get_mut(&from) else { continue };
                let ours = pairs.entry([from, to.card.id]).or_default();
                let mut others = all;
                take(&mut others, ours);
                for (total, more) in ours.iter_mut().zip(take(left, &others)) {
                    *total += more;
                }
            }
        }
        pairs.retain(|_, volumes| volumes.iter().any(|it| it.operations > 0));
        Self { fabric, own, nodes, pairs }
    }

    /// Returns a line for each demand that is not met.
    pub fn unmet(&self, options: &DemandOptions) -> Vec<String> {
        let mut lines = Vec::new();
        if options.require_traffic && self.pairs.is_empty() {
            let is_fabric_idle = self.fabric.iter().all(|it| it.served.is_empty());
            let whose = if is_fabric_idle { "" } else { " for this run's own processes" };
            lines.push(format!("no card carried data{whose}, so --require-traffic fails the run"));
        }
        for &demand in &options.require {
            let line = self.shortfall(demand).map(|seen| format!("--require {demand} fails the run: {seen}"));
            lines.extend(line.filter(|line| !lines.contains(line)));
        }
        lines
    }

    /// Warns of a run on several nodes that has hardly used the cards between them.
    pub fn warning(&self) -> Option<String> {
        let nodes = |&[from, to]: &[CardId; 2]| [from, to].map(|id| &self.card(id).node);
        let is_between_nodes = |cards: &[CardId; 2]| nodes(cards)[0] != nodes(cards)[1];
        let pairs =
            self.pairs.keys().filter(|cards| is_between_nodes(cards)).map(nodes).collect::<HashSet<_>>();
        let bytes = bytes(&self.sum(is_between_nodes));
        let [per_node, per_pair] = WIRE_UP_BYTES;
        if self.nodes.len() < 2
            || bytes >= (per_node * self.nodes.len() as u64).max(per_pair * pairs.len() as u64)
        {
            return None;
        }
        Some(format!(
            "warning: the run has {} nodes, and {} passed between them; if it should have used EFA, \
             `--require every-node,bytes=SIZE` makes this a failure",
            self.nodes.len(),
            if pairs.is_empty() { "nothing".into() } else { format!("only {}", size(bytes)) },
        ))
    }

    /// Says what was seen instead, if the demand is not met.
    fn shortfall(&self, demand: Demand) -> Option<String> {
        let between_cards = self.sum(|[from, to]| from != to);
        let lacking = match demand {
            Demand::Read | Demand::Write => {
                let operation = if demand == Demand::Read { Operation::Read } else { Operation::Write };
                (between_cards[operation as usize].operations == 0)
                    .then(|| format!("there was no RDMA {operation}"))
            }
            Demand::Bytes(wanted) => (bytes(&between_cards) < wanted)
                .then(|| format!("only {} of {wanted} bytes passed", bytes(&between_cards))),
            Demand::GpuDirect => self.lack_of_gpudirect(),
            Demand::EveryNode => {
                let busy: HashSet<_> = self.busy_cards().map(|id| &self.card(id).node).collect();
                unused("node", self.nodes.iter().map(|node| (node.to_string(), busy.contains(node))))
            }
            Demand::EveryCard => {
                let busy: HashSet<_> = self.busy_cards().collect();
                let cards = self
                    .fabric
                    .iter()
                    .map(|it| &it.card)
                    .filter(|it| self.nodes.contains(&it.node) && !it.is_removed);
                unused(
                    "card",
                    cards.map(|it| (format!("{} of {}", it.device_name(), it.node), busy.contains(&it.id))),
                )
            }
        }?;
        let seen = Some(describe_volumes(between_cards)).filter(|it| !it.is_empty());
        let within_cards =
            Some(describe_volumes(self.sum(|[from, to]| from == to))).filter(|it| !it.is_empty());
        Some(format!(
            "{lacking}; between different cards there was {}{}",
            seen.map_or("no traffic".into(), |it| format!("only this: {it}")),
            within_cards.map_or(String::new(), |it| format!(", and {it} went from a card to itself")),
        ))
    }

    fn lack_of_gpudirect(&self) -> Option<String> {
        let total = |counter| self.own.iter().map(|it| it.gpu_bytes(counter)).fold(0, u64::saturating_add);
        let by_cards = total(GpuCounter::ReadByCard).saturating_add(total(GpuCounter::WrittenByCard));
        match (by_cards > total(GpuCounter::Loopback), by_cards) {
            (true, _) => None,
            (false, 0) => Some("no card read or wrote GPU memory".into()),
            (false, _) => Some("cards reached GPU memory only for transfers to themselves".into()),
        }
    }

    fn card(&self, id: CardId) -> &CardInfo {
        &self.fabric[id.index()].card
    }

    /// Lists the cards that have exchanged data with another, some more than once.
    fn busy_cards(&self) -> impl Iterator<Item = CardId> {
        self.pairs.keys().filter(|[from, to]| from != to).flatten().copied()
    }

    fn sum(&self, counts: impl Fn(&[CardId; 2]) -> bool) -> Volumes {
        let mut sum = Volumes::default();
        for (_, volumes) in self.pairs.iter().filter(|(cards, _)| counts(cards)) {
            sum.iter_mut().zip(volumes).for_each(|(total, &more)| *total += more);
        }
        sum
    }
}

/// Returns the number of requests that a card has completed, and the bytes of those that succeeded.
fn requested(card: &CardSnapshot) -> Volumes {
    OPERATIONS
        .map(|(requests, bytes)| Volume { operations: card.counter(requests), bytes: card.counter(bytes) })
}

/// Takes as much of `wanted` out of `from` as that has, and returns what it took.
fn take(from: &mut Volumes, wanted: &Volumes) -> Volumes {
    std::array::from_fn(|index| {
        let (from, wanted) = (&mut from[index], wanted[index]);
        let taken = Volume {
            operations: from.operations.min(wanted.operations),
            bytes: from.bytes.min(wanted.bytes),
        };
        from.operations -= taken.operations;
        from.bytes -= taken.bytes;
        taken
    })
}

fn bytes(volumes: &Volumes) -> u64 {
    volumes.iter().map(|it| it.bytes).fold(0, u64::saturating_add)
}

/// Names the nodes or cards that had no traffic. Each comes with whether it had any.
fn unused(noun: &str, all: impl Iterator<Item = (String, bool)>) -> Option<String> {
    let (busy, unused): (Vec<_>, Vec<_>) = all.partition(|(_, is_busy)| *is_busy);
    let mut names: Vec<_> = unused.iter().take(MAX_NAMED).map(|(name, _)| name.clone()).collect();
    if unused.len() > MAX_NAMED {
        names.push(format!("and {} more", unused.len() - MAX_NAMED));
    }
    let total = counted((busy.len() + unused.len()) as u64, noun);
    (!unused.is_empty()).then(|| format!("{} of {total} had no traffic ({})", unused.len(), names.join(", ")))
}
