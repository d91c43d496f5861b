//! Writes a `/sys/class` for a container. No runtime can add a directory to sysfs, so this one replaces the
//! container's own, and must have the host's classes too.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use softefa_os::public_files::make_public_directory;

/// The node's `pci_bus` stays out, since a container's `/sys/devices` is the host's.
const OF_THE_NODE: [&str; 3] = ["dmi", "infiniband", "infiniband_verbs"];

fn link(to: &Path, from: &Path) -> io::Result<()> {
    if from.symlink_metadata().is_ok() { Ok(()) } else { symlink(to, from) }
}

/// The node's own files are at these two paths, for the hub and for a container.
pub fn write(mounts: &Path, [root, root_in_container]: &[PathBuf; 2]) -> io::Result<()> {
    let classes = mounts.join("sys/class");
    make_public_directory(&classes)?;
    for class in OF_THE_NODE.iter().filter(|class| root.join("sys/class").join(class).exists()) {
        link(&root_in_container.join("sys/class").join(class), &classes.join(class))?;
    }
    // Interfaces differ between containers, and those of a container with its own network are all virtual.
    link("/sys/devices/virtual/net".as_ref(), &classes.join("net"))?;
    for class in fs::read_dir("/sys/class").into_iter().flatten().flatten() {
        let own = classes.join(class.file_name());
        if own.symlink_metadata().is_err() {
            make_public_directory(&own)?;
            for device in fs::read_dir(class.path()).into_iter().flatten().flatten() {
                if let Ok(target) = fs::read_link(device.path()) {
                    link(&target, &own.join(device.file_name()))?;
                }
            }
        }
    }
    Ok(())
}
