//! Where a fabric keeps its files.
//!
//! ```text
//! DIR/                         its permissions decide who may join
//!   softefa-hub/               open to all who get here; a container mounts it
//!     socket
//!     nodes/NAME/{sys,dev}
//!     links/                   the Ethernet between guests
//!     shims/NAME.so            the preloaded library, under a name that says which node it is for
//! ```

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::SocketAddrUnix;

use crate::NodeName;

const INNER: &str = "softefa-hub";
const SOCKET: &str = "socket";

#[derive(Clone, Debug)]
pub struct FabricDir(PathBuf);

impl FabricDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The inverse of [`FabricDir::shim`].
    pub fn of_shim(path: &Path) -> Option<(Self, NodeName)> {
        let (fabric, node) = (Self::new(path.ancestors().nth(3)?), path.file_stem()?.to_str()?.parse().ok()?);
        (fabric.shim(&node) == path).then_some((fabric, node))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn inner(&self) -> PathBuf {
        self.0.join(INNER)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.inner().join(SOCKET)
    }

    pub(crate) fn nodes(&self) -> PathBuf {
        self.inner().join("nodes")
    }

    /// Holds the node's `sys` and `dev`.
    pub fn node_root(&self, node: &NodeName) -> PathBuf {
        self.nodes().join(node.as_str())
    }

    pub fn guest_links(&self) -> PathBuf {
        self.inner().join("links")
    }

    pub fn shims(&self) -> PathBuf {
        self.inner().join("shims")
    }

    pub fn shim(&self, node: &NodeName) -> PathBuf {
        self.shims().join(format!("{node}.so"))
    }

    /// Gives `act` an address that goes through the open directory, since a path may have only 108 bytes.
    pub(crate) fn with_socket_address(
        &self,
        act: impl Fn(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let inner: OwnedFd = rustix::fs::open(
            self.inner(),
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let address = SocketAddrUnix::new(format!("/proc/thread-self/fd/{}/{SOCKET}", inner.as_raw_fd()))?;
        Ok(rustix::io::retry_on_intr(|| act(&address))?)
    }
}

/// Like `create_dir_all`, whatever the umask.
pub fn make_public_directory(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            make_public_directory(path.parent().ok_or(error)?).and_then(|()| make_public_directory(path))
        }
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// Replaces the file whole, so that no reader sees part of it. Anyone may read it, whatever the umask.
pub fn write_public_file(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let draft = directory.join(".draft");
    let write = || fs::write(&draft, &contents);
    write().or_else(|_| {
        let _ = fs::remove_file(&draft);
        make_public_directory(directory).and_then(|()| write())
    })?;
    fs::set_permissions(&draft, Permissions::from_mode(0o444))?;
    fs::rename(draft, path)
}
