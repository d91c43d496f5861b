//! The faults of a trial, as the rules that they stand for, and the milder ones that each can shrink to.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use softefa_device_model::abi::Operation;
use softefa_device_model::abi::admin::Opcode;
use softefa_fabric::topology::NodeName;

/// A card gives up this soon on a peer that a trial has cut off.
const RETRY_TIMEOUT: &str = "100ms";

/// A driver gives up this soon on a command that its card does not answer.
const ADMIN_TIMEOUT: &str = "500ms";

/// The kinds of trial, by which coverage is counted. A correct program survives those before `FailedCommand`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TrialKind {
    Reordering,
    Loss,
    Duplicates,
    Delay,
    SlowRail,
    SlowCommand,
    Partition,
    LateReceives,
    FailedCommand,
    ErrorStatus,
    DeadRail,
    LostNode,
    KilledPeer,
    LowerLimit,
    FailedCard,
    Combination,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Effect {
    /// This is `reorder`, `loss` or `duplicate`, with its percentage.
    Random(&'static str, u8),
    Delay(Duration),
    Stall(Opcode, Duration),
    Partition(Duration),
    Late(Duration),
    Fail(Opcode, &'static str),
    Status(u8),
    Block,
    Kill,
    Limit(String, u64),
    /// The completion of the command is `lost`, `repeated` or `malformed`.
    Completion(Opcode, &'static str),
    Remove,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Fault {
    pub effect: Effect,
    pub node: Option<NodeName>,
    pub card: Option<usize>,
    pub operation: Option<Operation>,
    /// So many events pass before the rule is in force.
    pub after: u64,
    /// It then lasts for so many.
    pub lasting: Option<u64>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Trial {
    pub faults: Vec<Fault>,
    pub seed: u64,
}

impl Effect {
    pub fn everywhere(self) -> Fault {
        Fault { effect: self, node: None, card: None, operation: None, after: 0, lasting: None }
    }

    pub fn on(self, node: &NodeName) -> Fault {
        Fault { node: Some(node.clone()), ..self.everywhere() }
    }

    /// Returns the same effect at lower strengths, the mildest first.
    fn milder(&self) -> Vec<Self> {
        let shorter = |time: Duration| [time / 100, time / 10].into_iter().filter(|it| it.as_micros() >= 100);
        match *self {
            Self::Random(key, now) => {
                [1, 5, 20].into_iter().filter(|&it| it < now).map(|it| Self::Random(key, it)).collect()
            }
            Self::Delay(time) => shorter(time).map(Self::Delay).collect(),
            Self::Stall(opcode, time) => shorter(time).map(|it| Self::Stall(opcode, it)).collect(),
            Self::Partition(time) => shorter(time).map(Self::Partition).collect(),
            Self::Late(time) => shorter(time).map(Self::Late).collect(),
            _ => Vec::new(),
        }
    }
}

impl Fault {
    pub fn nth(self, nth: u64) -> Self {
        Self { after: nth - 1, lasting: Some(1), ..self }
    }

    fn is_survivable(&self) -> bool {
        use Effect::*;
        matches!(self.effect, Random(..) | Delay(_) | Stall(..) | Partition(_) | Late(_))
    }

    /// `senders` are the nodes to which a rule for the whole fabric can be narrowed.
    fn milder(&self, senders: &[NodeName]) -> Vec<Self> {
        let weaker = self.effect.milder().into_iter().map(|effect| Self { effect, ..self.clone() });
        let nodes = senders.iter().filter(|_| self.node.is_none());
        weaker.chain(nodes.map(|node| Self { node: Some(node.clone()), ..self.clone() })).collect()
    }
}

fn time(time: Duration) -> String {
    match time.as_micros() {
        micros if micros.is_multiple_of(1000) => format!("{}ms", micros / 1000),
        micros => format!("{micros}us"),
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |opcode: &Opcode| opcode.to_string().to_lowercase();
        match &self.effect {
            Effect::Random(key, percent) => write!(f, "{key}={percent}%"),
            Effect::Delay(delay) => write!(f, "delay={}", time(*delay)),
            Effect::Stall(opcode, stall) => write!(f, "admin={},stall={}", name(opcode), time(*stall)),
            Effect::Partition(lasting) => write!(f, "block,for={}", time(*lasting)),
            Effect::Late(delay) => write!(f, "late={}", time(*delay)),
            Effect::Fail(opcode, errno) => write!(f, "admin={},fail={errno}", name(opcode)),
            Effect::Status(vendor_err) => write!(f, "status={vendor_err}"),
            Effect::Block => write!(f, "block,timeout={RETRY_TIMEOUT}"),
            Effect::Kill => write!(f, "kill"),
            Effect::Completion(opcode, mishap) => {
                write!(f, "admin={},completion={mishap},admin-timeout={ADMIN_TIMEOUT}", name(opcode))
            }
            Effect::Remove => write!(f, "remove,admin-timeout={ADMIN_TIMEOUT}"),
            Effect::Limit(key, limit) => write!(f, "{key}={limit}"),
        }?;
        let is_one_way = self.card.is_none()
            && matches!(self.effect, Effect::Random(..) | Effect::Delay(_) | Effect::Status(_));
        self.node
            .iter()
            .try_for_each(|node| write!(f, ",{}={node}", if is_one_way { "from" } else { "node" }))?;
        self.card.iter().try_for_each(|card| write!(f, ",card={card}"))?;
        self.operation.iter().try_for_each(|operation| write!(f, ",op={operation}"))?;
        match (self.after, self.lasting) {
            (after, Some(1)) => write!(f, ",nth={}", after + 1),
            (0, None) => Ok(()),
            (0, Some(lasting)) => write!(f, ",for={lasting}"),
            (after, None) => write!(f, ",after={after}"),
            (after, Some(lasting)) => write!(f, ",after={after},for={lasting}"),
        }
    }
}

impl Trial {
    /// Says whether a correct program passes this trial, and does not just fail cleanly.
    pub fn is_survivable(&self) -> bool {
        self.faults.iter().all(Fault::is_survivable)
    }

    pub fn is_random(&self) -> bool {
        self.faults.iter().any(|it| matches!(it.effect, Effect::Random(..)))
    }

    pub fn rules(&self) -> Vec<String> {
        self.faults.iter().map(ToString::to_string).collect()
    }

    /// Returns the trials that are one step simpler: first those with a rule less, then those with a milder one.
    pub fn simpler(&self, senders: &[NodeName]) -> Vec<Self> {
        let changed = |index: usize, fault: Option<Fault>| {
            let mut trial = self.clone();
            trial.faults.splice(index..=index, fault);
            trial
        };
        let indices = 0..self.faults.len();
        let fewer = indices.clone().filter(|_| self.faults.len() > 1).map(|index| changed(index, None));
        let milder = |index: usize| {
            self.faults[index].milder(senders).into_iter().map(move |it| changed(index, Some(it)))
        };
        fewer.chain(indices.flat_map(milder)).collect()
    }
}
