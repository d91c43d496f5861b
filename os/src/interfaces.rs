//! The machine's network interfaces.

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use crate::thread::uncancellable;

/// Says whether no other interface is up with an IPv4 address.
pub fn has_only_loopback() -> bool {
    uncancellable(getifaddrs).is_ok_and(|mut all| {
        !all.any(|it| {
            it.flags & (InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOOPBACK) == InterfaceFlags::IFF_UP
                && it.address.is_some_and(|address| address.as_sockaddr_in().is_some())
        })
    })
}
