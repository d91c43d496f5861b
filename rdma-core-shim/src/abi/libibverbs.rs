//! Offsets and constants from rdma-core's `infiniband/verbs.h`.
//!
//! A module is named after a structure, and each constant in it is the offset in bytes of the field of
//! that name. The objects that `efadv.h` creates are these same structures.

/// A QP and a CQ each have a `pthread_mutex_t`, which is larger on arm64 than on x86-64.
const MUTEX: usize = size_of::<libc::pthread_mutex_t>();

/// The functions in this structure are members of its `ops`, a `struct ibv_context_ops`.
pub mod ibv_context {
    pub const ALLOC_MW: usize = 64;
    pub const POLL_CQ: usize = 96;
    pub const REQ_NOTIFY_CQ: usize = 104;
    pub const COMPAT_CREATE_SRQ: usize = 136;
    pub const COMPAT_CREATE_QP: usize = 176;
    pub const POST_SEND: usize = 208;
    pub const POST_RECV: usize = 216;
    pub const COMPAT_ATTACH_MCAST: usize = 240;
    pub const CMD_FD: usize = 264;
}

/// This structure ends in the `ibv_context` and grows at its start, so its offsets count back from there.
pub mod verbs_context {
    pub const PRIV: isize = -112;
    pub const QUERY_DEVICE_EX: isize = -104;
    pub const CREATE_QP_EX: isize = -56;
    pub const CREATE_SRQ_EX: isize = -40;
}

/// This structure starts with the fields of `struct ibv_cq`.
pub mod ibv_cq_ex {
    pub const CONTEXT: usize = 0;
    pub const START_POLL: usize = super::MUTEX + 104;
    pub const NEXT_POLL: usize = super::MUTEX + 112;
}

pub mod ibv_qp {
    pub const CONTEXT: usize = 0;
    pub const SEND_CQ: usize = 24;
    pub const RECV_CQ: usize = 32;
    pub const HANDLE: usize = 48;
    pub const QP_NUM: usize = 52;
}

/// This structure starts with a `struct ibv_qp`.
pub mod ibv_qp_ex {
    pub const WR_ID: usize = super::MUTEX + 128;
    pub const WR_START: usize = super::MUTEX + 280;
    pub const WR_COMPLETE: usize = super::MUTEX + 288;
    pub const WR_ABORT: usize = super::MUTEX + 296;
}

/// `struct ibv_qp_init_attr_ex` starts with the same fields.
pub mod ibv_qp_init_attr {
    pub const CAP: usize = 32;
    pub const QP_TYPE: usize = 52;
}

pub mod ibv_qp_init_attr_ex {
    pub const COMP_MASK: usize = 60;
    pub const SEND_OPS_FLAGS: usize = 128;
}

pub mod efadv_qp_init_attr {
    pub const FLAGS: usize = 12;
}

pub mod ibv_pd {
    pub const CONTEXT: usize = 0;
}

pub mod ibv_send_wr {
    pub const WR_ID: usize = 0;
    pub const NEXT: usize = 8;
}

pub const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;

// These are the members of `enum ibv_qp_create_send_ops_flags` that some EFA cards have.
pub const IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1 << 0;
pub const IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u64 = 1 << 1;
pub const IBV_QP_EX_WITH_SEND: u64 = 1 << 2;
pub const IBV_QP_EX_WITH_SEND_WITH_IMM: u64 = 1 << 3;
pub const IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;

pub const EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV: u16 = 1 << 0;

// These are the members of `enum ibv_qp_type` that EFA lacks.
pub const IBV_QPT_RC: u32 = 2;
pub const IBV_QPT_UC: u32 = 3;
pub const IBV_QPT_RAW_PACKET: u32 = 8;
pub const IBV_QPT_XRC_SEND: u32 = 9;
pub const IBV_QPT_XRC_RECV: u32 = 10;
