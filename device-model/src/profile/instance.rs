//! A kind of machine: its cards, its GPUs, and where they sit. Users store these as TOML: add keys, and
//! change none.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::abi::io::WIDE_WQE;

use super::{MAX_PAYLOAD, Profile, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    pub bus: u8,
    pub device: u8,
}

impl TryFrom<String> for PciAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (bus, device) =
                text.trim().trim_start_matches("0000:").strip_suffix(".0")?.split_once(':')?;
            let [bus, device] = [bus, device].map(|it| u8::from_str_radix(it, 16).ok());
            Some(Self { bus: bus?, device: device.filter(|&it| it < 32)? })
        };
        parse().ok_or("a PCI address is a bus, a device and function 0, as in \"4f:00.0\"")
    }
}

impl From<PciAddress> for String {
    fn from(PciAddress { bus, device }: PciAddress) -> Self {
        format!("{bus:02x}:{device:02x}.0")
    }
}

/// Writes the address with its domain, as in sysfs.
impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0000:{}", String::from(*self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PcieLink {
    pub generation: u8,
    pub lanes: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    pub name: String,
    pub pci_device_id: u16,
    pub memory_mib: u32,
    pub compute_capability: [u8; 2],
    pub pcie: PcieLink,
    /// This is set if cards can reach the GPU's memory.
    pub gpudirect: bool,
    /// The cards reach it only through a dma-buf, and not by its address.
    #[serde(default)]
    pub dmabuf_only: bool,
    /// So many NVLinks lead from each GPU to the others.
    #[serde(default)]
    pub nvlinks: u8,
}

/// Devices that are near each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PciGroup {
    /// The devices are behind a switch on this root bus. Without one, their own buses are roots.
    pub switch: Option<u8>,
    pub socket: Option<u8>,
    pub cards: Vec<PciAddress>,
    pub gpus: Vec<PciAddress>,
}

impl PciGroup {
    pub fn devices(&self) -> impl Iterator<Item = PciAddress> + Clone {
        self.cards.iter().chain(&self.gpus).copied()
    }

