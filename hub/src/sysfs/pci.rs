//! A node's PCI tree, as hwloc, `lspci` and NCCL read it.

use std::ops::RangeInclusive;
use std::path::Path;
use std::{fs, io};

use az::Az;
use softefa_device_model::profile::{Instance, PciAddress, PciGroup, PcieLink, Profile};
use softefa_os::public_files::write_public_file;

use super::pci_regs::*;
use super::{link, write};

// The kernel's `linux/pci_ids.h` defines these.
const PCI_VENDOR_ID_NVIDIA: u16 = 0x10de;
const PCI_CLASS_NETWORK_ETHERNET: u16 = 0x0200;
const PCI_CLASS_DISPLAY_3D: u16 = 0x0302;
const PCI_CLASS_BRIDGE_PCI: u16 = 0x0604;

const AMAZON_BRIDGE_ID: u16 = 0x0200;
const BRIDGE_LINK: PcieLink = PcieLink { generation: 5, lanes: 16 };
const DEVICES_PER_BUS: u8 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum PortType {
    Endpoint = PCI_EXP_TYPE_ENDPOINT,
    RootPort = PCI_EXP_TYPE_ROOT_PORT,
    Upstream = PCI_EXP_TYPE_UPSTREAM,
    Downstream = PCI_EXP_TYPE_DOWNSTREAM,
}

/// A card, a GPU or a bridge.
pub(super) struct PciFunction {
    pub address: PciAddress,
    /// This path is relative to `/sys`.
    pub directory: String,
    function_number: u8,
    port_type: PortType,
    vendor_id: u16,
    device_id: u16,
    class: u16,
    link: PcieLink,
    /// A bridge has these buses behind it.
    buses: Option<RangeInclusive<u8>>,
    socket: Option<u8>,
}

fn root(bus: u8) -> String {
    format!("devices/pci0000:{bus:02x}")
}

pub(super) fn functions(instance: &Instance) -> Vec<PciFunction> {
    instance.groups.iter().flat_map(|group| functions_of(instance, group)).collect()
}

fn functions_of(instance: &Instance, group: &PciGroup) -> Vec<PciFunction> {
    let bridge = |parent: &str, bus: u8, port: u8, port_type, buses| {
        // A bus has room for 32 devices, so further ports are second functions.
        let address = PciAddress { bus, device: port % DEVICES_PER_BUS };
        let function_number = port / DEVICES_PER_BUS;
        let directory = format!("{parent}/0000:{bus:02x}:{:02x}.{function_number}", address.device);
        PciFunction {
            address,
            directory,
            function_number,
            port_type,
            vendor_id: Profile::PCI_VENDOR_ID,
            device_id: AMAZON_BRIDGE_ID,
            class: PCI_CLASS_BRIDGE_PCI,
            link: BRIDGE_LINK,
            buses: Some(buses),
            socket: group.socket,
        }
    };
    let mut all = Vec::new();
    if let Some(bus) = group.switch {
        all.push(bridge(&root(bus), bus, 0, PortType::RootPort, bus + 1..=*group.buses().end()));
        all.push(bridge(&all[0].directory, bus + 1, 0, PortType::Upstream, bus + 2..=*group.buses().end()));
    }
    for (port, address) in (0..).zip(group.devices()) {
        let mut parent = root(address.bus);
        if let Some(bus) = group.switch {
            let upstream = &all[1].directory;
            let downstream = bridge(upstream, bus + 2, port, PortType::Downstream, address.bus..=address.bus);
            parent.clone_from(&downstream.directory);
            all.push(downstream);
        }
        let card = PciFunction {
            address,
            directory: format!("{parent}/{address}"),
            function_number: 0,
            port_type: PortType::Endpoint,
            vendor_id: Profile::PCI_VENDOR_ID,
            device_id: instance.card.pci_device_id,
            class: PCI_CLASS_NETWORK_ETHERNET,
            link: instance.card_pcie,
            buses: None,
            socket: group.socket,
        };
        all.push(match &instance.gpu {
            Some(gpu) if group.gpus.contains(&address) => PciFunction {
                vendor_id: PCI_VENDOR_ID_NVIDIA,
                device_id: gpu.pci_device_id,
                class: PCI_CLASS_DISPLAY_3D,
                link: gpu.pcie,
                ..card
            },
            _ => card,
        });
    }
    all
}

impl PciFunction {
    fn name(&self) -> &str {
        self.directory.rsplit('/').next().unwrap_or_default()
    }

