//! Why a call was refused. The errno that the program sees derives from the cause.

use std::io;

use rustix::io::Errno;
use softefa_device_model::abi::QpState;
use softefa_device_model::error;
use softefa_device_model::error::{AdminError, FindingKind};
use softefa_fabric::control::ClientError;

use crate::abi::ib_user_ioctl_verbs::{IB_UVERBS_QPT_RAW_PACKET, IB_UVERBS_QPT_RC, IB_UVERBS_QPT_UC};
use crate::abi::ib_verbs::AttributeMask;

// The program's own memory is unpinnable if it is not mapped in one of these ways.
pub(crate) const READABLE: &str = "readable";
pub(crate) const WRITABLE: &str = "writable";
pub(crate) const OFF_DISK: &str = "privately or from memory: it is a shared mapping of a file on a disk";
pub(crate) const WITHIN_FILE: &str = "from within its file: it lies past the end";
/// This says what is wrong with GPU memory that is registered by its address.
pub(crate) const BY_ADDRESS: &str = "for cards by its address, since this instance type takes only dma-bufs";
pub(crate) const NOT_FOR_RDMA: &str = "for cards, since cuMemCreate was not asked for that";
pub(crate) const REAL_GPU: &str = "for cards, since it is a real GPU's";

pub(crate) const FORKED_WITHOUT_HANDLERS: &str =
    "this process cannot use a card, because a parent with an open one made it with _Fork or clone; use fork";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Card(#[from] AdminError),
    #[error(transparent)]
    Fabric(#[from] ClientError),
    #[error("cannot {step}: {cause}")]
    System { step: &'static str, cause: io::Error },
    #[error("the device was opened before this process forked or found another hub, or is closed")]
    Inherited,
    #[error("{FORKED_WITHOUT_HANDLERS}")]
    ForkedWithoutHandlers,
    #[error("a signal handler interrupted another RDMA call on this thread")]
    Reentered,
    #[error("the node has no card {0}")]
    NoSuchCard(usize),
    #[error("cannot open /dev/infiniband/uverbs{0}, because it is among the node's denied devices")]
    DeniedDevice(usize),
    /// This says which kernel or driver lacks what.
    #[error("{0}")]
    TooOld(String),

    #[error("the program's memory at {0:#x} cannot be reached")]
    Fault(u64),
    #[error("the memory at {address:#x} is not mapped {needed}")]
    Unpinnable { address: u64, needed: &'static str },
    #[error("there is no such {0} in this ABI")]
    UnknownToAbi(&'static str),
    #[error("attribute {id:#x} {problem}")]
    BadAttribute { id: u16, problem: &'static str },
    #[error("the command's buffers are too short")]
    ShortBuffers,
    #[error("{value:#x} is not a valid {what}")]
    Invalid { what: &'static str, value: u64 },
    #[error("{value} is not a valid {what}")]
    AboveLimit { what: &'static str, value: u32, limit: u32 },
    #[error("{0}")]
    Misuse(&'static str),
    #[error("EFA has no {0}")]
    Unsupported(&'static str),
    #[error("handle {0} names no object")]
    NoSuchHandle(u64),
    #[error("the handle in attribute {0:#x} is missing")]
    AbsentHandle(u16),
    #[error("a ring of {0} bytes is more than the kernel can allocate in one piece")]
    RingTooLarge(u32),
    #[error("handle {handle} names no {wanted}")]
    WrongKind { handle: u64, wanted: &'static str },
    #[error("descriptor {fd} is not {wanted}")]
    BadDescriptor { fd: i64, wanted: &'static str },
    #[error("{from} to {to} {}", describe_mask_error(*missing, *excess))]
    QpAttributes { from: QpState, to: QpState, missing: AttributeMask, excess: AttributeMask },
    #[error("qkey {0:#x} has its top bit set, which needs CAP_NET_RAW")]
    PrivilegedQkey(u32),
    #[error("{wanted} bytes would be locked, and RLIMIT_MEMLOCK is {limit}")]
    Memlock { wanted: u64, limit: u64 },
    #[error("RLIMIT_MEMLOCK is zero")]
    NoLockedMemory,
    #[error("one of the operations has a completion counter already")]
    AlreadyCounted,
    #[error("{} is not an EFA transport; there are only SRD and UD", transport_name(*.0))]
    Transport(u32),
    #[error("the queue is full")]
    QueueFull,
    /// The library refused a call without asking the kernel, and gave this errno.
    #[error("{1}")]
    Library(i32, &'static str),
}

fn transport_name(qp_type: u32) -> &'static str {
    match u8::try_from(qp_type) {
        Ok(IB_UVERBS_QPT_RC) => "RC",
        Ok(IB_UVERBS_QPT_UC) => "UC",
        Ok(IB_UVERBS_QPT_RAW_PACKET) => "raw Ethernet",
        _ => "XRC",
    }
}

/// Names the attributes as libibverbs does, since those are the names in the program.
fn describe_mask_error(missing: AttributeMask, excess: AttributeMask) -> String {
    let parts =
        [("lacks", missing), ("may not have", excess)].into_iter().filter(|(_, mask)| !mask.is_empty());
    let names = |mask: AttributeMask| {
        mask.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect::<Vec<_>>().join(" | ")
    };
    parts.map(|(verb, mask)| format!("{verb} {}", names(mask))).collect::<Vec<_>>().join(" and ")
}

impl Error {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Card(AdminError::Injected(error::Errno::ENOMEM)) | Self::Memlock { .. } => Errno::NOMEM,
            Self::Card(AdminError::Injected(error::Errno::EOPNOTSUPP)) => Errno::OPNOTSUPP,
            Self::Card(AdminError::Injected(error::Errno::ETIME)) => Errno::TIME,
            Self::Card(AdminError::Injected(error::Errno::ENODEV)) => Errno::NODEV,
            Self::Card(AdminError::Exhausted(_)) | Self::RingTooLarge(_) | Self::QueueFull => Errno::NOMEM,
            Self::Card(AdminError::Unsupported(_))
            | Self::Unsupported(_)
            | Self::TooOld(_)
            | Self::Transport(_) => Errno::OPNOTSUPP,
            Self::Library(errno, _) => Errno::from_raw_os_error(*errno),
            Self::Card(AdminError::InUse(_)) | Self::AlreadyCounted => Errno::BUSY,
            Self::Fabric(error) => error.shortage().unwrap_or(Errno::IO),
            Self::Card(AdminError::FabricDown(_))
            | Self::Inherited
            | Self::ForkedWithoutHandlers
            | Self::Reentered => Errno::IO,
            Self::System { cause, .. } => Errno::from_io_error(cause).unwrap_or(Errno::IO),
            Self::NoSuchCard(_) | Self::NoSuchHandle(_) | Self::AbsentHandle(_) => Errno::NOENT,
            Self::Fault(_) | Self::Unpinnable { .. } => Errno::FAULT,
            Self::UnknownToAbi(_) => Errno::PROTONOSUPPORT,
            Self::ShortBuffers => Errno::NOSPC,
            Self::BadDescriptor { .. } => Errno::BADF,
            Self::PrivilegedQkey(_) | Self::NoLockedMemory | Self::DeniedDevice(_) => Errno::PERM,
            Self::Card(_)
            | Self::BadAttribute { .. }
            | Self::Invalid { .. }
            | Self::AboveLimit { .. }
            | Self::Misuse(_)
            | Self::WrongKind { .. }
            | Self::QpAttributes { .. } => Errno::INVAL,
        }
    }

    pub(crate) fn errno_name(&self) -> String {
        format!("{:?}", nix::errno::Errno::from_raw(self.errno().raw_os_error()))
    }

    pub(crate) fn kind(&self) -> FindingKind {
        match self {
            Self::Card(error) => error.kind(),
            Self::QueueFull => FindingKind::QueueFull,
            Self::QpAttributes { .. } => FindingKind::BadTransition,
            Self::Unpinnable { .. } => FindingKind::UnpinnableMemory,
            Self::Memlock { .. } | Self::NoLockedMemory => FindingKind::MemlockLimit,
            _ if matches!(self.errno(), Errno::OPNOTSUPP | Errno::PROTONOSUPPORT) => FindingKind::Unsupported,
            Self::System { .. } => FindingKind::OutOfResources,
            _ => FindingKind::InvalidArgument,
        }
    }

    /// Returns the fix for this case, if that is better than its kind's. The card's errors have their own.
    pub(crate) fn fix(&self) -> Option<String> {
        Some(match *self {
            Self::AboveLimit { limit, .. } => format!("ask for {limit} at most"),
            Self::Unpinnable { needed: WRITABLE, .. } => {
                "check the address and the length; register read-only memory without IBV_ACCESS_LOCAL_WRITE, \
                 and in libfabric with FI_SEND alone"
                    .into()
            }
            Self::Unpinnable { needed: READABLE | WITHIN_FILE, .. } => {
                "check the address and the length".into()
            }
            Self::Unpinnable { needed: OFF_DISK, .. } => {
                "map the file with MAP_PRIVATE, keep it in /dev/shm, or register it without \
                 IBV_ACCESS_LOCAL_WRITE"
                    .into()
            }
            Self::Unpinnable { needed: BY_ADDRESS, .. } => {
                "export it with cuMemGetHandleForAddressRange, and use ibv_reg_dmabuf_mr or FI_MR_DMABUF"
                    .into()
            }
            Self::Unpinnable { needed: NOT_FOR_RDMA, .. } => "set allocFlags.gpuDirectRDMACapable".into(),
            Self::Unpinnable { needed: REAL_GPU, .. } => "copy through host memory, or use --gpus".into(),
            Self::TooOld(_) => {
                "do without it where the device does not offer it, or require a newer system".into()
            }
            Self::Unpinnable { .. } => {
                "register GPU memory within one allocation, and only on an instance type with GPUDirect"
                    .into()
            }
            Self::Memlock { wanted, .. } => format!(
                "raise `ulimit -l` to {} or more, or give the container `--ulimit memlock=-1`",
                wanted.div_ceil(1024)
            ),
            Self::Misuse(_) | Self::Library(..) => "change the call so that it meets those terms".into(),
            Self::Transport(_) => "make an SRD QP with efadv_create_qp_ex, or a UD QP".into(),
            _ => return None,
        })
    }

    /// Says whether the program's own memory could not be pinned. No library probes for that.
    pub(crate) fn is_about_host_memory(&self) -> bool {
        matches!(self, Self::Unpinnable { needed: READABLE | WRITABLE | OFF_DISK | WITHIN_FILE, .. })
    }

    /// Returns whether softefa itself is the cause, and no finding can say so. The user must be told.
    pub fn is_ours(&self) -> bool {
        matches!(
            self,
            Self::Card(AdminError::FabricDown(_))
                | Self::Fabric(_)
                | Self::System { .. }
                | Self::ForkedWithoutHandlers
                | Self::DeniedDevice(_)
        )
    }
}

/// Refuses the call with `EINVAL` unless `valid` holds.
pub(crate) fn require(valid: bool, what: &'static str, value: impl Into<u64>) -> Result<(), Error> {
    if valid { Ok(()) } else { Err(Error::Invalid { what, value: value.into() }) }
}

/// Refuses the call with `EINVAL` if `value` is above `limit`.
pub(crate) fn require_within(limit: u32, what: &'static str, value: u32) -> Result<(), Error> {
    if value <= limit { Ok(()) } else { Err(Error::AboveLimit { what, value, limit }) }
}

/// Names the step that a system call was part of.
pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System { step, cause: cause.into() })
    }
}