    pub fn buses(&self) -> RangeInclusive<u8> {
        let buses = self.devices().map(|it| it.bus).chain(self.switch);
        buses.clone().min().unwrap_or(1)..=buses.max().unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Instance {
    /// This is `None` for the default, which is no type of EC2's.
    pub name: Option<String>,
    /// The values of these keys have been seen on real hardware. The rest are assumed.
    pub seen: Vec<String>,
    /// This is the latency in one direction.
    pub latency_us: u16,
    pub card_pcie: PcieLink,
    /// So many cards in a row are functions of one physical device, which their GUIDs show.
    pub functions_per_device: u8,
    pub groups: Vec<PciGroup>,
    pub card: Profile,
    pub gpu: Option<Gpu>,
    pub system: System,
}

impl Default for Instance {
    fn default() -> Self {
        let card_pcie = PcieLink { generation: 4, lanes: 16 };
        Self {
            name: None,
            seen: Vec::new(),
            latency_us: 15,
            card_pcie,
            groups: Vec::new(),
            card: Profile::default(),
            gpu: None,
            functions_per_device: 1,
            system: System::default(),
        }
    }
}

impl Instance {
    pub const MAX_CARDS: usize = 32;
    pub const MAX_GPUS: usize = 16;
    /// A p5 has its first card on this bus.
    const FIRST_BUS: u8 = 0x4f;

    pub fn cards(&self) -> impl Iterator<Item = PciAddress> {
        self.groups.iter().flat_map(|group| &group.cards).copied()
    }

    pub fn gpus(&self) -> impl Iterator<Item = PciAddress> {
        self.groups.iter().flat_map(|group| &group.gpus).copied()
    }

    /// Returns the low half of each card's GUID: the PCI domain and the bus of its physical device, and its
    /// function there. `platform-aws.cpp` in aws-ofi-nccl has this layout.
    pub fn places_in_guids(&self) -> Vec<u32> {
        let cards =
            self.groups.iter().flat_map(|group| group.cards.iter().map(|card| (group.socket, card.bus)));
        let cards: Vec<_> = cards.collect();
        let functions = cards.chunks(self.functions_per_device.into()).flat_map(|device| {
            let (socket, bus) = device[0];
            (0..).take(device.len()).map(move |function| [0, socket.unwrap_or(0), bus, function])
        });
        functions.map(u32::from_be_bytes).collect()
    }

    /// Keeps the first cards, or adds more on free root buses. There is at least one.
    pub fn with_cards(mut self, count: Option<usize>) -> Self {
        let mut wanted = count.unwrap_or(self.cards().count().max(1));
        for group in &mut self.groups {
            group.cards.truncate(wanted);
            wanted -= group.cards.len();
        }
        self.groups.retain(|group| group.devices().next().is_some());
        let buses = (Self::FIRST_BUS..=u8::MAX).chain(1..Self::FIRST_BUS);
        let free: Vec<_> =
            buses.filter(|bus| self.groups.iter().all(|it| !it.buses().contains(bus))).take(wanted).collect();
        self.groups.extend(
            free.into_iter()
                .map(|bus| PciGroup { cards: vec![PciAddress { bus, device: 0 }], ..PciGroup::default() }),
        );
        self
    }

    /// Says what softefa cannot emulate in it.
    pub fn check(&self) -> Result<(), String> {
        let card = &self.card;
        let most = Profile::default();
        let links = [Some(self.card_pcie), self.gpu.as_ref().map(|gpu| gpu.pcie)];
        let links = links.into_iter().flatten().flat_map(|it| {
            [
                ("a PCIe generation", it.generation.into(), 1..=6),
                ("a number of lanes", it.lanes.into(), 1..=32),
            ]
        });
        let figures: [(_, u64, RangeInclusive<u64>); _] = [
            ("the number of cards", self.cards().count() as u64, 1..=Self::MAX_CARDS as u64),
            ("the number of GPUs", self.gpus().count() as u64, 0..=Self::MAX_GPUS as u64),
            ("card.link_gbps", card.link_gbps.into(), 1..=u16::MAX.into()),
            ("card.mtu", card.mtu.into(), 4096..=MAX_PAYLOAD as u64),
            ("card.max_rdma_size", card.max_rdma_size.into(), 1..=most.max_rdma_size.into()),
            ("functions_per_device", self.functions_per_device.into(), 1..=8),
            ("card.max_contexts", card.max_contexts.into(), 1..=u16::MAX.into()),
            ("card.usable_mr_pages", card.usable_mr_pages.unwrap_or(1), 1..=u32::MAX.into()),
            ("card.sub_cqs", card.sub_cqs.into(), 1..=Profile::MAX_SUB_CQS.into()),
            (
                "card.min_sq_depth",
                card.min_sq_depth.into(),
                0..=(card.max_llq_size.clamp(4096, 1 << 18) / WIDE_WQE).into(),
            ),
            ("card.ah_delay_us", card.ah_delay_us.into(), 0..=10_000_000),
            ("card.max_pd", card.max_pd.into(), 1..=u16::MAX.into()),
            ("card.max_cq", card.max_cq.into(), 1..=most.max_cq.into()),
            ("card.max_qp", card.max_qp.into(), 1..=most.max_qp.into()),
            ("card.max_ah", card.max_ah.into(), 1..=u16::MAX.into()),
            ("card.max_event_counters", card.max_event_counters.into(), 0..=u16::MAX.into()),
            ("card.max_mr", card.max_mr.into(), 1..=1 << 20),
            ("card.max_mr_pages", card.max_mr_pages, 1..=u32::MAX.into()),
            ("card.max_cq_depth", card.max_cq_depth.into(), 1..=most.max_cq_depth.into()),
            ("card.max_sq_depth", card.max_sq_depth.into(), 1..=most.max_sq_depth.into()),
            ("card.max_rq_depth", card.max_rq_depth.into(), 1..=most.max_rq_depth.into()),
            ("card.max_sq_sge", card.max_sq_sge.into(), 1..=most.max_sq_sge.into()),
            ("card.max_rq_sge", card.max_rq_sge.into(), 1..=most.max_rq_sge.into()),
            ("card.max_llq_size", card.max_llq_size.into(), 4096..=most.max_llq_size.into()),
            ("card.max_inline", card.max_inline.into(), 0..=most.max_inline.into()),
            (
                "card.max_inline_wide",
                card.max_inline_wide.into(),
                card.max_inline.into()..=most.max_inline_wide.into(),
            ),
        ];
        if let Some((what, value, range)) =
            figures.into_iter().chain(links).find(|(_, value, range)| !range.contains(value))
        {
            return Err(format!("{what} is {value}, and must be from {} to {}", range.start(), range.end()));
        }
        let is_plain = |text: &String| {
            (1..=64).contains(&text.len()) && text.bytes().all(|it| it == b' ' || it.is_ascii_graphic())
        };
        if !self.name.iter().chain(self.gpu.as_ref().map(|gpu| &gpu.name)).chain(&self.seen).all(is_plain)
            || self.seen.len() > 64
        {
            return Err("a name has 1 to 64 printable ASCII characters".into());
        }
        if self.gpu.is_none() && self.gpus().next().is_some() {
            return Err("a group has GPUs, and there is no [gpu] table".into());
        }
        // libefa would never get a WQE into the ring.
        if card.min_sq_depth == 1 || card.max_tx_batch == 1 {
            return Err("card.min_sq_depth and card.max_tx_batch must be 0, or else at least 2".into());
        }
        self.check_devices()?;
        self.check_buses()
    }

    fn check_devices(&self) -> Result<(), String> {
        let cards = self.cards().count();
        for list in [&self.system.missing_devices, &self.system.denied_devices] {
            let is_all = list.iter().map(|&position| usize::from(position)).eq(0..Self::MAX_CARDS);
            if list.len() > Self::MAX_CARDS {
                return Err(format!("a list of devices has at most {} entries", Self::MAX_CARDS));
            }
            if let Some(position) = list.iter().find(|&&it| !is_all && usize::from(it) >= cards) {
                return Err(format!("there is no device {position}; the node's are 0 to {}", cards - 1));
            }
        }
        Ok(())
    }

    fn check_buses(&self) -> Result<(), String> {
        let (mut buses, mut addresses) = (HashSet::new(), HashSet::new());
        for group in &self.groups {
            if group.devices().next().is_none() || group.devices().count() > 2 * 32 {
                return Err("a group has 1 to 64 cards and GPUs".into());
            }
            if let Some(bus) = group.buses().find(|&bus| !buses.insert(bus)) {
                return Err(format!("two groups span the bus {bus:#04x}"));
            }
            for address in group.devices() {
                if !addresses.insert(address) {
                    return Err(format!("two devices are at {address}"));
                }
                // The root port and the switch take three buses.
                if group
                    .switch
                    .is_some_and(|root| address.device != 0 || address.bus.saturating_sub(root) < 3)
                {
                    return Err(format!(
                        "{address} must be device 0 of a bus that is at least 3 above its switch"
                    ));
                }
            }
        }
        Ok(())
    }
}