    fn config_space(&self) -> [u8; PCI_CFG_SPACE_SIZE] {
        /// The only capability, that of PCI Express, is at this offset.
        const EXPRESS: usize = 0x40;
        const EXPRESS_VERSION: u8 = 2;
        let mut space = [0; PCI_CFG_SPACE_SIZE];
        let mut put = |at: usize, bytes: &[u8]| space[at..][..bytes.len()].copy_from_slice(bytes);
        put(PCI_VENDOR_ID, &self.vendor_id.to_le_bytes());
        put(PCI_DEVICE_ID, &self.device_id.to_le_bytes());
        put(PCI_COMMAND, &(PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER).to_le_bytes());
        put(PCI_STATUS, &PCI_STATUS_CAP_LIST.to_le_bytes());
        put(PCI_CLASS_REVISION, &(u32::from(self.class) << 16).to_le_bytes());
        if let Some(buses) = &self.buses {
            put(PCI_HEADER_TYPE, &[PCI_HEADER_TYPE_MFD | PCI_HEADER_TYPE_BRIDGE]);
            put(PCI_PRIMARY_BUS, &[self.address.bus]);
            put(PCI_SECONDARY_BUS, &[*buses.start()]);
            put(PCI_SUBORDINATE_BUS, &[*buses.end()]);
        } else {
            put(PCI_SUBSYSTEM_VENDOR_ID, &self.vendor_id.to_le_bytes());
            put(PCI_SUBSYSTEM_ID, &self.device_id.to_le_bytes());
        }
        put(PCI_CAPABILITY_LIST, &[EXPRESS.az()]);
        put(EXPRESS + PCI_CAP_LIST_ID, &[PCI_CAP_ID_EXP]);
        put(EXPRESS + PCI_EXP_FLAGS, &[(self.port_type as u8) << 4 | EXPRESS_VERSION]);
        let link = u16::from(self.link.lanes) << PCI_EXP_LNKSTA_NLW_SHIFT | u16::from(self.link.generation);
        put(EXPRESS + PCI_EXP_LNKCAP, &link.to_le_bytes());
        put(EXPRESS + PCI_EXP_LNKSTA, &link.to_le_bytes());
        space
    }

    pub fn write(&self, sys: &Path, host_nodes: &[NumaNode], driver: Option<&str>) -> io::Result<()> {
        let Self { directory, vendor_id: vendor, device_id: device, class, .. } = self;
        let PcieLink { generation, lanes } = self.link;
        let speed = format!(
            "{} GT/s PCIe",
            ["2.5", "5.0", "8.0", "16.0", "32.0", "64.0"][usize::from(generation) - 1]
        );
        let node = self
            .socket
            .filter(|_| !host_nodes.is_empty())
            .map(|socket| &host_nodes[usize::from(socket) % host_nodes.len()]);
        let [base, sub] = class.to_be_bytes();
        let modalias =
            format!("pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}bc{base:02X}sc{sub:02X}i00");
        let uevent = format!(
            "{}PCI_CLASS={class:X}00\nPCI_ID={vendor:04X}:{device:04X}\nPCI_SUBSYS_ID={vendor:04X}:{device:04X}\n\
             PCI_SLOT_NAME={}\nMODALIAS={modalias}",
            driver.map(|name| format!("DRIVER={name}\n")).unwrap_or_default(),
            self.name()
        );
        let files = [
            (&["vendor", "subsystem_vendor"][..], format!("{vendor:#06x}")),
            (&["device", "subsystem_device"], format!("{device:#06x}")),
            (&["max_link_speed", "current_link_speed"], speed),
            (&["max_link_width", "current_link_width"], lanes.to_string()),
            (&["class"], format!("{class:#06x}00")),
            (&["revision"], "0x00".into()),
            (&["irq"], "0".into()),
            (&["resource"], [["0x0000000000000000"; 3].join(" ").as_str(); 7].join("\n")),
            (&["numa_node"], node.map_or("-1".into(), |node| node.number.to_string())),
            (&["modalias"], modalias),
            (&["uevent"], uevent),
        ];
        let all_cpus = host_nodes.iter().cloned().reduce(NumaNode::join);
        let locality = node.or(all_cpus.as_ref()).into_iter().flat_map(|node| {
            [(&["local_cpus"][..], node.mask.clone()), (&["local_cpulist"], node.list.clone())]
        });
        for (names, text) in files.into_iter().chain(locality) {
            for name in names {
                write(&sys.join(directory).join(name), &text)?;
            }
        }
        write_public_file(&sys.join(directory).join("config"), self.config_space())?;
        link(sys, &format!("bus/pci/devices/{}", self.name()), directory)?;
        link(sys, &format!("{directory}/subsystem"), "bus/pci")?;
        // The first function on a bus makes its entry.
        let (parent, _) = directory.rsplit_once('/').unwrap_or_default();
        let bus = format!("0000:{:02x}", self.address.bus);
        if self.function_number == 0 && !sys.join("class/pci_bus").join(&bus).exists() {
            link(sys, &format!("{parent}/pci_bus/{bus}/device"), parent)?;
            link(sys, &format!("class/pci_bus/{bus}"), &format!("{parent}/pci_bus/{bus}"))?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct NumaNode {
    number: u32,
    mask: String,
    list: String,
}

impl NumaNode {
    /// A device that belongs to no NUMA node is local to the CPUs of all.
    fn join(self, other: Self) -> Self {
        let either =
            |(one, other): (char, char)| char::from_digit(one.to_digit(16)? | other.to_digit(16)?, 16);
        let mask = self.mask.chars().zip(other.mask.chars()).map(|digits| either(digits).unwrap_or(','));
        Self { mask: mask.collect(), list: format!("{},{}", self.list, other.list), ..self }
    }
}

/// Returns the host's NUMA nodes that have CPUs.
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

/// Lists the host's own devices too, except those on buses that the node has taken.
pub(super) fn add_hosts_devices(sys: &Path, instance: &Instance) -> io::Result<()> {
    for directory in ["bus/pci/devices", "class/pci_bus"] {
        // This uses raw system calls, since an enclosing run's shim would show its own node.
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
