//! Binds, unbinds and removes the cards, through sysfs.

use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use crate::channel::DRIVER;

const BUS: &str = "/sys/bus/pci";

/// Returns the PCI addresses that a directory has entries for.
fn addresses_in(directory: &Path) -> Vec<OsString> {
    let names = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names
        .filter(|name| name.len() == "0000:00:00.0".len() && name.as_encoded_bytes().contains(&b':'))
        .collect()
}

pub fn set_autoprobe(is_on: bool) -> io::Result<()> {
    fs::write(Path::new(BUS).join("drivers_autoprobe"), if is_on { "1" } else { "0" })
}

pub fn probe_all() {
    for address in addresses_in(&Path::new(BUS).join("devices")) {
        let _ = fs::write(Path::new(BUS).join("drivers_probe"), address.as_encoded_bytes());
    }
}

pub fn unbind_all() {
    let driver = Path::new(BUS).join("drivers").join(DRIVER);
    for address in addresses_in(&driver) {
        let _ = fs::write(driver.join("unbind"), address.as_encoded_bytes());
    }
}

/// Does what the kernel does when a slot reports that it is empty. It returns once no program has the card open.
pub fn remove(root_port: &str) {
    let port = Path::new(BUS).join("devices").join(root_port);
    for address in addresses_in(&port) {
        let _ = fs::write(port.join(address).join("remove"), "1");
    }
}

pub fn rescan() {
    let _ = fs::write(Path::new(BUS).join("rescan"), "1");
}
