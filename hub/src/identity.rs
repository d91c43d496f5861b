//! Writes the files that give a node its own host name, address and boot id.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::{fs, io};

use softefa_fabric::environment;
use softefa_fabric::topology::hostname::{BOOT_ID, HOSTNAME, NETWORK, PROFILE};
use softefa_fabric::topology::{CardInfo, FabricDir};
use softefa_os::public_files::{make_public_directory, write_public_file};

fn address_of(first_card: &CardInfo) -> Ipv4Addr {
    let [high, low] = (first_card.id.0 + 1).to_be_bytes();
    Ipv4Addr::new(NETWORK[0], NETWORK[1], high, low)
}

/// Removes these files, and all others in the node's directory.
pub(crate) fn remove(fabric: &FabricDir, first_card: &CardInfo) {
    let _ = fs::remove_file(fabric.addresses().join(address_of(first_card).to_string()));
    let _ = fs::remove_dir_all(fabric.node_root(&first_card.node));
}

pub(crate) fn write(fabric: &FabricDir, first_card: &CardInfo) -> io::Result<()> {
    let (node, root) = (&first_card.node, fabric.node_root(&first_card.node));
    let write = |path: &str, text: String| write_public_file(&root.join(&path[1..]), text + "\n");
    HOSTNAME.into_iter().try_for_each(|path| write(path, node.to_string()))?;
    let (random, number) = (first_card.serial_number(), first_card.id.0);
    write(BOOT_ID, format!("{:08x}-{number:04x}-4efa-8efa-{:012x}", random >> 32, random >> 16))?;
    // A login shell sets PATH anew, and would lose the stand-in for ssh.
    write(
        PROFILE,
        format!("[ ! -r /etc/./profile ] || . /etc/./profile\nPATH=${}:$PATH", environment::HOSTS),
    )?;

    let address = address_of(first_card);
    write_public_file(&fabric.address_file(node), format!("{address}\n"))?;
    make_public_directory(&fabric.addresses())?;
    symlink(node.as_str(), fabric.addresses().join(address.to_string()))
}
