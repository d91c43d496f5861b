//! A node's PCI tree, as hwloc, `lspci` and NCCL read it.

use std::path::Path;
use std::{fs, io};

use softefa_device_model::profile::{Instance, PciAddress, PciGroup, PcieLink, Profile};
use softefa_os::public_files::write_public_file;

use super::{link, write};

const NVIDIA: u16 = 0x10de;
const AMAZON_BRIDGE: u16 = 0x0200;
const BRIDGE_LINK: PcieLink = PcieLink { generation: 5, lanes: 16 };

/// With the type of port that PCI Express gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Endpoint = 0,
    RootPort = 4,
    Upstream = 5,
    Downstream = 6,
}

pub(super) struct PciDevice {
    pub address: PciAddress,
    /// Below `/sys`.
    pub directory: String,
    number: u8,
    role: Role,
    ids: [u16; 2],
    class: u32,
    link: PcieLink,
    /// The first and the last behind it.
    buses: [u8; 2],
    socket: Option<u8>,
}

fn root(bus: u8) -> String {
    format!("devices/pci0000:{bus:02x}")
}

pub(super) fn functions(instance: &Instance) -> Vec<PciDevice> {
    instance.groups.iter().flat_map(|group| functions_of(instance, group)).collect()
}

fn functions_of(instance: &Instance, group: &PciGroup) -> Vec<PciDevice> {
    let bridge = |parent: &str, bus: u8, port: u8, role, buses| {
        // A switch has room for 32 devices, so further ports are second functions.
        let (address, number) = (PciAddress { bus, device: port % 32 }, port / 32);
        let directory = format!("{parent}/0000:{bus:02x}:{:02x}.{number}", address.device);
        let ids = [Profile::PCI_VENDOR_ID, AMAZON_BRIDGE];
        PciDevice {
            address,
            directory,
            number,
            role,
            ids,
            class: 0x06_0400,
            link: BRIDGE_LINK,
            buses,
            socket: group.socket,
        }
    };
    let mut all = Vec::new();
    if let Some(bus) = group.switch {
        all.push(bridge(&root(bus), bus, 0, Role::RootPort, [bus + 1, *group.buses().end()]));
        all.push(bridge(&all[0].directory, bus + 1, 0, Role::Upstream, [bus + 2, *group.buses().end()]));
    }
    for (port, address) in (0..).zip(group.devices()) {
        let parent = group.switch.map_or(root(address.bus), |bus| {
            all.push(bridge(&all[1].directory, bus + 2, port, Role::Downstream, [address.bus; 2]));
            all[all.len() - 1].directory.clone()
        });
        let (ids, class, link) = match instance.gpu.as_ref().filter(|_| group.gpus.contains(&address)) {
            Some(gpu) => ([NVIDIA, gpu.pci_device_id], 0x03_0200, gpu.pcie),
            None => ([Profile::PCI_VENDOR_ID, instance.card.pci_device_id], 0x02_0000, instance.card_pcie),
        };
        let directory = format!("{parent}/{address}");
        all.push(PciDevice {
            address,
            directory,
            number: 0,
            role: Role::Endpoint,
            ids,
            class,
            link,
            buses: [0; 2],
            socket: group.socket,
        });
    }
    all
}

impl PciDevice {
    fn name(&self) -> &str {
        self.directory.rsplit('/').next().unwrap_or_default()
    }

    fn config_space(&self) -> [u8; 256] {
        const EXPRESS: usize = 0x40;
        let (mut space, is_bridge) = ([0; 256], self.role != Role::Endpoint);
        let mut put = |at: usize, bytes: &[u8]| space[at..][..bytes.len()].copy_from_slice(bytes);
        let (ids, link) = (
            self.ids.map(u16::to_le_bytes).concat(),
            u16::from(self.link.lanes) << 4 | u16::from(self.link.generation),
        );
        put(0x00, &ids);
        // Memory and bus mastering are on, and there is a list of capabilities.
        put(0x04, &[0x06, 0, 0x10, 0]);
        put(0x08, &(self.class << 8).to_le_bytes());
        put(0x0e, &[if is_bridge { 0x81 } else { 0 }]);
        if is_bridge {
            put(0x18, &[self.address.bus, self.buses[0], self.buses[1]])
        } else {
            put(0x2c, &ids)
        }
        put(0x34, &[EXPRESS as u8]);
        put(EXPRESS, &[0x10, 0, (self.role as u8) << 4 | 2, 0]);
        put(EXPRESS + 0x0c, &link.to_le_bytes());
        put(EXPRESS + 0x12, &link.to_le_bytes());
        space
    }

