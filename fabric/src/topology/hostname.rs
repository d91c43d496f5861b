//! What makes a node look like a host of its own: a name, an address and a boot id.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use super::NodeName;
use super::dir::FabricDir;

/// A node has its own version of these.
pub const FILES: [&str; 4] = [HOSTNAME[0], HOSTNAME[1], BOOT_ID, PROFILE];
pub const HOSTNAME: [&str; 2] = ["/etc/hostname", "/proc/sys/kernel/hostname"];
pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
pub const PROFILE: &str = "/etc/profile";
/// All of 127.0.0.0/8 is loopback, so a program can bind and reach these without root.
pub const NETWORK: [u8; 2] = [127, 239];
/// Nodes have no interfaces of their own.
pub const OPEN_MPI_5_NEEDS_AN_INTERFACE: &str = "Open MPI 5 cannot start ranks on another node, since its \
    daemon ignores loopback and this machine has no other interface with an IPv4 address; add one, even one \
    that leads nowhere, or give mpirun no list of hosts";

impl FabricDir {
    /// Returns the directory that maps addresses to nodes. Its name is not a valid node name.
    pub fn addresses(&self) -> PathBuf {
        self.nodes().join(".addresses")
    }

    pub fn address_file(&self, node: &NodeName) -> PathBuf {
        self.node_root(node).join("address")
    }

    pub fn address_of(&self, node: &NodeName) -> Option<Ipv4Addr> {
        fs::read_to_string(self.address_file(node)).ok()?.trim().parse().ok()
    }

    pub fn node_at(&self, address: Ipv4Addr) -> Option<NodeName> {
        let link =
            address.octets().starts_with(&NETWORK).then(|| self.addresses().join(address.to_string()))?;
        fs::read_link(link).ok()?.to_str()?.parse().ok()
    }
}
