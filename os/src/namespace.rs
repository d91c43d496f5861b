//! Gives a process a network or mounts of its own, without privileges.

#![allow(unsafe_code, reason = "changes namespaces, in part between fork and exec")]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use az::Az;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{getegid, geteuid};

/// The process keeps its user and group, and has only a loopback interface. It fails to start if the system
/// allows no user namespaces.
pub fn give_own_network(command: &mut Command) {
    let maps = own_id_maps();
    let enter = move || enter_as_self(libc::CLONE_NEWNET, &maps).and_then(|()| bring_loopback_up());
    // SAFETY: the closure only makes system calls, which is safe after a fork.
    unsafe { command.pre_exec(enter) };
}

/// Lets this process, which must have one thread, make mounts that only it and its children see.
pub fn take_own_mounts() -> io::Result<()> {
    // Root would lose its rights in a user namespace.
    unshare(libc::CLONE_NEWNS).or_else(|_| enter_as_self(libc::CLONE_NEWNS, &own_id_maps()))?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

fn own_id_maps() -> [String; 2] {
    [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"))
}

fn unshare(namespaces: libc::c_int) -> io::Result<()> {
    // SAFETY: the caller has one thread, and shares no descriptors.
    if unsafe { libc::unshare(namespaces) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn enter_as_self(namespaces: libc::c_int, [users, groups]: &[String; 2]) -> io::Result<()> {
    unshare(libc::CLONE_NEWUSER | namespaces)?;
    write(c"/proc/self/setgroups", "deny")?;
    write(c"/proc/self/uid_map", users)?;
    write(c"/proc/self/gid_map", groups).map(drop)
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
