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

pub(crate) fn count_sent(host: &impl crate::Host, packet: &crate::Departure) {
    host.count(Counter::TxPkts, 1);
    host.count(Counter::TxBytes, packet.length as u64);
    host.sent(packet);
}

pub(crate) fn count_received(host: &impl crate::Host, payload: usize) {
    host.count(Counter::RxPkts, 1);
    host.count(Counter::RxBytes, payload as u64);
}
