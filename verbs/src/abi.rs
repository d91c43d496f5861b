//! The parts of the kernel's ABI that more than one module needs.

bitflags::bitflags! {
    /// Those of `ibv_qp_attr_mask` that mean something to EFA.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttributeMask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const RNR_RETRY = 1 << 11;
        const SQ_PSN = 1 << 16;
        const CAP = 1 << 19;
    }
}

impl AttributeMask {
    pub(crate) fn complaint(missing: Self, excess: Self) -> String {
        let parts =
            [("lacks", missing), ("may not have", excess)].into_iter().filter(|(_, mask)| !mask.is_empty());
        let names = |mask: Self| {
            mask.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect::<Vec<_>>().join(" | ")
        };
        parts.map(|(verb, mask)| format!("{verb} {}", names(mask))).collect::<Vec<_>>().join(" and ")
    }
}

pub(crate) const EFA_DRIVER_ID: u32 = 17;
