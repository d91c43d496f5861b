//! A fabric's directory: making it, and reaching the hub in it.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::fs::FlockOperation;
use softefa_fabric::control::{Client, ClientError};
use softefa_fabric::topology::FabricDir;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Some commands wait this long for the hub, because `softefa serve &` may be the line before them.
pub const START_UP: Duration = Duration::from_secs(5);

/// Dropping it removes a directory that it made, unless someone has put something in it.
pub struct OwnedFabricDir {
    pub fabric: FabricDir,
    is_new: bool,
}

pub fn unusable(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot use {} as a fabric: {cause}; give --fabric a directory that you can write to",
        path.display()
    )
}

impl OwnedFabricDir {
    pub fn make(path: &Path) -> Result<Self> {
        loop {
            let is_new = make_private(path)?;
            match path.canonicalize() {
                Ok(path) => return Ok(Self { fabric: FabricDir::new(path), is_new }),
                // A run that has just ended has removed it.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && path.components().as_path().symlink_metadata().is_err() => {}
                Err(error) => return Err(unusable(path, error)),
            }
        }
    }

    /// Makes the directory again, if a run that has ended has removed it.
    pub fn renew(&mut self) -> Result<()> {
        self.is_new |= make_private(self.fabric.path())?;
        Ok(())
    }
}

/// Says whether the directory is new.
fn make_private(path: &Path) -> Result<bool> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(unusable(path, error)),
        made => Ok(made.is_ok()),
    }
}

impl Drop for OwnedFabricDir {
    /// A hub that has the lock may be about to write its first file.
    fn drop(&mut self) {
        if self.is_new
            && let Ok(directory) = File::open(self.fabric.path())
            && rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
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

/// Returns once the hub has a link for each of its `--peer`s.
pub fn await_links(client: &mut Client, deadline: Instant) -> Result<()> {
    while let Some(missing) = client.peers()?.into_iter().find(|it| it.is_awaited) {
        ensure!(Instant::now() < deadline, "{missing}");
        std::thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}
