//! Which of the paths that a program uses lead to its node's files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use softefa_device_model::abi::Counter;
use softefa_fabric::telemetry::DriverCounter;
use strum::VariantArray;

/// The name of a card in `/sys/dev/char` starts with `IB_UVERBS_MAJOR`.
const UVERBS_MAJOR: &[u8] = b"231:";

/// How an absolute path relates to the node's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The path is `/dev/infiniband/uverbs<card>`.
    Device(usize),
    /// The path is the node's, and hides any such path of the host.
    Ours,
    /// The path belongs to the GPUs' drivers. It is the node's with `--gpus`.
    GpuDriver,
    /// The path is the node's if the node has it, and otherwise the host's.
    Shared,
}

impl Claim {
    /// Every path that a program uses comes through here, so most must leave at the first test.
    pub fn on(path: &[u8]) -> Option<Self> {
        if !path.starts_with(b"/sys/") && !path.starts_with(b"/dev/") {
            return (path == b"/proc/modules").then_some(Self::Shared);
        }
        let mut parts = path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
        match [parts.next()?, parts.next()?, parts.next().unwrap_or_default()] {
            [b"dev", b"infiniband", name] => {
                let card =
                    name.strip_prefix(b"uverbs").and_then(|number| str::from_utf8(number).ok()?.parse().ok());
                Some(card.filter(|_| parts.next().is_none()).map_or(Self::Ours, Self::Device))
            }
            [b"sys", b"class", b"infiniband" | b"infiniband_verbs"] => Some(Self::Ours),
            [b"sys", b"module", b"efa"] | [b"sys", b"class", b"pci_bus" | b"dmi"] => Some(Self::Shared),
            [b"sys", b"dev", b"char"] if parts.next()?.starts_with(UVERBS_MAJOR) => Some(Self::Shared),
            [b"sys", b"module", b"efa_nv_peermem" | b"nvidia"] => Some(Self::GpuDriver),
            [b"sys", b"bus", b"pci"] => match [parts.next()?, parts.next().unwrap_or_default()] {
                [b"devices", _] | [b"drivers", b"efa"] => Some(Self::Shared),
                _ => None,
            },
            [b"sys", b"devices", b"virtual"] if parts.next()? == b"dmi" => Some(Self::Shared),
            [b"sys", b"devices", bus] if bus.starts_with(b"pci") => Some(Self::Shared),
            _ => None,
        }
    }
}

/// Returns whether opening `path`, which may be relative, could read a hardware counter.
pub fn may_be_counter(path: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(path));
    let in_place =
        path.parent().is_some_and(|parent| parent.ends_with("hw_counters") || parent.file_name().is_none());
    let mut names =
        Counter::VARIANTS.iter().map(<&str>::from).chain(DriverCounter::VARIANTS.iter().map(<&str>::from));
    in_place && path.file_name().is_some_and(|name| names.any(|counter| name == counter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_components_are_claimed() {
        assert_eq!(Claim::on(b"/sys//class/./infiniband/rdmap79s0"), Some(Claim::Ours));
        assert_eq!(Claim::on(b"/dev/infiniband/uverbs12"), Some(Claim::Device(12)));
        assert_eq!(Claim::on(b"/dev/infiniband/rdma_cm"), Some(Claim::Ours));
        assert_eq!(Claim::on(b"/sys/class/infiniband_mad"), None);
        assert_eq!(Claim::on(b"/home/sys/class/infiniband"), None);
    }

    #[test]
    fn a_network_interfaces_statistics_are_not_counters_of_ours() {
        assert!(may_be_counter(b"ports/1/hw_counters/tx_bytes"));
        assert!(may_be_counter(b"./tx_bytes"));
        assert!(!may_be_counter(b"/sys/class/net/eth0/statistics/tx_bytes"));
    }
}
