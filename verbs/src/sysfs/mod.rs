//! A node's `/sys` and `/dev/infiniband`: real files in the fabric's directory, and the rule for
//! which paths lead there.

mod pci;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use softefa_device_model::{Counter, Instance, Profile};
use softefa_fabric::{CardInfo, CardSnapshot, DriverCounter, make_public_directory, write_public_file};
use strum::VariantArray;

pub(crate) const NODE_TYPE_UNSPECIFIED: u8 = 7;
pub(crate) const PORT_ACTIVE: u8 = 4;
pub(crate) const LINK_UP: u8 = 5;

/// The major and minor number of `uverbs<card>`.
pub fn device_number(card: usize) -> (u32, u32) {
    (231, 192 + card as u32)
}

/// A link's rate, as the InfiniBand width and speed that the driver reports for it.
pub(crate) struct PortRate {
    pub width: u8,
    pub speed: u8,
    text: &'static str,
}

impl PortRate {
    pub fn of(profile: &Profile) -> Self {
        match profile.link_gbps {
            400.. => Self { width: 4, speed: 64, text: "400 Gb/sec (8X HDR)" },
            200.. => Self { width: 2, speed: 64, text: "200 Gb/sec (4X HDR)" },
            120.. => Self { width: 8, speed: 8, text: "120 Gb/sec (12X FDR10)" },
            _ => Self { width: 2, speed: 32, text: "100 Gb/sec (4X EDR)" },
        }
    }
}

/// How an absolute path relates to the node's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// `/dev/infiniband/uverbs<card>`.
    Device(usize),
    /// The node's, hiding any of the host's.
    Ours,
    /// The node's if it has such a path, and otherwise the host's.
    Shared,
}