    pub fn write(&self, sys: &Path, host_nodes: &[NumaNode]) -> io::Result<()> {
        let Self { directory, ids: [vendor, device], class, link: PcieLink { generation, lanes }, .. } = self;
        let speed = format!(
            "{} GT/s PCIe",
            ["2.5", "5.0", "8.0", "16.0", "32.0", "64.0"][usize::from(*generation) - 1]
        );
        let node = self
            .socket
            .filter(|_| !host_nodes.is_empty())
            .map(|socket| &host_nodes[usize::from(socket) % host_nodes.len()]);
        let [_, base, sub, interface] = class.to_be_bytes();
        let modalias = format!(
            "pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}bc{base:02X}sc{sub:02X}i{interface:02X}"
        );
        let files = [
            (&["vendor", "subsystem_vendor"][..], format!("{vendor:#06x}")),
            (&["device", "subsystem_device"], format!("{device:#06x}")),
            (&["max_link_speed", "current_link_speed"], speed),
            (&["max_link_width", "current_link_width"], lanes.to_string()),
            (&["class"], format!("{class:#08x}")),
            (&["revision"], "0x00".into()),
            (&["irq"], "0".into()),
            (&["resource"], [["0x0000000000000000"; 3].join(" ").as_str(); 7].join("\n")),
            (&["numa_node"], node.map_or("-1".into(), |node| node.number.to_string())),
            (&["modalias"], modalias),
        ];
        let locality = node.into_iter().flat_map(|node| {
            [(&["local_cpus"][..], node.mask.clone()), (&["local_cpulist"], node.list.clone())]
        });
        for (names, text) in files.into_iter().chain(locality) {
            names.iter().try_for_each(|name| write(&sys.join(directory).join(name), &text))?;
        }
        write_public_file(&sys.join(directory).join("config"), self.config_space())?;
        link(sys, &format!("bus/pci/devices/{}", self.name()), directory)?;
        link(sys, &format!("{directory}/subsystem"), "bus/pci")?;
        // The first function on a bus makes its entry.
        let (parent, bus) =
            (directory.rsplit_once('/').unwrap_or_default().0, format!("0000:{:02x}", self.address.bus));
        if self.number == 0 && !sys.join("class/pci_bus").join(&bus).exists() {
            link(sys, &format!("{parent}/pci_bus/{bus}/device"), parent)?;
            link(sys, &format!("class/pci_bus/{bus}"), &format!("{parent}/pci_bus/{bus}"))?;
        }
        Ok(())
    }
}

pub(super) struct NumaNode {
    number: u32,
    mask: String,
    list: String,
}

/// Those of the host that have CPUs.
pub(super) fn host_nodes() -> Vec<NumaNode> {
    let describe = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        let [mask, list] = ["cpumap", "cpulist"]
            .map(|file| Some(fs::read_to_string(entry.path().join(file)).ok()?.trim().to_owned()));
        Some(NumaNode { number, mask: mask?, list: list.filter(|list| !list.is_empty())? })
    };
    let mut nodes: Vec<_> = fs::read_dir("/sys/devices/system/node")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(describe)
        .collect();
    nodes.sort_by_key(|node| node.number);
    nodes
}

/// Lists the host's own devices too, but for those on buses that the node has taken.
pub(super) fn add_hosts_devices(sys: &Path, instance: &Instance) -> io::Result<()> {
    for directory in ["bus/pci/devices", "class/pci_bus"] {
        // By raw calls, since an enclosing run's shim would show its own node.
        let listing = rustix::fs::open(
            format!("/sys/{directory}"),
            rustix::fs::OFlags::DIRECTORY | rustix::fs::OFlags::CLOEXEC,
            0.into(),
        );
        let Ok(listing) = listing else { continue };
        for entry in rustix::fs::Dir::read_from(&listing)?.flatten() {
            let name = entry.file_name().to_string_lossy();
            let bus = name.strip_prefix("0000:").and_then(|rest| u8::from_str_radix(rest.get(..2)?, 16).ok());
            let is_taken =
                bus.is_some_and(|bus| bus > 0 && instance.groups.iter().any(|it| it.buses().contains(&bus)));
            let own = sys.join(directory).join(&*name);
            if let Ok(target) = rustix::fs::readlinkat(&listing, entry.file_name(), Vec::new())
                && !is_taken
                && !own.exists()
            {
                std::os::unix::fs::symlink(
                    format!("/sys/{}", target.to_string_lossy().trim_start_matches("../")),
                    own,
                )?;
            }
        }
    }
    Ok(())
}
