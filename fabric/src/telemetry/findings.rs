//! A process's findings. They are written where the hub can read them before the program hears of
//! the error, so they survive its abort. All but the first of a group cost one count.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, Key};
use softefa_device_model::error::{FailedWr, FindingKind, Nak, Violation, WcError};
use zerocopy::FromBytes;

use crate::topology::{NodeName, ProcessInfo};

/// More than there are kinds, with the few topics that each has.
pub const GROUPS: usize = 256;
const NOTE_BYTES: usize = 2032;
/// Of the processes that have left.
const GROUPS_KEPT: usize = 4096;

/// Who wants to hear of a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Relevance {
    Always,
    /// A stock library copes with it, in flow control or at teardown.
    OnFailure,
    /// A probe for a feature, or a flush.
    Routine,
    /// The target's side of a requester's finding, which only lends its sites.
    TargetSide,
}

/// Findings that are alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FindingKey<Topic> {
    pub kind: FindingKind,
    pub relevance: Relevance,
    /// Such as the verb that was refused.
    pub topic: Topic,
}

impl FindingKey<&'static str> {
    pub fn of(kind: FindingKind) -> Self {
        Self { kind, relevance: Relevance::Always, topic: "" }
    }

    /// `is_stock` if a well-known library made the queue pair.
    pub fn of_failure(failure: &FailedWr, is_stock: bool) -> Self {
        use FindingKind::*;
        let relevance = match failure.cause.kind() {
            Flushed => Relevance::Routine,
            ReceiverNotReady | NoSuchQp | WrongQkey | PeerFailed if is_stock => Relevance::OnFailure,
            _ => Relevance::Always,
        };
        let topic = if matches!(failure.cause, WcError::Rejected(_)) { "remote" } else { "" };
        Self { kind: failure.cause.kind(), relevance, topic }
    }
}

/// The first of a group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FindingDetail {
    pub message: String,
    /// A position on the node.
    pub card: usize,
    pub qp: Option<u16>,
    pub peer: Option<Gid>,
    /// Of the region that it concerns. No two regions on a fabric have the same.
    pub key: Option<Key>,
    pub sites: Vec<CallSite>,
}

impl FindingDetail {
    pub fn of_failure(card: usize, failure: &FailedWr) -> Self {
        let key = match failure.cause {
            WcError::Access(error) | WcError::Rejected(Nak::Access(error)) => Some(error.key()),
            _ => None,
        };
        Self {
            message: failure.to_string(),
            card,
            qp: Some(failure.qp.0),
            peer: failure.peer,
            key,
            sites: Vec::new(),
        }
    }

    pub fn of_violation(card: usize, violation: &Violation) -> Self {
        Self { message: violation.to_string(), card, key: violation.key(), ..Self::default() }
    }
}

/// Where in a program something was done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSite {
    pub call_kind: CallKind,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum CallKind {
    Called,
    Registered,
    Deregistered,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    pub module: String,
    /// Shows whether the path means the same file outside a container.
    pub inode: u64,
    /// Within the call, as the module's own headers count.
    pub address: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    count: AtomicU64,
    length: AtomicU64,
    bytes: [AtomicU8; NOTE_BYTES],
}

/// Filled from its start.
#[derive(FromBytes)]
#[repr(C)]
pub struct FindingLog([Entry; GROUPS]);

impl FindingLog {
    pub fn begin(&self, index: usize, group: &FindingKey<&str>, mut note: FindingDetail) {
        let mut buffer = [0; NOTE_BYTES];
        let bytes = loop {
            if let Ok(bytes) = postcard::to_slice(&(group, &note), &mut buffer) {
                break bytes;
            }
            if note.sites.pop().is_none() {
                note.message = note.message.chars().take(256).collect();
            }
        };
        self.0[index].bytes.iter().zip(&*bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.0[index].length.store(bytes.len() as u64, Relaxed);
    }

    pub fn count(&self, index: usize) {
        self.0[index].count.fetch_add(1, Release);
    }

    /// Adds what `info` has written to `findings`, and passes over what makes no sense.
    pub fn add_to(&self, findings: &mut Vec<Finding>, info: &ProcessInfo) {
        for entry in &self.0 {
            let count @ 1.. = entry.count.load(Acquire) else { return };
            let bytes = entry.bytes.iter().take(entry.length.load(Relaxed) as usize);
            let bytes: Vec<_> = bytes.map(|byte| byte.load(Relaxed)).collect();
            let Ok((group, note)) = postcard::from_bytes(&bytes) else { continue };
            let (node, program, pid) = (info.node.clone(), info.program.clone(), info.pid);
            let mut new = Finding { group, node, program, pid, count, note };
            if let Some(alike) = findings.iter().position(|old| old.is_like(&new)) {
                new.count = count.saturating_add(findings.remove(alike).count);
            } else if findings.len() >= GROUPS_KEPT {
                findings.remove(0);
            }
            findings.push(new);
        }
    }
}

/// A group, over all processes of one program on one node. The example is the latest process's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub group: FindingKey<String>,
    pub node: NodeName,
    pub program: String,
    pub pid: Option<u32>,
    pub count: u64,
    pub note: FindingDetail,
}

impl Finding {
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.group, &self.node, &self.program) == (&other.group, &other.node, &other.program)
    }
}
