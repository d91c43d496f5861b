//! What a finding says, and how the hub merges the findings of many processes.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, Key};
use softefa_device_model::error::FindingKind;

use crate::topology::{NodeName, NodeUse};

/// The hub keeps this many findings, and then drops the oldest.
const MAX_MERGED: usize = 4096;

/// Decides when a finding is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Relevance {
    Always,
    /// Correct programs cope with it, in flow control or at teardown.
    OnFailure,
    /// A stock library was refused a feature. It was only probing if it then made another object.
    Probe,
    /// It never explains a failure.
    Routine,
    /// It is the target's side of a requester's finding, to which it only adds call sites.
    TargetSide,
}

/// What the process did after a finding had last recurred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Aftermath {
    /// Nothing shows that the process got past it.
    Stopped,
    /// The process did other work.
    WentOn,
    /// What had failed was done after all, or done without.
    Recovered,
}

/// Findings with the same key are counted together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FindingKey<Topic> {
    pub kind: FindingKind,
    pub relevance: Relevance,
    /// Tells apart findings of one kind, for example by the verb that was refused.
    pub topic: Topic,
    /// This is a [`fingerprint`] of the call sites, the same in every process of a program, or zero.
    pub site: u64,
    /// This is a [`fingerprint`] of the object concerned. The log has the object's place among those of its
    /// site instead, because keys and addresses differ between processes.
    pub object: u64,
}

impl FindingKey<&'static str> {
    /// This is the topic of an error that the peer reported.
    pub const REMOTE: &'static str = "remote";

    pub fn of(kind: FindingKind) -> Self {
        Self { kind, relevance: Relevance::Always, topic: "", site: 0, object: 0 }
    }
}

/// Returns a hash that is the same in every process.
pub fn fingerprint(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// Describes one of the findings with a given key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FindingDetail {
    pub message: String,
    /// This replaces the usual fix of the kind.
    pub fix: Option<String>,
    /// This is the card's position on its node.
    pub card: usize,
    pub qp: Option<u16>,
    pub wr_id: Option<u64>,
    pub peer: Option<Gid>,
    /// This is the key of the MR concerned. No two MRs on a fabric have the same.
    pub key: Option<Key>,
    /// This is the text of the fault rule that lost the packets.
    pub rule: Option<String>,
    pub sites: Vec<CallSite>,
}

/// Where in a program something was done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSite {
    pub call_kind: CallKind,
    /// The innermost frame comes first.
    pub frames: Vec<Frame>,
    /// These frames, of Python or of a guest's kernel, are further out than all of `frames`.
    pub source_frames: Vec<SourceFrame>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum CallKind {
    Called,
    Posted,
    Registered,
    Deregistered,
    Queued,
    Allocated,
    Freed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    pub module: String,
    /// Shows whether the path means the same file outside a container.
    pub inode: u64,
    /// This points into the call instruction, in the addresses that the module's ELF headers use.
    pub address: u64,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct SourceFrame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

/// The findings with one key, over all processes of one program on one node. All fields but `count`
/// describe one process. Times are those of [`softefa_os::clock`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub group: FindingKey<String>,
    pub node: NodeName,
    pub node_use: NodeUse,
    pub program: String,
    pub pid: Option<u32>,
    pub count: u64,
    pub first_at: u64,
    pub last_at: u64,
    pub aftermath: Aftermath,
    /// The process was attached until this time at least.
    pub(super) seen_at: u64,
    pub note: FindingDetail,
}

impl Finding {
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.group, &self.node, &self.program) == (&other.group, &other.node, &other.program)
    }

    /// Notes that a process has attached, which shows that it outlived its probes on a device it had closed.
    pub fn on_attach(&mut self, pid: Option<u32>) {
        if self.group.relevance == Relevance::Probe && pid.is_some() && pid == self.pid {
            self.aftermath = Aftermath::Recovered;
        }
    }

    /// Converts the times of another host, given what its clock and ours say at one moment.
    pub fn shift_times(&mut self, [theirs, ours]: [u64; 2]) {
        for time in [&mut self.first_at, &mut self.last_at, &mut self.seen_at] {
            *time = ours.saturating_sub(theirs.saturating_sub(*time));
        }
    }

    /// Of processes that ran together, the one that is likeliest to be a cause describes them all. A process
    /// that attached after the others had left may be of another run, and so it takes their place.
    pub(super) fn merge_into(mut self, findings: &mut Vec<Self>, attached_at: u64) {
        if let Some(alike) = findings.iter().position(|old| old.is_like(&self)) {
            let old = findings.remove(alike);
            let (count, seen_at) = (self.count.saturating_add(old.count), self.seen_at);
            if attached_at < old.seen_at && (old.aftermath, old.first_at) < (self.aftermath, self.first_at) {
                self = old;
            }
            (self.count, self.seen_at) = (count, seen_at);
        } else if findings.len() >= MAX_MERGED {
            findings.remove(0);
        }
        findings.push(self);
    }
}
