//! What a program does with its cards, as the places at which a fault could strike it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Operation;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::platform::{CardEvent, FetchedRequest};
use softefa_fabric::telemetry::trace::{Event, What};
use softefa_fabric::topology::NodeName;

use super::symbols::{SourceLocation, Symbols};

/// Lists the key of each limit in a rule, with the commands that take and give back its resource.
const LIMITS: [(&str, Opcode, Opcode); 5] = [
    ("max-qp", Opcode::CreateQp, Opcode::DestroyQp),
    ("max-cq", Opcode::CreateCq, Opcode::DestroyCq),
    ("max-pd", Opcode::AllocPd, Opcode::DeallocPd),
    ("max-ah", Opcode::CreateAh, Opcode::DestroyAh),
    ("max-mr", Opcode::RegMr, Opcode::DeregMr),
];

#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// These are in the order in which the program first got to them.
    pub points: Vec<Point>,
    pub nodes: Vec<NodeUsage>,
    pub sites: HashMap<u64, Vec<SourceLocation>>,
    pub dropped_events: u64,
}

/// One thing that the processes of one node do, from one site.
#[derive(Serialize, Deserialize)]
pub struct Point {
    pub node: NodeName,
    pub action: Action,
    pub site: u64,
    pub occurrences: BTreeSet<Occurrence>,
    /// Counts the occurrences in all processes.
    pub count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    Command(Opcode),
    Request { operation: Operation, is_datagram: bool, may_get_rnr: bool },
    Serving(Operation),
    PostingReceives,
}

/// Places an action in its process, counting from 1 as the rules do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Occurrence {
    /// This is its number among the commands with its opcode, or the requests with its operation.
    pub nth: u64,
    /// So many requests have been posted, with this one.
    pub posted: u64,
    /// So many have been posted or served.
    pub handled: u64,
}

#[derive(Serialize, Deserialize)]
pub struct NodeUsage {
    pub name: NodeName,
    /// Maps each card that has had traffic to the requests that were posted to it.
    pub rails: BTreeMap<usize, u64>,
    /// Maps the key of a limit to the most that any card has needed of it at once.
    pub peaks: BTreeMap<String, u64>,
}

/// What has been counted of one process.
struct Process {
    /// This is an index into [`Survey::nodes`].
    node: usize,
    counts: HashMap<Action, u64>,
    posted: u64,
    handled: u64,
    /// Counts the objects that it has on each card, by the key of their limit.
    objects: HashMap<(usize, &'static str), u64>,
}

impl Process {
    fn count(&mut self, action: Action) -> Occurrence {
        self.posted += u64::from(matches!(action, Action::Request { .. }));
        self.handled += u64::from(matches!(action, Action::Request { .. } | Action::Serving(_)));
        // A rule tells requests apart only by their operation.
        let kind = match action {
            Action::Request { operation, .. } => {
                Action::Request { operation, is_datagram: false, may_get_rnr: false }
            }
            other => other,
        };
        let nth = *self.counts.entry(kind).and_modify(|it| *it += 1).or_insert(1);
        match action {
            Action::Command(_) | Action::PostingReceives => Occurrence { nth, posted: 0, handled: 0 },
            _ => Occurrence { nth, posted: self.posted, handled: self.handled },
        }
    }

    /// Returns the key of the limit that the command counts against, if it has made an object.
    fn count_object(&mut self, card: usize, opcode: Opcode) -> Option<&'static str> {
        let &(key, takes, _) = LIMITS.iter().find(|(_, takes, gives)| [takes, gives].contains(&&opcode))?;
        let objects = self.objects.entry((card, key)).or_default();
        *objects = if opcode == takes { *objects + 1 } else { objects.saturating_sub(1) };
        (opcode == takes).then_some(key)
    }
}

fn action_of(what: &What) -> Option<(usize, Action, u64)> {
    let (card, event, site) = match *what {
        What::OnCard { card, event, site } => (card, event, site),
        What::PostingReceives { card, site } => return Some((card, Action::PostingReceives, site)),
        _ => return None,
    };
    let action = match event {
        CardEvent::Command { opcode, .. } => Action::Command(opcode),
        CardEvent::Fetched(FetchedRequest { operation, is_datagram, may_get_rnr, .. }) => {
            Action::Request { operation: operation?, is_datagram, may_get_rnr }
        }
        CardEvent::Served { operation, .. } => Action::Serving(operation),
        CardEvent::Completed { .. } | CardEvent::Retransmitted { .. } => return None,
    };
    Some((card, action, site))
}

impl Survey {
    pub fn new(events: &[Event], dropped_events: u64, symbols: &mut Symbols) -> Self {
        let mut survey = Self { dropped_events, ..Self::default() };
        let (mut processes, mut points) = (HashMap::new(), HashMap::new());
        for Event { process: id, what, .. } in events {
            match what {
                What::Attached { node, .. } => {
                    let (node, counts, objects) = (survey.index_of(node), HashMap::new(), HashMap::new());
                    processes.insert(id, Process { node, counts, posted: 0, handled: 0, objects });
                }
                What::Site(key, site) => {
                    _ = survey.sites.entry(*key).or_insert_with(|| symbols.site(site, true))
                }
                _ => {}
            }
            let Some(((card, action, site), process)) = action_of(what).zip(processes.get_mut(id)) else {
                continue;
            };
            let (node, usage) = (process.node, &mut survey.nodes[process.node]);
            let index = *points.entry((node, action, site)).or_insert_with(|| {
                survey.points.push(Point {
                    node: usage.name.clone(),
                    action,
                    site,
                    occurrences: BTreeSet::new(),
                    count: 0,
                });
                survey.points.len() - 1
            });
            survey.points[index].occurrences.insert(process.count(action));
            survey.points[index].count += 1;
            match action {
                Action::Request { .. } => *usage.rails.entry(card).or_default() += 1,
                Action::Serving(_) => _ = usage.rails.entry(card).or_default(),
                _ => {}
            }
            if let What::OnCard { event: CardEvent::Command { opcode, has_failed: false }, .. } = *what
                && let Some(key) = process.count_object(card, opcode)
            {
                let in_use = processes
                    .values()
                    .filter(|it| it.node == node)
                    .filter_map(|it| it.objects.get(&(card, key)));
                let peak = usage.peaks.entry(key.into()).or_default();
                *peak = in_use.sum::<u64>().max(*peak);
            }
        }
        survey
    }

    fn index_of(&mut self, name: &NodeName) -> usize {
        self.nodes.iter().position(|it| it.name == *name).unwrap_or_else(|| {
            self.nodes.push(NodeUsage { name: name.clone(), rails: BTreeMap::new(), peaks: BTreeMap::new() });
            self.nodes.len() - 1
        })
    }
}
