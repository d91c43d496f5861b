//! The guest's addresses, set without relying on any program in its root.

#![allow(unsafe_code, reason = "the ioctls that configure an interface")]

use std::fmt::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use az::Az;
use nix::errno::Errno;

use crate::channel::Job;

// QEMU's user-mode network gives a guest these addresses.
const OUTSIDE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

pub fn configure(job: &Job) -> Result<()> {
    rustix::system::sethostname(job.hostname.as_bytes())?;
    let mut hosts = String::from("127.0.0.1 localhost\n");
    for (address, name) in &job.hosts {
        writeln!(hosts, "{address} {name}")?;
    }
    replace_in_etc("hosts", &hosts)?;

    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    bring_up(&socket, "lo", Ipv4Addr::LOCALHOST, 8)?;
    // A lone guest can do without the Ethernet between guests.
    if Path::new("/sys/class/net/eth0").exists() || job.hosts.len() > 1 {
        bring_up(&socket, "eth0", job.address, 16)?;
    }
    if job.has_outside_network {
        bring_up(&socket, "eth1", OUTSIDE_ADDRESS, 24)?;
        add_default_route(&socket).context("cannot add the default route")?;
        replace_in_etc("resolv.conf", &format!("nameserver {NAME_SERVER}\n"))?;
    }
    Ok(())
}

/// Removes the old file first, because it may be a dangling link.
fn replace_in_etc(name: &str, text: &str) -> io::Result<()> {
    let path = Path::new("/etc").join(name);
    let _ = fs::remove_file(&path);
    fs::create_dir_all("/etc").and_then(|()| fs::write(path, text))
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // In a `sockaddr_in`, the address follows the two bytes of the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET.az(), sa_data }
}

fn bring_up(socket: &UdpSocket, interface: &str, address: Ipv4Addr, prefix: u32) -> Result<()> {
    use libc::__c_anonymous_ifr_ifru as Argument;
    let ifr_name =
        std::array::from_fn(|at| interface.as_bytes().get(at).map_or(0, |&byte| byte as libc::c_char));
    for (request, ifr_ifru) in [
        (libc::SIOCSIFADDR, Argument { ifru_addr: socket_address(address) }),
        (libc::SIOCSIFNETMASK, Argument { ifru_netmask: socket_address((!0 << (32 - prefix)).into()) }),
        (libc::SIOCSIFFLAGS, Argument { ifru_flags: libc::IFF_UP.az() }),
    ] {
        // SAFETY: each of these requests reads one `ifreq`.
        let result = unsafe { libc::ioctl(socket.as_raw_fd(), request, &libc::ifreq { ifr_name, ifr_ifru }) };
        Errno::result(result)
            .with_context(|| format!("cannot set up {interface}; has the kernel CONFIG_VIRTIO_NET?"))?;
    }
    Ok(())
}

fn add_default_route(socket: &UdpSocket) -> nix::Result<libc::c_int> {
    // SAFETY: it consists of integers, and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request reads one `rtentry`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })
}
