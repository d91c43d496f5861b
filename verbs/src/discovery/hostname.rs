//! The host that this process seems to be on, in a run whose nodes look like hosts.

use std::ffi::{CStr, CString};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use softefa_fabric::environment::{HOSTS, Settings};
use softefa_fabric::topology::{FabricDir, NodeName, hostname};

/// The node that this process is on. Finding it needs no hub, and is cheap enough to do for each call.
pub struct NodeIdentity {
    fabric: FabricDir,
    node: NodeName,
}

fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string()).expect("names and addresses have no NUL")
}

impl NodeIdentity {
    pub fn current() -> Option<Self> {
        std::env::var_os(HOSTS).filter(|value| !value.is_empty())?;
        let Settings { fabric, node, .. } = Settings::from_environment().ok()?;
        Some(Self { fabric: fabric?, node })
    }

    pub fn has_own_version_of(path: &[u8]) -> bool {
        hostname::FILES.iter().any(|file| file.as_bytes() == path)
    }

    pub fn root(&self) -> PathBuf {
        self.fabric.node_root(&self.node)
    }

    pub fn name(&self) -> CString {
        c_string(&self.node)
    }

    /// Returns the dotted IPv4 address of the node called `name`, if there is one.
    pub fn address_of(&self, name: &CStr) -> Option<CString> {
        self.fabric.address_of(&name.to_str().ok()?.parse().ok()?).map(c_string)
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<CString> {
        self.fabric.node_at(address).map(c_string)
    }
}
