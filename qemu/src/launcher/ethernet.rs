//! The Ethernet between a fabric's guests, on which tests exchange their addresses.
//!
//! Each QEMU receives frames at a socket in the fabric's directory, and sends them to its own
//! launcher, which passes them on by their destination.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use az::Az;
use softefa_fabric::topology::{CardInfo, FabricDir};

/// This is a symbolic link to the fabric's directory of sockets, whose own path may be too long for a socket's.
const NIC_SOCKETS: &str = "stations";
const SWITCH: &str = "switch";
const MAC_PREFIX: [u8; 4] = [0x02, 0xef, 0xa0, 0x00];

/// The number from which a guest's MAC address, IP address and socket follow.
#[derive(Clone, Copy)]
pub struct NicAddress(u16);

impl NicAddress {
    pub fn of(card: &CardInfo) -> Self {
        Self(card.id.index().az::<u16>() + 1)
    }

    pub fn address(self) -> Ipv4Addr {
        let [high, low] = self.0.to_be_bytes();
        Ipv4Addr::new(10, 239, high, low)
    }

    fn socket(self) -> PathBuf {
        Path::new(NIC_SOCKETS).join(self.0.to_string())
    }
}

pub struct Ethernet(NicAddress);

impl Ethernet {
    pub fn join(fabric: &FabricDir, first_card: &CardInfo) -> io::Result<Self> {
        symlink(fabric.guest_links(), NIC_SOCKETS)?;
        let nic = NicAddress::of(first_card);
        let switch = UnixDatagram::bind(SWITCH)?;
        // A guest that has stopped loses frames, and holds up nobody for long.
        switch.set_write_timeout(Some(Duration::from_millis(20)))?;
        thread::spawn(move || forward(&switch, nic));
        Ok(Self(nic))
    }

    pub fn mac(&self) -> String {
        let bytes = MAC_PREFIX.into_iter().chain(self.0.0.to_be_bytes());
        bytes.map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
    }

    pub fn qemu_backend(&self) -> String {
        format!(
            "dgram,local.type=unix,local.path={},remote.type=unix,remote.path={SWITCH}",
            self.0.socket().display()
        )
    }
}

impl Drop for Ethernet {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0.socket());
    }
}

fn forward(switch: &UnixDatagram, own: NicAddress) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length) = switch.recv(&mut buffer) {
        let frame = &buffer[..length];
        let destinations = match frame.strip_prefix(&MAC_PREFIX).and_then(<[u8]>::first_chunk) {
            Some(&number) => vec![NicAddress(u16::from_be_bytes(number)).socket()],
            None => {
                fs::read_dir(NIC_SOCKETS).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
            }
        };
        for destination in destinations.into_iter().filter(|destination| *destination != own.socket()) {
            let _ = switch.send_to(frame, destination);
        }
    }
}
