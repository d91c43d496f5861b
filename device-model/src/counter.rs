//! The port's hardware counters.

/// Named as in sysfs. Byte counts cover payload only.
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

pub(crate) fn count_sent(platform: &impl crate::Platform, packet: &crate::TxPacket) {
    platform.count(Counter::TxPkts, 1);
    platform.count(Counter::TxBytes, packet.length as u64);
    platform.sent(packet);
}

pub(crate) fn count_received(platform: &impl crate::Platform, payload: usize) {
    platform.count(Counter::RxPkts, 1);
    platform.count(Counter::RxBytes, payload as u64);
}
