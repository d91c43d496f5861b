//! How a program finds its cards, and the host that it seems to be on.

pub mod hostname;
pub mod netlink;
pub mod paths;
