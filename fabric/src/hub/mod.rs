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

#[cfg(test)]
mod tests {
    use softefa_device_model::admin::Refusal;
    use softefa_device_model::{Allotment, Profile, Resource};

    use super::*;
    use crate::protocol::{Request, VERSION};
    use crate::{Client, NodeName, Port, Tenancy};

    struct NoFiles;

    impl NodeFiles for NoFiles {
        fn create(&mut self, _: &Path, _: &[CardTally]) -> io::Result<()> {
            Ok(())
        }

        fn refresh_counters(&mut self, _: &Path, _: &[CardTally]) -> io::Result<()> {
            Ok(())
        }
    }

    fn with_hub(test: impl FnOnce(&FabricDir)) {
        let directory = tempfile::tempdir().unwrap();
        let fabric = FabricDir::new(directory.path());
        let _hub = Hub::start(&fabric, NoFiles).unwrap();
        test(&fabric);
    }

    fn port(fabric: &FabricDir, node: u32) -> Port {
        Port::attach(fabric, &NodeName::numbered(node), Tenancy::Shared, Default::default()).unwrap()
    }

    #[test]
    fn a_directory_has_one_hub() {
        with_hub(|fabric| assert!(matches!(Hub::start(fabric, NoFiles), Err(HubError::Taken(_)))));
    }

    #[test]
    fn another_version_is_refused_by_name() {
        with_hub(|fabric| {
            let refusal = Client::connect(fabric).unwrap().call(&Request::Hello { version: VERSION + 1 });
            assert!(refusal.unwrap_err().to_string().contains("use one version on a fabric"));
        });
    }

    #[test]
    fn a_guest_has_its_node_alone() {
        with_hub(|fabric| {
            let attach =
                |node, tenancy| Port::attach(fabric, &NodeName::numbered(node), tenancy, Default::default());
            let _first = [attach(0, Tenancy::Sole).unwrap(), attach(1, Tenancy::Shared).unwrap()];
            assert!(attach(0, Tenancy::Shared).is_err() && attach(1, Tenancy::Sole).is_err());
        });
    }

    #[test]
    fn unused_credit_counts_against_nobody() {
        with_hub(|fabric| {
            let (mut first, mut second) = (port(fabric, 0), port(fabric, 0));
            first.lease(0).take(Resource::Mr, 1).unwrap();
            second.lease(0).take(Resource::Mr, Profile::default().limit(Resource::Mr) - 1).unwrap();
            assert_eq!(first.lease(0).take(Resource::Mr, 1), Err(Refusal::Exhausted(Resource::Mr)));
        });
    }

    #[test]
    fn keys_and_queue_pair_numbers_differ_between_cards() {
        with_hub(|fabric| {
            let mut ports = [port(fabric, 0), port(fabric, 1)];
            let [first, second] = ports
                .each_mut()
                .map(|port| (port.lease(0).claim_key().unwrap(), port.lease(0).claim_qp().unwrap()));
            assert!(first.0 != second.0 && first.1 != second.1);
        });
    }
}
