//! A process's findings. They are written where the hub can read them before the program hears of the error,
//! so they survive its abort. Only the first finding with each key is described; the rest are counted.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use az::SaturatingAs;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, Key};
use softefa_device_model::error::{FailedWr, FindingKind, Nak, Violation, WcError};
use zerocopy::FromBytes;

use crate::topology::{NodeName, ProcessInfo};

/// This is more than the number of kinds, with the few topics that each has.
pub(super) const MAX_KEYS: usize = 256;
const ENTRY_BYTES: usize = 2032;
/// The hub keeps this many findings, and then drops the oldest.
const MAX_MERGED: usize = 4096;

/// Decides when a finding is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Relevance {
    Always,
    /// A stock library copes with it, in flow control or at teardown.
    OnFailure,
    /// It comes from a probe for a feature, or from a flush.
    Routine,
    /// It is the target's side of a requester's finding, to which it only adds call sites.
    TargetSide,
}

/// Findings with the same key are counted together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FindingKey<Topic> {
    pub kind: FindingKind,
    pub relevance: Relevance,
    /// Tells apart findings of one kind, for example by the verb that was refused.
    pub topic: Topic,
}

impl FindingKey<&'static str> {
    pub fn of(kind: FindingKind) -> Self {
        Self { kind, relevance: Relevance::Always, topic: "" }
    }

    /// `is_stock` says that a well-known library made the QP.
    pub(super) fn of_failure(failure: &FailedWr, is_stock: bool) -> Self {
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

/// Describes the first finding with a given key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FindingDetail {
    pub message: String,
    /// This is the card's position on its node.
    pub card: usize,
    pub qp: Option<u16>,
    pub peer: Option<Gid>,
    /// This is the key of the MR concerned. No two MRs on a fabric have the same.
    pub key: Option<Key>,
    pub sites: Vec<CallSite>,
}

impl FindingDetail {
    pub(super) fn of_failure(card: usize, failure: &FailedWr) -> Self {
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

    pub(super) fn of_violation(card: usize, violation: &Violation) -> Self {
        Self { message: violation.to_string(), card, key: violation.key(), ..Self::default() }
    }
}

/// Where in a program something was done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSite {
    pub call_kind: CallKind,
    /// The innermost frame comes first.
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
    /// This points into the call instruction, in the addresses that the module's ELF headers use.
    pub address: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    count: AtomicU64,
    length: AtomicU64,
    bytes: [AtomicU8; ENTRY_BYTES],
}

/// A table of findings in shared memory, which is filled from its start.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct FindingLog([Entry; MAX_KEYS]);

impl FindingLog {
    pub fn begin(&self, index: usize, key: &FindingKey<&str>, mut detail: FindingDetail) {
        let mut buffer = [0; ENTRY_BYTES];
        let bytes = loop {
            if let Ok(bytes) = postcard::to_slice(&(key, &detail), &mut buffer) {
                break bytes;
            }
            if detail.sites.pop().is_none() {
                detail.message = detail.message.chars().take(256).collect();
            }
        };
        self.0[index].bytes.iter().zip(&*bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.0[index].length.store(bytes.len() as u64, Relaxed);
    }

    pub fn count(&self, index: usize) {
        self.0[index].count.fetch_add(1, Release);
    }

    /// Merges the log into `findings`. It skips corrupt entries, since the process could have written
    /// anything.
    pub fn add_to(&self, findings: &mut Vec<Finding>, info: &ProcessInfo) {
        for entry in &self.0 {
            let count @ 1.. = entry.count.load(Acquire) else { return };
            let bytes = entry.bytes.iter().take(entry.length.load(Relaxed).saturating_as());
            let bytes: Vec<_> = bytes.map(|byte| byte.load(Relaxed)).collect();
            let Ok((group, note)) = postcard::from_bytes(&bytes) else { continue };
            let ProcessInfo { node, program, pid, .. } = info.clone();
            let mut new = Finding { group, node, program, pid, count, note };
            if let Some(alike) = findings.iter().position(|old| old.is_like(&new)) {
                new.count = count.saturating_add(findings.remove(alike).count);
            } else if findings.len() >= MAX_MERGED {
                findings.remove(0);
            }
            findings.push(new);
        }
    }
}

/// The findings with one key, over all processes of one program on one node. The details are those of the
/// latest process.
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
