//! The admin commands and their responses, from `efa_admin_cmds_defs.h`.
//!
//! The parent module explains the names. A response here lacks its leading `acq_common_desc`. A command
//! or response that holds only an object's number has no structure: the number's type stands for it.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::CtrlBuffInfo;
use crate::abi::hw_counters::Counter;
use crate::abi::id::{AhNumber, CqNumber, EqNumber, Gid, Key, PdNumber, QpNumber, UarNumber};

/// An admin command's opcode, `enum efa_admin_aq_opcode`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::FromRepr,
    strum::VariantArray,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum Opcode {
    CreateQp = 1,
    ModifyQp,
    QueryQp,
    DestroyQp,
    CreateAh,
    DestroyAh,
    RegMr,
    DeregMr,
    CreateCq,
    DestroyCq,
    GetFeature,
    SetFeature,
    GetStats,
    AllocPd,
    DeallocPd,
    AllocUar,
    DeallocUar,
    CreateEq,
    DestroyEq,
    AllocMr,
    Service,
    CreateEventCounter = 25,
    DestroyEventCounter,
    AttachEventCounter,
    ModifyEventCounter,
    DetachEventCounter,
}

/// What `GET_FEATURE` and `SET_FEATURE` act on, `enum efa_admin_aq_feature_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum Feature {
    DeviceAttr = 1,
    AenqConfig,
    NetworkAttr,
    QueueAttr1,
    HwHints,
    HostInfo,
    EventQueueAttr,
    QueueAttr2 = 9,
}

/// The transport of a new QP, `enum efa_admin_qp_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum QpType {
    Ud = 1,
    Srd,
}

/// What `MODIFY_EVENT_COUNTER` does, `enum efa_admin_event_counter_modify_ops`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum CounterModifyOp {
    Set,
    Add,
}

/// Whose statistics `GET_STATS` asks for, `enum efa_admin_get_stats_scope`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum StatsScope {
    All,
    Queue,
}

/// Which statistics `GET_STATS` asks for, `enum efa_admin_get_stats_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum StatsType {
    Basic,
    Messages,
    RdmaRead,
    RdmaWrite,
    Network,
}

impl StatsType {
    /// Returns the counters in the order of the fields of `struct efa_admin_*_stats`.
    pub fn counters(self) -> &'static [Counter] {
        use Counter::*;
        match self {
            Self::Basic => &[TxBytes, TxPkts, RxBytes, RxPkts, RxDrops],
            Self::Messages => &[SendBytes, SendWrs, RecvBytes, RecvWrs],
            Self::RdmaRead => &[RdmaReadWrs, RdmaReadBytes, RdmaReadWrErr, RdmaReadRespBytes],
            Self::RdmaWrite => &[RdmaWriteWrs, RdmaWriteBytes, RdmaWriteWrErr, RdmaWriteRecvBytes],
            Self::Network => &[
                RetransBytes,
                RetransPkts,
                RetransTimeoutEvents,
                UnresponsiveRemoteEvents,
                ImpairedRemoteConnEvents,
            ],
        }
    }
}

/// A kind of asynchronous event, `enum efa_admin_aenq_group`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum AenqGroup {
    FatalError = 1,
    Warning,
    Notification,
    KeepAlive,
}

impl AenqGroup {
    /// The mask of all groups.
    pub const ALL: u32 =
        Self::FatalError.bit() | Self::Warning.bit() | Self::Notification.bit() | Self::KeepAlive.bit();

