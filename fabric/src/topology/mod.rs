//! Nodes and their cards.

mod dir;
pub mod host_list;
pub mod hostname;
pub mod ibdev;
mod routes;

use std::fmt;
use std::str::FromStr;

use az::WrappingAs;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Gid;
use softefa_device_model::profile::{Feature, Instance, PciAddress, Profile, System};

pub use self::dir::{FabricDir, NodeFileSet};
pub use self::routes::{
    Generation, MAX_PORTS, PROCESS_TABLE_SIZE, PortId, PortIndex, ProcessId, QP_TABLE_SIZE, RouteTable,
};

/// A fabric has at most this many cards, over all its hosts.
pub const MAX_CARDS: usize = 8192;
pub const MAX_CARDS_PER_NODE: usize = Instance::MAX_CARDS;
/// At most this many processes of one host can have a device open.
pub const MAX_PROCESSES: usize = PROCESS_TABLE_SIZE - 1;
pub const MAX_HOSTS: usize = 64;

/// A node's name, which is safe to print and to use as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(String);

#[derive(Debug, thiserror::Error)]
#[error("a node's name has 1 to 63 letters, digits, `-`, `_` or `.`, and starts with a letter or digit")]
pub struct BadNodeName;

impl NodeName {
    pub fn numbered(number: u32) -> Self {
        Self(format!("node{number}"))
    }

    /// Returns the number for which [`NodeName::numbered`] gives this name.
    pub fn number(&self) -> Option<u32> {
        self.0.strip_prefix("node")?.parse().ok().filter(|&number| Self::numbered(number) == *self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for NodeName {
    type Error = BadNodeName;

    fn try_from(name: String) -> Result<Self, BadNodeName> {
        let valid = name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if valid { Ok(Self(name)) } else { Err(BadNodeName) }
    }
}

impl FromStr for NodeName {
    type Err = BadNodeName;

    fn from_str(name: &str) -> Result<Self, BadNodeName> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// What a node is asked to have. `None` takes what there is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub instance: Option<Box<Instance>>,
    pub cards: Option<usize>,
    pub system: System,
}

impl NodeSpec {
    /// Takes the hardware from `default` if this says nothing of it, and each key of the system likewise.
    pub fn or(&self, default: &Self) -> Self {
        let hardware = if self.instance.is_none() && self.cards.is_none() { default } else { self };
        Self { system: self.system.or(&default.system), ..hardware.clone() }
    }

    pub fn to_instance(&self) -> Instance {
        let instance = self.instance.as_deref().cloned().unwrap_or_default().with_cards(self.cards);
        Instance { system: self.system.or(&instance.system), ..instance }
    }
}

/// A node, as `softefa node list` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: NodeName,
    pub instance: Option<String>,
    pub cards: usize,
    /// This is the address of the node's host, unless that is this host.
    pub host: Option<String>,
    /// Counts the processes that have one of its cards open.
    pub processes: usize,
    /// The hub may remove the node when it is not in use and the fabric needs its room.
    pub is_reclaimable: bool,
}

/// A process that has a card open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub node: NodeName,
    pub node_use: NodeUse,
    /// This is the name that the process gave for itself.
    pub program: String,
    /// This is the pid in the hub's namespace, if the process is visible there.
    pub pid: Option<u32>,
    pub uid: u32,
    pub queue_pairs: usize,
    /// It belongs to these runs.
    pub runs: Vec<RunId>,
}

/// Tells a run's processes from others on its fabric. It is random, because a process inherits the ids of all
/// enclosing runs, whatever their fabrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId(pub u64);

/// Another host, as this one sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub address: String,
    /// This host was told to link with its name, and has reached none of that name's addresses.
    pub is_awaited: bool,
    /// Says why there is no link.
    pub problem: Option<String>,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.problem {
            None => write!(f, "linked with {}", self.address),
            Some(problem) => write!(f, "no link with {}: {problem}", self.address),
        }
    }
}

/// Whether others may use a node too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeUse {
    Shared,
    /// A guest needs this, because libraries expect to reach any peer with their own GID through `/dev/shm`.
    Exclusive,
}

/// A card's number at one hub. A later card gets the same number once this one has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CardId(pub u16);

impl CardId {
    pub const NONE: Self = Self(u16::MAX);

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The end of a card's GID. A host counts these up, so that packets for a removed card reach no new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardSerial(pub u16);

impl CardSerial {
    #[inline]
    pub fn of(gid: Gid) -> Self {
        Self(u16::from_be_bytes([gid.0[14], gid.0[15]]))
    }

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// What the GIDs of one hub's cards have in common. It is random, because hosts start without knowing
/// of each other, and because libfabric names files in `/dev/shm` after a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HostId(pub u64);

impl HostId {
    pub fn from_random([a, b, c, d]: [u8; 4]) -> Self {
        Self(u64::from_be_bytes([a & 0xfc, b, c, 0xff, 0xfe, d, 0, 0]))
    }

    pub fn of(gid: Gid) -> Self {
        Self(u128::from_be_bytes(gid.0).wrapping_as::<u64>() & !0xffff)
    }

    /// Returns a link-local address that is made from a MAC, as on EC2.
    pub fn gid(self, card: CardSerial) -> Gid {
        Gid((0xfe80 << 112 | u128::from(self.0) | u128::from(card.0)).to_be_bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardInfo {
    pub id: CardId,
    pub node: NodeName,
    pub gid: Gid,
    pub pci: PciAddress,
    pub instance: Option<String>,
    pub profile: Profile,
    /// This is the low half of the GUID.
    pub place: u32,
    /// Only the shim heeds this, since a guest has a real kernel.
    pub system: System,
    /// This is the address of the card's host, unless that is this host.
    pub host: Option<String>,
    /// The hub keeps a removed card's counts for a while, for the reports of the runs that have used it.
    pub is_removed: bool,
}

impl CardInfo {
    /// Returns the name that udev gives the device.
    pub fn device_name(&self) -> String {
        format!("rdmap{}s{}", self.pci.bus, self.pci.device)
    }

    /// Returns the low bytes of the card's MAC, and then its place. This differs for every card.
    pub fn serial_number(&self) -> u64 {
        let gid = self.gid.0;
        u64::from(u32::from_be_bytes([gid[10], gid[13], gid[14], gid[15]])) << 32 | u64::from(self.place)
    }

    /// Returns the GUID that the card gives its driver.
    pub fn guid(&self) -> u64 {
        if self.profile.capabilities.guid { self.serial_number() } else { 0 }
    }

    /// Returns the GUID that the shim reports.
    pub fn node_guid(&self) -> u64 {
        if self.system.has(Feature::Guid) { self.guid() } else { 0 }
    }

    /// Returns the card as the shim shows it.
    pub fn shown_profile(&self) -> Profile {
        self.system.view_of(&self.profile)
    }
}
