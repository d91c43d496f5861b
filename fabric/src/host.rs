//! What makes a node look like a host of its own: a name, an address and a boot id.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{fs, io};

use crate::{CardInfo, FabricDir, NodeName, environment, make_public_directory, write_public_file};

/// A node has its own version of these.
pub const FILES: [&str; 4] = [HOSTNAME[0], HOSTNAME[1], BOOT_ID, PROFILE];
const HOSTNAME: [&str; 2] = ["/etc/hostname", "/proc/sys/kernel/hostname"];
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const PROFILE: &str = "/etc/profile";
/// All of 127.0.0.0/8 is loopback, so a program can bind and reach these without root.
const NETWORK: [u8; 2] = [127, 239];

impl FabricDir {
    pub(crate) fn write_host_files(&self, first_card: &CardInfo) -> io::Result<()> {
        let (node, root) = (&first_card.node, self.node_root(&first_card.node));
        let write = |path: &str, text: String| write_public_file(&root.join(&path[1..]), text + "\n");
        HOSTNAME.into_iter().try_for_each(|path| write(path, node.to_string()))?;
        let (random, number) = (first_card.node_guid(), first_card.id.0);
        write(BOOT_ID, format!("{:08x}-{number:04x}-4efa-8efa-{:012x}", random >> 32, random >> 16))?;
        // A login shell sets PATH anew, and would lose the stand-in for ssh.
        write(
            PROFILE,
            format!("[ ! -r /etc/./profile ] || . /etc/./profile\nPATH=${}:$PATH", environment::HOSTS),
        )?;

        let [high, low] = (number + 1).to_be_bytes();
        let address = Ipv4Addr::new(NETWORK[0], NETWORK[1], high, low);
        write("/address", address.to_string())?;
        make_public_directory(&self.addresses())?;
        // Making an earlier node may have failed after this.
        let _ = fs::remove_file(self.addresses().join(address.to_string()));
        symlink(node.as_str(), self.addresses().join(address.to_string()))
    }

    /// No node has this name.
    fn addresses(&self) -> PathBuf {
        self.nodes().join(".addresses")
    }

    pub fn address_of(&self, node: &NodeName) -> Option<Ipv4Addr> {
        fs::read_to_string(self.node_root(node).join("address")).ok()?.trim().parse().ok()
    }

    pub fn node_at(&self, address: Ipv4Addr) -> Option<NodeName> {
        let link =
            address.octets().starts_with(&NETWORK).then(|| self.addresses().join(address.to_string()))?;
        fs::read_link(link).ok()?.to_str()?.parse().ok()
    }
}