    pub const fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// The size of `os_dist_str`, with which `struct efa_admin_host_info` begins.
pub const OS_DIST_STR_SIZE: usize = 128;

layouts! {
    /// The card writes this `efa_admin_mmio_req_read_less_resp` by DMA when a driver asks for a register.
    struct MmioReadResp { req_id: u16, reg_off: u16, reg_val: u32 }

    struct CreateQpCmd {
        pd: PdNumber,
        qp_type: u8,
        flags: u8,
        sq_base_addr: u64,
        rq_base_addr: u64,
        send_cq_idx: u32,
        recv_cq_idx: u32,
        sq_l_key: Key,
        rq_l_key: Key,
        send_queue_ring_size: u32,
        send_queue_depth: u32,
        recv_queue_ring_size: u32,
        recv_queue_depth: u32,
        uar: UarNumber,
        sl: u8,
        reserved: u8,
        reserved2: u32,
    }
    struct CreateQpResp {
        qp_handle: u32,
        qp_num: QpNumber,
        reserved: u16,
        send_sub_cq_idx: u16,
        recv_sub_cq_idx: u16,
        sq_db_offset: u32,
        rq_db_offset: u32,
        llq_descriptors_offset: u32,
    }
    struct ModifyQpCmd {
        modify_mask: u32,
        qp_handle: u32,
        qp_state: u32,
        cur_qp_state: u32,
        qkey: u32,
        sq_psn: u32,
        sq_drained_async_notify: u8,
        rnr_retry: u8,
        reserved2: u16,
    }
    struct QueryQpResp {
        qp_state: u32,
        qkey: u32,
        sq_psn: u32,
        sq_draining: u8,
        rnr_retry: u8,
        reserved2: u16,
    }

    struct CreateAhCmd { dest_addr: Gid, pd: PdNumber, reserved: u16 }
    struct DestroyAhCmd { ah: AhNumber, pd: PdNumber }

    struct RegMrCmd {
        pd: PdNumber,
        reserved16_w1: u16,
        /// The page buffer list holds up to four addresses, or a [`CtrlBuffInfo`].
        pbl: [u64; 4],
        mr_length: u64,
        flags: u8,
        permissions: u8,
        reserved16_w5: u16,
        /// Drivers leave this zero.
        page_num: u32,
        iova: u64,
    }
    /// The response to `ALLOC_MR` is the first two fields of this one.
    struct RegMrResp {
        l_key: Key,
        r_key: Key,
        validity: u8,
        recv_ic_id: u8,
        rdma_read_ic_id: u8,
        rdma_recv_ic_id: u8,
    }
    struct AllocMrCmd { pd: PdNumber, reserved1: u16, max_pages: u32 }

    struct CreateCqCmd {
        cq_caps_1: u8,
        cq_caps_2: u8,
        sub_cq_depth: u16,
        eqn: EqNumber,
        reserved: u16,
        cq_ba: u64,
        l_key: Key,
        num_sub_cqs: u16,
        uar: UarNumber,
    }
    struct CreateCqResp { cq_idx: CqNumber, sub_cq_actual_depth: u16, db_offset: u32, flags: u32 }

    /// The field `caps` holds only the size of an entry, in words.
    struct CreateEqCmd { depth: u16, msix_vec: u8, caps: u8, ba: u64, event_bitmask: u32, reserved: u32 }

    struct CreateEventCounterCmd { uar: UarNumber, reserved: u16, paddr: u64 }
    struct AttachDetachEventCounterCmd {
        cntr_handle: u32,
        attach_type: u8,
        reserved: [u8; 3],
        qp_handle: u32,
        events: u32,
    }
    struct ModifyEventCounterCmd { cntr_handle: u32, operation: u8, reserved: [u8; 7], value: u64 }

    struct AqGetStatsCmd { control_buffer: CtrlBuffInfo, r#type: u8, scope: u8, scope_modifier: u16 }

    /// The start of `efa_admin_set_feature_cmd`, and without `aenq` also of `efa_admin_get_feature_cmd`.
    struct FeatureCmd {
        control_buffer: CtrlBuffInfo,
        reserved0: u8,
        feature_id: u8,
        reserved16: u16,
        aenq: FeatureAenqDesc,
    }
    struct FeatureAenqDesc { supported_groups: u32, enabled_groups: u32 }
    struct FeatureDeviceAttrDesc {
        supported_features: u64,
        page_size_cap: u64,
        fw_version: u32,
        admin_api_version: u32,
        device_version: u32,
        db_bar: u16,
        phys_addr_width: u8,
        virt_addr_width: u8,
        device_caps: u32,
        max_rdma_size: u32,
        guid: [u8; 8],
        max_link_speed_gbps: u16,
        reserved0: u16,
        reserved1: u32,
    }
    struct FeatureQueueAttrDesc1 {
        max_qp: u32,
        max_sq_depth: u32,
        inline_buf_size: u32,
        max_rq_depth: u32,
        max_cq: u32,
        max_cq_depth: u32,
        sub_cqs_per_cq: u16,
        min_sq_depth: u16,
        max_wr_send_sges: u16,
        max_wr_recv_sges: u16,
        max_mr: u32,
        max_mr_pages: u32,
        max_pd: u32,
        max_ah: u32,
        max_llq_size: u32,
        max_wr_rdma_sges: u16,
        max_tx_batch: u16,
    }
    struct FeatureQueueAttrDesc2 {
        inline_buf_size_ex: u16,
        reserved: [u8; 6],
        supported_event_counter_qp_events: u32,
        max_event_counters: u32,
        event_counter_max_val: u64,
    }
    struct FeatureNetworkAttrDesc { addr: Gid, mtu: u32 }
    struct EventQueueAttrDesc { max_eq: u32, max_eq_depth: u32, event_bitmask: u32 }
}

impl CreateQpCmd {
    pub const UNSOLICITED_WRITE_RECV: u8 = 1 << 2;
    pub const SQ_64_BIT_REQ_ID: u8 = 1 << 3;
}

impl ModifyQpCmd {
    pub const QP_STATE: u32 = 1;
    pub const CUR_QP_STATE: u32 = 1 << 1;
    pub const QKEY: u32 = 1 << 2;
    pub const SQ_PSN: u32 = 1 << 3;
    pub const SQ_DRAINED_ASYNC_NOTIFY: u32 = 1 << 4;
    pub const RNR_RETRY: u32 = 1 << 5;
    /// The bits of `modify_mask` that are not reserved.
    pub const ALL: u32 = Self::QP_STATE
        | Self::CUR_QP_STATE
        | Self::QKEY
        | Self::SQ_PSN
        | Self::SQ_DRAINED_ASYNC_NOTIFY
        | Self::RNR_RETRY;
}

impl RegMrCmd {
    pub const PHYS_PAGE_SIZE_SHIFT: u8 = 0x3f;
    pub const RELAXED_ORDERING_ENABLE: u8 = 1 << 6;
    /// The MR has no page list, and its iova is its DMA address.
    pub const MEM_ADDR_PHY_MODE_EN: u8 = 1 << 7;
}

impl RegMrResp {
    pub const RECV_IC_ID: u8 = 1;
    pub const RDMA_READ_IC_ID: u8 = 1 << 1;
    pub const RDMA_RECV_IC_ID: u8 = 1 << 2;
}

impl CreateCqCmd {
    // This one is in `cq_caps_1`.
    pub const INTERRUPT_MODE_ENABLED: u8 = 1 << 5;

    // These are in `cq_caps_2`.
    pub const CQ_ENTRY_SIZE_WORDS: u8 = 0x1f;
    pub const SET_SRC_ADDR: u8 = 1 << 5;
    pub const SQ_COMP_64_BIT_REQ_ID: u8 = 1 << 6;
}

impl CreateCqResp {
    pub const DB_VALID: u32 = 1;
}

impl CreateEqCmd {
    pub const COMPLETION_EVENTS: u32 = 1;
}

impl AttachDetachEventCounterCmd {
    /// The only `attach_type`, `EFA_ADMIN_EVENT_COUNTER_ATTACH_QP_EVENTS`.
    pub const ATTACH_QP_EVENTS: u8 = 0;
}

impl FeatureDeviceAttrDesc {
    pub const RDMA_READ: u32 = 1;
    pub const RNR_RETRY: u32 = 1 << 1;
    pub const DATA_POLLING_128: u32 = 1 << 2;
    pub const RDMA_WRITE: u32 = 1 << 3;
    pub const UNSOLICITED_WRITE_RECV: u32 = 1 << 4;
    pub const EVENT_COUNTERS: u32 = 1 << 5;
    pub const MR_RELAXED_ORDERING: u32 = 1 << 9;
    pub const SQ_64_BIT_REQ_ID: u32 = 1 << 10;
}
