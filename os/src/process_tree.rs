//! A process's descendants: who they are, whether they listen, and how they ended.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use az::WrappingAs;
use rustix::process::{Pid, WaitStatus};

use crate::abi::TCP_LISTEN;
use crate::process_state::Stat;

/// Returns the exit status as a shell gives it: 128 plus the number of any fatal signal.
pub fn shell_status(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(0).wrapping_as()
}

/// Returns the descendants of `root` that have not been reaped, without `root` itself.
pub fn descendants(root: Pid) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = children.remove(&root).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

fn parent_of(pid: Pid) -> Option<Pid> {
    Pid::from_raw(Stat::of(pid)?.field(Stat::PARENT)?)
}

/// Returns an address at which one of `processes` accepts TCP connections.
pub fn listening_address(processes: &[Pid]) -> Option<IpAddr> {
    let descriptors =
        processes.iter().filter_map(|pid| fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero())).ok());
    let sockets: HashSet<_> =
        descriptors.flatten().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, _, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        if u8::from_str_radix(state, 16) != Ok(TCP_LISTEN) {
            return None;
        }
        sockets.contains(std::path::Path::new(&format!("socket:[{inode}]"))).then(|| reachable(local))?
    })
}

/// Turns `ADDRESS:PORT`, in hexadecimal words of the machine's byte order, into an address to dial.
fn reachable(local: &str) -> Option<IpAddr> {
    let hex = local.split_once(':')?.0;
    let word = |start| Some(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..hex.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address = match <[u8; 4]>::try_from(&*bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(&*bytes).ok()?).to_canonical(),
    };
    Some(if address.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { address })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_is_dialled_as_loopback_and_any_other_address_as_itself() {
        let dial = |local| reachable(local).unwrap().to_string();
        assert_eq!(dial("00000000:B9E8"), "127.0.0.1");
        assert_eq!(dial("00000000000000000000000000000000:B9E8"), "127.0.0.1");
        assert_eq!(dial("0200007F:0016"), "127.0.0.2");
        assert_eq!(dial("00000000000000000000000001000000:0016"), "::1");
    }
}
