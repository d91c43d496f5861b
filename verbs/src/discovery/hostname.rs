//! The host that this process seems to be on, in a run whose nodes look like hosts.

use std::ffi::{CStr, CString};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softefa_fabric::environment::{HOSTS, Settings};
use softefa_fabric::topology::{FabricDir, NodeName, host_list, hostname};
use softefa_os::interfaces;
use softefa_os::loader::is_glibc;
use softefa_os::stderr::say;

use crate::node;

/// The node that this process is on. Finding it needs no hub, and is cheap enough to do for each call.
pub struct NodeIdentity {
    fabric: FabricDir,
    node: NodeName,
}

fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string()).expect("names and addresses have no NUL")
}

impl NodeIdentity {
    /// Says whether nodes look like hosts. If not, this neither allocates nor makes a system call.
    pub fn is_in_use() -> bool {
        std::env::var_os(HOSTS).is_some_and(|value| !value.is_empty()) && is_glibc()
    }

    /// Ask [`NodeIdentity::is_in_use`] first.
    pub fn current() -> Option<Self> {
        let Settings { fabric, node, .. } = node::settings().ok()?;
        Some(Self { fabric: fabric?, node })
    }

    pub fn has_own_version_of(path: &[u8]) -> bool {
        hostname::FILES.iter().any(|file| file.as_bytes() == path) && Self::is_in_use()
    }

    pub fn root(&self) -> PathBuf {
        self.fabric.node_root(&self.node)
    }

    pub fn name(&self) -> CString {
        c_string(&self.node)
    }

    /// Returns the dotted IPv4 address of the node called `name`, if there is one.
    pub fn address_of(&self, name: &CStr) -> Option<CString> {
        self.warn_if_open_mpi_lacks_an_interface();
        self.fabric.address_of(&name.to_str().ok()?.parse().ok()?).map(c_string)
    }

    /// Open MPI 5's launcher resolves its own name as it starts, and may then crash without a word.
    fn warn_if_open_mpi_lacks_an_interface(&self) {
        static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
        if HAS_LOOKED.swap(true, Relaxed) {
            return;
        }
        let words: Vec<_> = std::env::args_os().collect();
        let is_launcher = |name: &Path| name.ends_with("prterun") || name.ends_with("prte");
        let is_other_node = |host: &NodeName| *host != self.node && self.fabric.address_of(host).is_some();
        if words.first().is_some_and(|name| is_launcher(name.as_ref()))
            && host_list::named_by(&words).iter().any(is_other_node)
            && interfaces::has_only_loopback()
        {
            say(hostname::OPEN_MPI_5_NEEDS_AN_INTERFACE);
        }
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<CString> {
        self.fabric.node_at(address).map(c_string)
    }
}
