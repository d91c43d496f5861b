//! Starts and stops the hub of a fabric directory.

mod registry;
mod server;

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::net::SocketFlags;

use self::registry::Registry;
use self::server::{Order, Orders, Server};
use crate::{CardTally, FabricDir, protocol};

/// Writes what a node shows as `/sys` and `/dev` under `root`.
pub trait NodeFiles: Send + 'static {
    fn create(&mut self, root: &Path, cards: &[CardTally]) -> io::Result<()>;
    fn refresh_counters(&mut self, root: &Path, cards: &[CardTally]) -> io::Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("another hub serves {}", .0.display())]
    Taken(PathBuf),
    #[error("cannot {step} in {}: {cause}", .fabric.display())]
    Io { step: &'static str, fabric: PathBuf, cause: io::Error },
}

/// Serves on a thread of its own. Dropping it stops the hub and removes its files.
pub struct Hub {
    fabric: FabricDir,
    orders: Arc<Orders>,
    thread: Option<JoinHandle<()>>,
    /// The directory, locked for as long as this hub serves it.
    _lock: OwnedFd,
}

impl Hub {
    pub fn start(fabric: &FabricDir, files: impl NodeFiles) -> Result<Self, HubError> {
        let failed = |step| move |cause| HubError::Io { step, fabric: fabric.path().into(), cause };
        let lock = fabric.open().map_err(failed("start a hub"))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Err(HubError::Taken(fabric.path().into())),
            result => result.map_err(io::Error::from).map_err(failed("take the hub's lock"))?,
        }
        // With the lock held, any files are those of a hub that was killed.
        remove_files(fabric);
        let listener = listen(&lock).map_err(failed("make the hub's socket"))?;
        let serve = || {
            let orders = Arc::new(Orders::new()?);
            let server =
                Server::new(listener, orders.clone(), Registry::new(fabric.clone(), Box::new(files))?);
            Ok((orders, thread::Builder::new().name("softefa-hub".into()).spawn(|| server.run())?))
        };
        let (orders, thread) =
            serve().inspect_err(|_| remove_files(fabric)).map_err(failed("start a hub"))?;
        Ok(Self { fabric: fabric.clone(), orders, thread: Some(thread), _lock: lock })
    }

    /// Lets the hub stop as soon as no client holds it.
    pub fn stop_when_released(&self) {
        self.orders.give(Order::StopWhenReleased);
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.orders.give(Order::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        remove_files(&self.fabric);
    }
}

fn listen(directory: &OwnedFd) -> io::Result<OwnedFd> {
    let listener = protocol::socket(SocketFlags::NONBLOCK)?;
    rustix::net::bind(&listener, &FabricDir::socket_address(directory)?)?;
    rustix::net::listen(&listener, 1024)?;
    Ok(listener)
}

fn remove_files(fabric: &FabricDir) {
    let _ = fs::remove_file(fabric.socket());
    let _ = fs::remove_dir_all(fabric.nodes());
}
