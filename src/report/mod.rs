//! What a run's cards did, in the shape that `--report` writes.

mod blame;
pub mod capture;
pub mod ci;
pub mod crashes;
pub mod demands;
pub mod findings;
pub mod metrics;
pub mod observation;
pub mod output;
pub mod summary;
pub mod survey;
pub mod symbols;
pub mod text;
pub mod timeline;
pub mod waits;

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use softefa_device_model::abi::{Operation, Status};
use softefa_fabric::fault::ListedRule;
use softefa_fabric::telemetry::{CardSnapshot, GpuCounter, Volume};
use softefa_fabric::topology::{CardInfo, NodeName};

use self::findings::FindingReport;
use self::waits::Wait;

/// Users store these files and script against them: add fields, and change none.
#[derive(Serialize)]
pub struct Report {
    pub format_version: u32,
    pub exit_status: u8,
    /// The hub ended before the run did, and took the counters and findings with it.
    pub hub_lost: bool,
    pub cards: Vec<Card>,
    pub traffic: Vec<Traffic>,
    pub gpu_memory: Vec<GpuMemory>,
    pub faults: Vec<RuleReport>,
    pub findings: Vec<FindingReport>,
    /// This is empty unless the run timed out or was interrupted.
    pub waits: Vec<Wait>,
}

#[derive(Serialize)]
pub struct Card {
    pub node: NodeName,
    pub device: String,
    pub gid: String,
    pub queue_pairs_created: u64,
    pub counters: BTreeMap<&'static str, u64>,
    pub errors: Vec<ErrorCount>,
}

#[derive(Serialize)]
pub struct ErrorCount {
    pub vendor_err: u8,
    pub meaning: String,
    pub completions: u64,
}

/// Counts the bytes of a node's GPU memory that have moved.
#[derive(Serialize)]
pub struct GpuMemory {
    pub node: NodeName,
    pub read_by_cards: u64,
    pub written_by_cards: u64,
    pub nvlink: u64,
    pub staged: u64,
}

impl GpuMemory {
    /// Returns `None` if no byte has moved.
    fn new(cards: &[CardSnapshot]) -> Option<Self> {
        let totals @ [read_by_cards, written_by_cards, nvlink, staged] =
            [GpuCounter::ReadByCard, GpuCounter::WrittenByCard, GpuCounter::Nvlink, GpuCounter::Staged]
                .map(|counter| cards.iter().map(|card| card.gpu_bytes(counter)).fold(0, u64::saturating_add));
        (totals != [0; 4]).then(|| Self {
            node: cards[0].card.node.clone(),
            read_by_cards,
            written_by_cards,
            nvlink,
            staged,
        })
    }
}

/// Counts the operations of the node `from` that took effect on the node `to`.
#[derive(Serialize)]
pub struct Traffic {
    pub from: NodeName,
    pub to: NodeName,
    pub send: Volume,
    pub read: Volume,
    pub write: Volume,
}

impl Report {
    /// Covers the cards that are `of_interest`, and the traffic to and from them.
    pub fn new(stats: &[CardSnapshot], of_interest: impl Fn(&CardInfo) -> bool) -> Self {
        let first_cards: HashMap<_, _> = stats.iter().rev().map(|it| (&it.card.node, it.card.id)).collect();
        let mut traffic = BTreeMap::new();
        for to in stats {
            for (from, volumes) in
                to.served.iter().map(|(from, volumes)| (&stats[from.index()].card, volumes))
            {
                if of_interest(from) || of_interest(&to.card) {
                    let nodes = [from, &to.card].map(|card| first_cards[&card.node]);
                    let pair = traffic.entry(nodes).or_insert_with(|| Traffic::between(from, &to.card));
                    for (total, operation) in [
                        (&mut pair.send, Operation::Send),
                        (&mut pair.read, Operation::Read),
                        (&mut pair.write, Operation::Write),
                    ] {
                        *total += volumes[operation as usize];
                    }
                }
            }
        }

        // This host's own cards come first.
        let (own, others): (Vec<_>, Vec<_>) = stats.iter().partition(|it| it.card.host.is_none());
        let cards = own
            .into_iter()
            .chain(others)
            .filter(|it| of_interest(&it.card))
            .filter(|it| !it.card.is_removed || it.queue_pairs > 0)
            .map(Card::new)
            .collect();
        Self {
            format_version: 1,
            exit_status: 0,
            hub_lost: false,
            cards,
            traffic: traffic.into_values().collect(),
            gpu_memory: stats
                .chunk_by(|one, next| one.card.node == next.card.node)
                .filter(|cards| of_interest(&cards[0].card))
                .filter_map(GpuMemory::new)
                .collect(),
            faults: Vec::new(),
            findings: Vec::new(),
            waits: Vec::new(),
        }
    }
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        [self.send, self.read, self.write].iter().map(|it| it.bytes).fold(0, u64::saturating_add)
    }

    fn between(from: &CardInfo, to: &CardInfo) -> Self {
        let none = Volume::default();
        Self { from: from.node.clone(), to: to.node.clone(), send: none, read: none, write: none }
    }
}

impl Card {
    fn new(stats: &CardSnapshot) -> Self {
        let error = |(status, completions): (Status, _)| ErrorCount {
            vendor_err: status as u8,
            meaning: status.to_string(),
            completions,
        };
        Self {
            node: stats.card.node.clone(),
            device: stats.card.device_name(),
            gid: stats.card.gid.to_string(),
            queue_pairs_created: stats.queue_pairs,
            counters: stats.port_counters().chain(stats.driver_counters()).collect(),
            errors: stats.errors().map(error).collect(),
        }
    }
}

/// This appears in `--report` and `fault list --json`: add fields, and change none.
#[derive(Serialize)]
pub struct RuleReport {
    pub id: u64,
    pub rule: String,
    /// This is `None` if the rule makes no random choice.
    pub seed: Option<u64>,
    pub matches: u64,
}

impl From<ListedRule> for RuleReport {
    fn from(ListedRule { id, rule, seed, matches }: ListedRule) -> Self {
        Self { id, seed: rule.is_random().then_some(seed), rule: rule.text, matches }
    }
}
