//! The port's hardware counters.

/// A counter has the name that `efa_verbs.c` gives it in sysfs. Byte counts cover payload only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Counter {
    TxBytes,
    TxPkts,
    RxBytes,
    RxPkts,
    RxDrops,
    SendBytes,
    SendWrs,
    RecvBytes,
    RecvWrs,
    RdmaReadWrs,
    RdmaReadBytes,
    RdmaReadWrErr,
    RdmaReadRespBytes,
    RdmaWriteWrs,
    RdmaWriteBytes,
    RdmaWriteWrErr,
    RdmaWriteRecvBytes,
    RetransBytes,
    RetransPkts,
    RetransTimeoutEvents,
    UnresponsiveRemoteEvents,
    ImpairedRemoteConnEvents,
}
