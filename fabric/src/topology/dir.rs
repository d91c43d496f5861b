//! Where a fabric keeps its files.
//!
//! ```text
//! DIR/                         its permissions decide who may join
//!   softefa-hub/               open to all who get here; a container mounts it
//!     socket
//!     nodes/NAME/{sys,dev}
//!     links/                   the Ethernet between guests
//!     shims/NAME.so            the preloaded library, under a name that says which node it is for
//!     mounts/NAME/{sys,dev}    what a container mounts for programs that the shim cannot enter
//!     gpus/{lib,bin}           the stand-ins for CUDA and nvidia-smi
//! ```

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

use super::NodeName;

const INNER: &str = "softefa-hub";
const SOCKET: &str = "socket";

/// How much of a node's files there is. A large cluster's sysfs has over a million files, and a program that
/// uses only verbs reads none of them, so they are written on first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NodeFileSet {
    /// The node has only the files that give its name and address.
    Identity,
    Devices,
    DevicesAndSysfs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FabricDir(PathBuf);

impl FabricDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Returns the fabric and the node for which [`FabricDir::shim`] gives this path.
    pub fn of_shim(path: &Path) -> Option<(Self, NodeName)> {
        let fabric = Self::new(path.ancestors().nth(3)?);
        let node = path.file_stem()?.to_str()?.parse().ok()?;
        (fabric.shim(&node) == path).then_some((fabric, node))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn inner(&self) -> PathBuf {
        self.0.join(INNER)
    }

    pub fn socket(&self) -> PathBuf {
        self.inner().join(SOCKET)
    }

    pub fn nodes(&self) -> PathBuf {
        self.inner().join("nodes")
    }

    /// Holds the node's `sys` and `dev`.
    pub fn node_root(&self, node: &NodeName) -> PathBuf {
        self.nodes().join(node.as_str())
    }

    pub fn guest_links(&self) -> PathBuf {
        self.inner().join("links")
    }

    /// Holds the stand-ins for NVIDIA's software, once something has been attached with `--gpus`.
    pub fn gpus(&self) -> PathBuf {
        self.inner().join("gpus")
    }

    pub fn mounts(&self, node: &NodeName) -> PathBuf {
        self.inner().join("mounts").join(node.as_str())
    }

    pub fn shims(&self) -> PathBuf {
        self.inner().join("shims")
    }

    pub fn shim(&self, node: &NodeName) -> PathBuf {
        self.shims().join(format!("{node}.so"))
    }

    /// Gives `act` the socket's address. If its path is too long for one, that goes through the open
    /// directory.
    pub fn with_socket_address(
        &self,
        act: impl Fn(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        if let Ok(address) = SocketAddrUnix::new(self.socket()) {
            return Ok(rustix::io::retry_on_intr(|| act(&address))?);
        }
        let inner: OwnedFd = rustix::fs::open(
            self.inner(),
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let address = SocketAddrUnix::new(format!("/proc/thread-self/fd/{}/{SOCKET}", inner.as_raw_fd()))?;
        Ok(rustix::io::retry_on_intr(|| act(&address))?)
    }
}
