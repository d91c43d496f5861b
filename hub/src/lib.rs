//! The hub of a fabric: the control plane, and the links to other hosts.
//!
//! The hub names cards, shares out their resources and introduces processes to each other. No packet
//! passes through it, unless that packet is for another host. Only the `softefa` command links this crate.
//!
//! | Module | Its job | It uses |
//! |---|---|---|
//! | `server` | Serves the control protocol on the hub's socket | `state` |
//! | `link` | Joins the fabrics of several hosts | `state` |
//! | `state` | Holds what those two threads share | `registry` |
//! | `registry` | Knows the nodes, processes, rules and other hosts | `config`, `node_files`, `identity` |
//! | `node_files` | Writes the files that programs on a node need | `sysfs` |

mod config;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod identity;
mod link;
mod node_files;
mod registry;
mod server;
mod state;
mod sysfs;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::net::SocketFlags;
use softefa_fabric::control::protocol;
use softefa_fabric::topology::{FabricDir, HostId, NodeName};
use softefa_os::public_files::make_public_directory;

pub use self::config::key::{KeyError, SharedKey};
pub use self::config::{HubConfig, Links};
pub use self::node_files::{
    GpuStandIns, HubFiles, NoFiles, NodeFiles, in_container, preload_list, preload_list_with_gpus,
};
use crate::link::gateway::Gateway;
use crate::registry::Registry;
use crate::server::Server;
use crate::state::{GatewayParts, HubState, RunState};

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("another hub serves {}", .0.display())]
    Taken(PathBuf),
    #[error("cannot {step} in {}: {cause}", .fabric.display())]
    Io { step: &'static str, fabric: PathBuf, cause: io::Error },
    #[error("cannot make {node}: {reason}")]
    Node { node: NodeName, reason: String },
}

/// Serves on a thread of its own. Dropping it stops the hub and removes its files.
pub struct Hub {
    fabric: FabricDir,
    state: Option<Arc<HubState>>,
    /// The server's thread comes first, and then any gateway's.
    threads: Vec<JoinHandle<()>>,
    /// The directory stays locked for as long as this hub serves it.
    _lock: File,
}

impl Hub {
    /// This is the step of [`HubError::Io`] that fails if the directory is not there.
    pub const OPENING: &str = "open the directory";

    /// Starts a hub. Nobody can join before all of `hub_config` is in place.
    pub fn start(
        fabric: &FabricDir,
        files: impl NodeFiles,
        hub_config: &HubConfig,
    ) -> Result<Self, HubError> {
        let failed = |step| move |cause| HubError::Io { step, fabric: fabric.path().into(), cause };
        let lock = File::open(fabric.path()).map_err(failed(Self::OPENING))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Err(HubError::Taken(fabric.path().into())),
            result => result.map_err(io::Error::from).map_err(failed("take the hub's lock"))?,
        }
        // A run that has ended may have removed the directory meanwhile, and another may have made a new one.
        let is_same = |now: fs::Metadata| {
            lock.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (now.dev(), now.ino()))
        };
        if !fabric.path().metadata().is_ok_and(is_same) {
            return Err(HubError::Taken(fabric.path().into()));
        }
        // With the lock held, any files are those of a hub that was killed.
        remove_files(fabric);

        let mut hub = Self { fabric: fabric.clone(), state: None, threads: Vec::new(), _lock: lock };
        make_public_directory(&fabric.guest_links()).map_err(failed("make the hub's directory"))?;
        fs::set_permissions(fabric.guest_links(), Permissions::from_mode(0o1777))
            .map_err(failed("make the hub's directory"))?;

        let mut registry =
            Registry::new(fabric.clone(), Box::new(files), hub_config).map_err(failed("start a hub"))?;
        for (node, spec) in &hub_config.nodes {
            registry
                .add_node(node, spec)
                .map_err(|error| HubError::Node { node: node.clone(), reason: error.to_string() })?;
        }
        let state = hub.state.insert(HubState::new(registry).map_err(failed("start a hub"))?.into()).clone();
        let gateway = hub_config.links.as_ref().map(|links| {
            let (parts, socket) = GatewayParts::new(&state.registry())?;
            Ok((Gateway::new(links, state.clone(), parts)?, socket))
        });
        let (gateway, socket) = gateway.transpose().map_err(failed("link hosts"))?.unzip();
        let server = Server::new(listen(fabric).map_err(failed("make the hub's socket"))?, state, socket);
        let named = |name: &str| thread::Builder::new().name(name.into());
        hub.threads.push(named("softefa-hub").spawn(|| server.run()).map_err(failed("start a hub"))?);
        let gateway = gateway.map(|gateway| named("softefa-gateway").spawn(|| gateway.run()));
        hub.threads.extend(gateway.transpose().map_err(failed("link hosts"))?);
        Ok(hub)
    }

    /// Lets the hub stop as soon as no client holds it.
    pub fn stop_when_released(&self) {
        if let Some(state) = &self.state {
            state.set_run_state(RunState::StopWhenReleased);
        }
    }

    /// The GIDs of all cards that this hub makes have this in common.
    pub fn host(&self) -> Option<HostId> {
        self.state.as_ref().map(|state| state.registry().routes.0.own_host())
    }

    pub fn has_stopped(&self) -> bool {
        self.threads.first().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if let Some(state) = self.state.take() {
            state.set_run_state(RunState::Stop);
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        remove_files(&self.fabric);
    }
}

