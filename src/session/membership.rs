//! A run's place on a fabric. The first run to come hosts the hub, and the last to leave sees it stop.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::process::Pid;
use softefa_fabric::control::{Client, ClientError};
use softefa_fabric::topology::FabricDir;
use softefa_hub::{Hub, HubConfig, HubError, HubFiles};
use softefa_os::process_state::WatchedProcess;

use super::fabric_dir::{OwnedFabricDir, RETRY_INTERVAL, unusable};
use super::supervisor::{Event, Supervisor};
use crate::scratch::{self, SHIM};

/// A hub with many files may take this long to start or to stop.
const PATIENCE: Duration = Duration::from_secs(60);

/// The fields are dropped in this order.
pub struct Membership {
    /// It holds the hub.
    pub client: Client,
    /// This is `None` if the fabric is someone else's.
    hub: Option<Hub>,
    directory: OwnedFabricDir,
}

impl Membership {
    /// Several runs may start on one directory at once, or as its hub stops. Its lock picks the host.
    pub fn join_or_host(path: &Path, config: &HubConfig) -> Result<Self> {
        let (mut directory, started) = (OwnedFabricDir::make(path)?, Instant::now());
        let fabric = directory.fabric.clone();
        let join = || Client::connect(&fabric).and_then(|mut client| client.hold().map(|()| client));
        let (client, hub) = loop {
            match Hub::start(&fabric, HubFiles::for_a_run(&fabric, SHIM), config) {
                Ok(hub) => break (join()?, Some(hub)),
                Err(HubError::Taken(_)) => {}
                // A run that has just ended has removed the directory.
                Err(HubError::Io { step: Hub::OPENING, cause, .. })
                    if cause.kind() == ErrorKind::NotFound => {}
                // Its permissions may let us join, and no more.
                Err(HubError::Io { step, cause, .. }) => {
                    break (
                        join().map_err(|_| unusable(fabric.path(), format!("cannot {step}: {cause}")))?,
                        None,
                    );
                }
                Err(error) => return Err(error.into()),
            }
            match join() {
                Err(ClientError::Connect { .. } | ClientError::Connection(_))
                    if started.elapsed() < PATIENCE =>
                {
                    std::thread::sleep(RETRY_INTERVAL);
                    directory.renew()?;
                }
                joined => break (joined?, None),
            }
        };
        Ok(Self { client, hub, directory })
    }

    pub fn fabric(&self) -> &FabricDir {
        &self.directory.fabric
    }

    pub fn is_host(&self) -> bool {
        self.hub.is_some()
    }

    /// Ends the run with `status`. A host goes on in the background for as long as other runs need its hub.
    pub fn leave(self, supervisor: &mut Supervisor, status: u8) {
        let Self { mut client, hub, directory } = self;
        let hub_process = process_of_hub(&client);
        hub.iter().for_each(Hub::stop_when_released);
        // A hub that has gone has no other members either.
        let is_stopping = client.release().ok();
        drop(client);
        if let Some(hub) = hub {
            if is_stopping == Some(false) {
                supervisor.go_to_background(status);
                while !hub.has_stopped() && supervisor.wait(Some(RETRY_INTERVAL)) == Event::Nothing {}
            }
            hub.host().into_iter().for_each(scratch::remove_shm_files);
        } else if let Some(process) = hub_process.filter(|_| is_stopping == Some(true)) {
            // Whoever has waited for the last run may then expect the fabric's files to be gone.
            let started = Instant::now();
            while process.ending().is_none() && started.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        drop(directory);
    }
}

/// Returns `None` if the hub is in another pid namespace.
fn process_of_hub(client: &Client) -> Option<WatchedProcess> {
    let peer = getsockopt(&client.socket().ok()?, PeerCredentials).ok()?;
    Pid::from_raw(peer.pid()).map(WatchedProcess::new)
}
