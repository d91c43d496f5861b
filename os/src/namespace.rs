//! Gives a new process a network of its own, without privileges.

#![allow(unsafe_code, reason = "runs between fork and exec")]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use az::Az;
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{getegid, geteuid};

/// The process keeps its user and group, and has only a loopback interface. It fails to start if the system
/// allows no user namespaces.
pub fn give_own_network(command: &mut Command) {
    let [users, groups] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
    let enter = move || {
        // SAFETY: the child has one thread, and shares no descriptors.
        if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) } != 0 {
            return Err(io::Error::last_os_error());
        }
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &users)?;
        write(c"/proc/self/gid_map", &groups)?;
        bring_loopback_up()
    };
    // SAFETY: the closure only makes system calls, which is safe after a fork.
    unsafe { command.pre_exec(enter) };
}

fn write(path: &CStr, text: &str) -> io::Result<usize> {
    Ok(rustix::io::write(rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?, text.as_bytes())?)
}

fn bring_loopback_up() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(Az::az));
    request.ifr_ifru.ifru_flags = libc::IFF_UP.az();
    // SAFETY: this ioctl reads one `ifreq`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