fn listen(fabric: &FabricDir) -> io::Result<OwnedFd> {
    let listener = protocol::socket(SocketFlags::NONBLOCK)?;
    fabric.with_socket_address(|address| rustix::net::bind(&listener, address))?;
    fs::set_permissions(fabric.socket(), Permissions::from_mode(0o666))?;
    rustix::net::listen(&listener, 1024)?;
    Ok(listener)
}

fn remove_files(fabric: &FabricDir) {
    let _ = fs::remove_file(fabric.socket());
    let _ = [fabric.nodes(), fabric.guest_links()].map(fs::remove_dir_all);
    // It stays if it has shims, and so do the containers' mounts of it.
    let _ = fs::remove_dir(fabric.inner());
}

#[cfg(test)]
mod tests {
    use softefa_device_model::error::AdminError;
    use softefa_device_model::platform::ResourceAllocator;
    use softefa_device_model::profile::{Profile, Resource};
    use softefa_fabric::control::Client;
    use softefa_fabric::control::protocol::{Request, VERSION};
    use softefa_fabric::port::Port;
    use softefa_fabric::topology::NodeUse;

    use super::*;

    fn with_hub(test: impl FnOnce(&FabricDir)) {
        let directory = tempfile::tempdir().unwrap();
        let fabric = FabricDir::new(directory.path());
        let _hub = Hub::start(&fabric, NoFiles, &HubConfig::default()).unwrap();
        test(&fabric);
    }

    fn port(fabric: &FabricDir, node: u32) -> Port {
        Port::attach(fabric, &NodeName::numbered(node), NodeUse::Shared, Default::default()).unwrap()
    }

    #[test]
    fn a_directory_has_one_hub() {
        with_hub(|fabric| {
            assert!(matches!(Hub::start(fabric, NoFiles, &HubConfig::default()), Err(HubError::Taken(_))))
        });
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
            let attach = |node, node_use| {
                Port::attach(fabric, &NodeName::numbered(node), node_use, Default::default())
            };
            let _first = [attach(0, NodeUse::Exclusive).unwrap(), attach(1, NodeUse::Shared).unwrap()];
            assert!(attach(0, NodeUse::Shared).is_err() && attach(1, NodeUse::Exclusive).is_err());
        });
    }

    #[test]
    fn unused_credit_counts_against_nobody() {
        with_hub(|fabric| {
            let (mut first, mut second) = (port(fabric, 0), port(fabric, 0));
            first.allocator(0).take(Resource::Mr, 1).unwrap();
            second.allocator(0).take(Resource::Mr, Profile::default().limit(Resource::Mr) - 1).unwrap();
            assert_eq!(first.allocator(0).take(Resource::Mr, 1), Err(AdminError::Exhausted(Resource::Mr)));
        });
    }

    #[test]
    fn keys_and_queue_pair_numbers_differ_between_cards() {
        with_hub(|fabric| {
            let mut ports = [port(fabric, 0), port(fabric, 1)];
            let [first, second] = ports
                .each_mut()
                .map(|port| (port.allocator(0).claim_key().unwrap(), port.allocator(0).claim_qp().unwrap()));
            assert!(first.0 != second.0 && first.1 != second.1);
        });
    }
}
