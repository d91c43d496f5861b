//! Values that cross the ABI, but that only the kernel's own `rdma/ib_verbs.h` defines.

super::constants! {
    // enum ib_mtu
    pub const IB_MTU_4096: u8 = 5;

    // enum ib_qp_attr_mask
    pub const IB_QP_STATE: u32 = 1 << 0;
    pub const IB_QP_CUR_STATE: u32 = 1 << 1;
    pub const IB_QP_EN_SQD_ASYNC_NOTIFY: u32 = 1 << 2;
    pub const IB_QP_PKEY_INDEX: u32 = 1 << 4;
    pub const IB_QP_PORT: u32 = 1 << 5;
    pub const IB_QP_QKEY: u32 = 1 << 6;
    pub const IB_QP_AV: u32 = 1 << 7;
    pub const IB_QP_RNR_RETRY: u32 = 1 << 11;
    pub const IB_QP_ALT_PATH: u32 = 1 << 14;
    pub const IB_QP_SQ_PSN: u32 = 1 << 16;
    pub const IB_QP_CAP: u32 = 1 << 19;
    pub const IB_QP_ATTR_STANDARD_BITS: u32 = (1 << 21) - 1;
}

bitflags::bitflags! {
    /// The bits of `ib_qp_attr_mask` that mean something to EFA.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttributeMask: u32 {
        const STATE = IB_QP_STATE;
        const CUR_STATE = IB_QP_CUR_STATE;
        const EN_SQD_ASYNC_NOTIFY = IB_QP_EN_SQD_ASYNC_NOTIFY;
        const PKEY_INDEX = IB_QP_PKEY_INDEX;
        const PORT = IB_QP_PORT;
        const QKEY = IB_QP_QKEY;
        const RNR_RETRY = IB_QP_RNR_RETRY;
        const SQ_PSN = IB_QP_SQ_PSN;
        const CAP = IB_QP_CAP;
    }
}
