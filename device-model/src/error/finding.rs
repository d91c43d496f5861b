//! The kinds of thing that can go wrong, under names that users may rely on.

use serde::{Deserialize, Serialize};

use super::admin::AdminError;
use super::completion::{AccessError, Nak, WcError};
use super::violation::Violation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// Real hardware punishes it silently, or only sometimes.
    Misuse,
    /// The program was told.
    Error,
    Note,
}

macro_rules! kinds {
    ($($severity:ident { $($kind:ident: $fix:literal,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::VariantNames)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
        pub enum FindingKind { $($($kind,)*)* }

        impl FindingKind {
            pub fn severity(self) -> Severity {
                match self { $($(Self::$kind)|* => Severity::$severity,)* }
            }

            /// Returns the usual fix for a finding of this kind.
            pub fn fix(self) -> &'static str {
                match self { $($(Self::$kind => $fix,)*)* }
            }
        }
    };
}

kinds! {
    Misuse {
        BufferChanged: "leave a buffer alone until its completion has been polled, or send it inline",
        UnmappedMemory: "deregister memory before it is unmapped or freed; a cache of registrations must \
            hear of that",
        EarlyDeregistration: "poll the completions of an MR's requests before deregistering it",
        EarlyAhDestruction: "poll the completions of an address handle's requests before destroying it",
        CqOverflow: "poll more often, or make the CQ as deep as all that can complete on it",
        DoorbellOverrun: "write the count of all entries ever posted, and post no more than the ring has \
            room for",
        ReservedBits: "clear each descriptor before filling it in",
        MixedGenerations: "give all nodes that talk to a P4d or P4de one of those types",
        UnfinishedCopy: "synchronize the stream, or an event on it, before a buffer is sent or offered \
                         to a peer",
        DriverMistake: "SOFTEFA_LOG=debug shows the accesses and commands that led to it",
        DriverLeak: "destroy each object on the card before its last reference goes, on error paths too",
        KernelReport: "read the kernel's whole report, which --check prints",
    }
    Error {
        OutOfBounds: "register the whole buffer",
        StaleKey: "keep an MR registered until both ends are done with it",
        UnknownKey: "use the lkey of your own MR, and the rkey that the target sent for this card",
        ForeignKey: "register the memory in the protection domain of the queue pair",
        MissingRight: "register it with LOCAL_WRITE to receive or read into it, and REMOTE_READ or \
            REMOTE_WRITE for peers",
        InvalidAh: "make the address handle in the protection domain of the queue pair, and keep it",
        TooLong: "split a send at the MTU and RDMA at max_rdma_size",
        ReceiveTooShort: "post receives as large as the largest message, and 40 bytes more for UD",
        BadReceive: "see the finding on the receiver's side",
        ReceiverNotReady: "post receives before the peer sends, or set rnr_retry to 7",
        NoSuchQp: "exchange addresses once the queue pairs are in RTR, and keep them until the peer is done",
        WrongQkey: "send with the qkey that the destination set in INIT",
        UnknownPeer: "have the target call ibv_create_ah or fi_av_insert for the sender before any RDMA",
        UnsolicitedMismatch: "give both queue pairs EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV, or neither",
        PeerFailed: "look for why the peer ended; have it wait until all are done",
        PeerUnresponsive: "look for a fault rule or a cut link that has come between the two cards",
        PeerUnreachable: "look for a security group, a fault rule or a cut link between the two cards",
        MalformedRequest: "compare the descriptor with efa_io_defs.h",
        Flushed: "none is needed at teardown; otherwise look for what put the queue pair in ERR",
        InjectedFault: "none: a fault rule asked for it",
        Unsupported: "use SRD or UD, and only what efadv_query_device offers",
        LimitReached: "reuse or destroy objects: all processes on a node share each card's limits",
        OutOfResources: "this is softefa's own need: raise `ulimit -n`, `-v` or `-f`, or free some memory",
        QueueFull: "poll for completions, and post again",
        ObjectInUse: "destroy queue pairs first, then AHs, MRs and CQs, and the protection \
            domain last",
        BadTransition: "go to INIT with PKEY_INDEX, PORT and QKEY, then to RTR, then to RTS with SQ_PSN",
        UnknownDestination: "set is_global and the peer's GID, and keep both nodes in one availability zone",
        UnpinnableMemory: "register only mapped memory, and ask for LOCAL_WRITE only if it is writable",
        MemlockLimit: "raise `ulimit -l`, or give the container `--ulimit memlock=-1`",
        GpuMemoryAccess: "copy with cudaMemcpy, and tell libraries that the buffer is a device's",
        UnsupportedCuda: "softefa has GPU memory only; skip what needs more, and link cudart dynamically",
        InvalidArgument: "compare the arguments with the limits that `ibv_devinfo -v` prints",
    }
    Note {
        OverlappingReceives: "give each posted receive its own bytes, if their contents matter",
        OverlappingWrites: "wait for the first write's completion, if their order matters",
        LandedTwice: "leave the target of a write alone until its sender has the completion; polling the \
            bytes is safe only where ibv_query_qp_data_in_order says so",
        NewAh: "find such a sender by its GID (EFADV_WC_EX_WITH_SGID), or by an address in the message",
        ForkWithHugePages: "call ibv_fork_init with RDMAV_HUGEPAGES_SAFE=1, use posix_spawn, or keep as many \
            huge pages free",
        AboveMemlock: "raise `ulimit -l` where this will run",
        LeakedObjects: "destroy them, if the process could live on",
        NoHooks: "none is needed but for speed: post through libibverbs, or through a shared libfabric",
    }
}

impl AccessError {
    pub fn kind(self) -> FindingKind {
        match self {
            Self::UnknownKey(_) => FindingKind::UnknownKey,
            Self::Deregistered { .. } => FindingKind::StaleKey,
            Self::ForeignKey(_) => FindingKind::ForeignKey,
            Self::Forbidden(_) => FindingKind::MissingRight,
            Self::OutOfBounds { .. } => FindingKind::OutOfBounds,
            Self::Unmapped { .. } => FindingKind::UnmappedMemory,
            Self::StillRegistered(_) => FindingKind::ObjectInUse,
        }
    }
}

impl Nak {
    fn kind(self) -> FindingKind {
        match self {
            Self::NoSuchQp(_) | Self::QpNotReceiving(_) | Self::WrongTransport(_) => FindingKind::NoSuchQp,
            Self::ProcessGone | Self::Garbled => FindingKind::PeerFailed,
            Self::WrongQkey(_) => FindingKind::WrongQkey,
            Self::ReceiverNotReady => FindingKind::ReceiverNotReady,
            Self::ReceiveTooShort { .. } => FindingKind::ReceiveTooShort,
            Self::BadReceive => FindingKind::BadReceive,
            Self::Access(error) => error.kind(),
            Self::UnknownPeer => FindingKind::UnknownPeer,
            Self::UnsolicitedMismatch => FindingKind::UnsolicitedMismatch,
            Self::Lost | Self::Silent(_) | Self::HubGone | Self::NodeGone => FindingKind::PeerUnresponsive,
            Self::NoRing => FindingKind::OutOfResources,
            Self::CqFull { .. } => FindingKind::CqOverflow,
            Self::ReadByP4d => FindingKind::MixedGenerations,
        }
    }
}

impl WcError {
    pub fn kind(self) -> FindingKind {
        match self {
            Self::QpInError | Self::QpDestroyed | Self::AhDestroyed(_) => FindingKind::Flushed,
            Self::Malformed(_) => FindingKind::MalformedRequest,
            Self::UnsupportedOperation { .. } => FindingKind::Unsupported,
            Self::InvalidAh(_) => FindingKind::InvalidAh,
            Self::Access(error) => error.kind(),
            Self::TooLong { .. } => FindingKind::TooLong,
            Self::ReceiveTooShort { .. } => FindingKind::ReceiveTooShort,
            Self::Rejected(nak) | Self::Aborted(nak) => nak.kind(),
            Self::Unresponsive => FindingKind::PeerUnresponsive,
            Self::Unreachable => FindingKind::PeerUnreachable,
            Self::Injected(_) => FindingKind::InjectedFault,
        }
    }
}

impl AdminError {
    pub fn kind(&self) -> FindingKind {
        match self {
            Self::Exhausted(_) => FindingKind::LimitReached,
            Self::Unsupported(_) => FindingKind::Unsupported,
            Self::InUse(_) => FindingKind::ObjectInUse,
            Self::Transition { .. } | Self::WrongState(_) => FindingKind::BadTransition,
            Self::UnknownDestination(_) => FindingKind::UnknownDestination,
            Self::Injected(_) => FindingKind::InjectedFault,
            _ => FindingKind::InvalidArgument,
        }
    }
}

impl Violation {
    pub fn kind(&self) -> FindingKind {
        match self {
            Self::SendDoorbell { .. } | Self::ReceiveDoorbell { .. } | Self::OverlongBatch { .. } => {
                FindingKind::DoorbellOverrun
            }
            Self::BufferChanged { .. } => FindingKind::BufferChanged,
            Self::EarlyDeregistration { .. } => FindingKind::EarlyDeregistration,
            Self::EarlyAhDestruction { .. } => FindingKind::EarlyAhDestruction,
            Self::CqOverflow { .. } => FindingKind::CqOverflow,
            Self::ReservedBits { .. } => FindingKind::ReservedBits,
            Self::OverlappingReceives { .. } => FindingKind::OverlappingReceives,
            Self::OverlappingWrites { .. } => FindingKind::OverlappingWrites,
            Self::MixedGenerations { .. } => FindingKind::MixedGenerations,
            Self::LandedTwice { .. } => FindingKind::LandedTwice,
            Self::NewAh { .. } => FindingKind::NewAh,
            Self::LeftOnCard(_) => FindingKind::DriverLeak,
            Self::PassedOn(_, error) => error.kind(),
            _ => FindingKind::DriverMistake,
        }
    }
}
