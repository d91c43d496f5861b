//! A fabric's directory: making it, and reaching the hub in it.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use softefa_fabric::control::{Client, ClientError};
use softefa_fabric::topology::FabricDir;
use softefa_hub::{Hub, HubConfig, HubError, HubFiles};

use crate::scratch::SHIM;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const JOIN_ATTEMPTS: u32 = 200;

/// Dropping it removes a directory that it made, unless someone has put something in it.
pub struct OwnedFabricDir {
    pub fabric: FabricDir,
    is_new: bool,
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot use {} as a fabric: {cause}; give --fabric a directory that you can write to",
        path.display()
    )
}

impl OwnedFabricDir {
    pub fn make(path: &Path) -> Result<Self> {
        let is_new = match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(unusable(path, error)),
            made => made.is_ok(),
        };
        Ok(Self {
            fabric: FabricDir::new(path.canonicalize().map_err(|error| unusable(path, error))?),
            is_new,
        })
    }

    /// Several runs may start on one directory at once, or as its hub stops. Its lock picks the host.
    pub fn join_or_host(&self, config: &HubConfig) -> Result<(Client, Option<Hub>)> {
        let join = || Client::connect(&self.fabric).and_then(|mut client| client.hold().map(|()| client));
        for attempts_left in (0..JOIN_ATTEMPTS).rev() {
            match Hub::start(&self.fabric, HubFiles::for_a_run(&self.fabric, SHIM), config) {
                Ok(hub) => return Ok((join()?, Some(hub))),
                Err(HubError::Taken(_)) => {}
                // Its permissions may let us join, and no more.
                Err(HubError::Io { step, cause, .. }) => {
                    return join()
                        .map(|client| (client, None))
                        .map_err(|_| unusable(self.fabric.path(), format!("cannot {step}: {cause}")));
                }
                Err(error) => return Err(error.into()),
            }
            match join() {
                Err(ClientError::Connect { .. } | ClientError::Connection(_)) if attempts_left > 0 => {
                    std::thread::sleep(RETRY_INTERVAL)
                }
                joined => return Ok((joined?, None)),
            }
        }
        unreachable!("the last attempt returns")
    }
}

impl Drop for OwnedFabricDir {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_dir(self.fabric.path());
        }
    }
}

/// Connects to the hub, and gives one that was started a moment ago `timeout` to come up.
pub fn connect(path: &Path, timeout: Duration) -> Result<(FabricDir, Client)> {
    let started = Instant::now();
    loop {
        match Client::connect(&FabricDir::new(path)) {
            Ok(client) => return Ok((FabricDir::new(path.canonicalize()?), client)),
            Err(ClientError::Connect { cause, .. }) if cause.kind() == ErrorKind::PermissionDenied => {
                bail!("the permissions of {} do not let you join its fabric", path.display())
            }
            Err(ClientError::Connect { .. }) if started.elapsed() < timeout => {
                std::thread::sleep(RETRY_INTERVAL)
            }
            Err(error @ ClientError::Connect { .. }) => bail!("{error}; start one with `softefa serve`"),
            Err(error) => return Err(error.into()),
        }
    }
}