impl Claim {
    /// Every path that a program uses comes through here, so most must leave at the first test.
    pub fn on(path: &[u8]) -> Option<Self> {
        if !path.starts_with(b"/sys/") && !path.starts_with(b"/dev/") {
            return None;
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

/// Whether opening `path`, which may be relative, could read a hardware counter.
pub fn may_be_counter(path: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(path));
    let in_place =
        path.parent().is_some_and(|parent| parent.ends_with("hw_counters") || parent.file_name().is_none());
    let mut names =
        Counter::VARIANTS.iter().map(<&str>::from).chain(DriverCounter::VARIANTS.iter().map(<&str>::from));
    in_place && path.file_name().is_some_and(|name| names.any(|counter| name == counter))
}

/// Writes the nodes' files for the hub.
#[derive(Default)]
pub struct Writer {
    /// What each counter's file holds.
    counters: FxHashMap<PathBuf, u64>,
}

fn write(path: &Path, text: impl std::fmt::Display) -> io::Result<()> {
    write_public_file(path, format!("{text}\n"))
}

/// Both paths are below `sys`. The link is relative, so it holds wherever the tree is seen.
fn link(sys: &Path, from: &str, to: &str) -> io::Result<()> {
    sys.join(from).parent().map_or(Ok(()), make_public_directory)?;
    symlink("../".repeat(from.matches('/').count()) + to, sys.join(from))
}

fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn write_card(root: &Path, pci: &str, index: usize, card: &CardInfo) -> io::Result<()> {
    let sys = root.join("sys");
    let (name, device) = (card.device_name(), format!("{pci}/infiniband/{}", card.device_name()));
    let (port, verbs) = (format!("{device}/ports/1"), format!("{pci}/infiniband_verbs/uverbs{index}"));
    let (major, minor) = device_number(index);
    let files: &[(&str, &str, &dyn std::fmt::Display)] = &[
        (&device, "node_type", &format!("{NODE_TYPE_UNSPECIFIED}: unspecified")),
        (&device, "node_guid", &in_groups(&card.node_guid().to_be_bytes())),
        (&device, "sys_image_guid", &in_groups(&[0; 8])),
        (&device, "node_desc", &""),
        (&device, "fw_ver", &""),
        (&device, "hw_counters/lifespan", &10),
        (&port, "state", &format!("{PORT_ACTIVE}: ACTIVE")),
        (&port, "phys_state", &format!("{LINK_UP}: LinkUp")),
        (&port, "rate", &PortRate::of(&card.profile).text),
        (&port, "link_layer", &"Unknown"),
        (&port, "lid", &"0x0"),
        (&port, "lid_mask_count", &1),
        (&port, "sm_lid", &"0x0"),
        (&port, "sm_sl", &0),
        (&port, "cap_mask", &"0x00000000"),
        (&port, "gids/0", &in_groups(&card.gid.0)),
        (&port, "pkeys/0", &"0xffff"),
        (&port, "hw_counters/lifespan", &10),
        (&verbs, "ibdev", &name),
        (&verbs, "abi_version", &1),
        (&verbs, "dev", &format!("{major}:{minor}")),
    ];
    for (directory, file, text) in files {
        write(&sys.join(directory).join(file), text)?;
    }
    for (from, to) in [
        (format!("class/infiniband/{name}"), &*device),
        (format!("class/infiniband_verbs/uverbs{index}"), &verbs),
        (format!("bus/pci/drivers/efa/{}", card.pci), pci),
        (format!("{pci}/driver"), "bus/pci/drivers/efa"),
        (format!("{device}/device"), pci),
        (format!("{verbs}/device"), pci),
    ] {
        link(&sys, &from, to)?;
    }
    // The shim shows it as a character device, and opens it as one.
    let node = root.join(format!("dev/infiniband/uverbs{index}"));
    write_public_file(&node, "")?;
    fs::set_permissions(node, Permissions::from_mode(0o666))
}

fn write_dmi(sys: &Path, instance_type: &str, first_card: &CardInfo) -> io::Result<()> {
    const ID: &str = "devices/virtual/dmi/id";
    let instance_id = format!("i-0{:012x}{:04x}", first_card.node_guid() >> 16, first_card.id.index());
    let files = [
        ("product_name", instance_type),
        ("board_asset_tag", &instance_id),
        ("sys_vendor", "Amazon EC2"),
        ("board_vendor", "Amazon EC2"),
    ];
    files.into_iter().try_for_each(|(name, text)| write(&sys.join(ID).join(name), text))?;
    link(sys, "class/dmi/id", ID)
}

impl Writer {
    pub fn create(&mut self, root: &Path, instance: &Instance, cards: &[CardSnapshot]) -> io::Result<()> {
        let sys = root.join("sys");
        write(&sys.join("class/infiniband_verbs/abi_version"), 6)?;
        write(&sys.join("module/efa/initstate"), "live")?;
        link(&sys, "bus/pci/drivers/efa/module", "module/efa")?;
        let host_nodes = pci::host_nodes();
        for function in pci::functions(instance) {
            function.write(&sys, &host_nodes)?;
            if let Some(index) = cards.iter().position(|it| it.card.pci == function.address) {
                write_card(root, &function.directory, index, &cards[index].card)?;
            }
        }
        pci::add_hosts_devices(&sys, instance)?;
        instance.name.iter().try_for_each(|name| write_dmi(&sys, name, &cards[0].card))?;
        self.refresh_counters(root, cards)
    }

    pub fn refresh_counters(&mut self, root: &Path, cards: &[CardSnapshot]) -> io::Result<()> {
        for snapshot in cards {
            let device = root.join("sys/class/infiniband").join(snapshot.card.device_name());
            let port = snapshot.port_counters().map(|counter| ("ports/1/hw_counters", counter));
            for (directory, (name, value)) in
                port.chain(snapshot.driver_counters().map(|counter| ("hw_counters", counter)))
            {
                let path = device.join(directory).join(name);
                if self.counters.insert(path.clone(), value) != Some(value) {
                    write(&path, value)?;
                }
            }
        }
        Ok(())
    }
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
