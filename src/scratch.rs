//! A run's own temporary directory, with the preloaded library written out in it.

use std::fs::{self, File};
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;
use softefa_device_model::abi::Gid;
use softefa_fabric::topology::HostId;
use tempfile::TempDir;

pub const SHIM: &[u8] = include_bytes!(env!("SOFTEFA_SHIM_PATH"));
const SHIM_NAME: &str = concat!("libsoftefa-", env!("SOFTEFA_SHIM_DIGEST"), ".so");
const PREFIX: &str = "softefa-run-";

pub struct Scratch {
    directory: TempDir,
    /// The file is locked, to show that the run is alive.
    _shim: File,
}

impl Scratch {
    pub fn create() -> Result<Self> {
        let preferred = Self::create_in(&env::temp_dir());
        preferred
            .or_else(|error| {
                ["/tmp", "/var/tmp", "/dev/shm"]
                    .iter()
                    .find_map(|parent| Self::create_in(parent.as_ref()).ok())
                    .ok_or(error)
            })
            .with_context(|| {
                format!(
                    "set TMPDIR to a directory that can hold the preloaded library; {} cannot",
                    env::temp_dir().display()
                )
            })
    }

    /// Makes the directory under the path that it has on another host.
    pub fn create_at(path: &Path) -> Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it is no scratch directory")?;
        Self::create_named(parent, tempfile::Builder::new().prefix(name).rand_bytes(0))
    }

    fn create_in(parent: &Path) -> Result<Self> {
        Self::create_named(parent, tempfile::Builder::new().prefix(PREFIX))
    }

    fn create_named(parent: &Path, naming: &mut tempfile::Builder) -> Result<Self> {
        let parent = parent.canonicalize()?;
        ensure!(
            !parent.as_os_str().as_bytes().iter().any(is_separator),
            "LD_PRELOAD cannot name a path with a space or colon"
        );
        ensure!(!is_noexec(&parent)?, "it is mounted noexec");
        remove_abandoned(&parent);

        let private = fs::Permissions::from_mode(0o700);
        let directory = naming.permissions(private).tempdir_in(parent)?;
        // It gets its name once it is locked, so that no other run takes it for abandoned.
        let draft = directory.path().join("draft");
        fs::write(&draft, SHIM)?;
        let shim = File::open(&draft)?;
        rustix::fs::flock(&shim, rustix::fs::FlockOperation::LockExclusive).map_err(io::Error::from)?;
        fs::rename(draft, directory.path().join(SHIM_NAME))?;
        Ok(Self { directory, _shim: shim })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the directory of the stand-ins, which goes at the start of `PATH`.
    pub fn programs(&self) -> PathBuf {
        self.path().join("bin")
    }

    /// Puts this program among [`Scratch::programs`] under another name.
    pub fn stand_in_for(&self, name: &str) -> Result<()> {
        let link = || {
            fs::create_dir_all(self.programs())?;
            symlink(env::current_exe()?, self.programs().join(name))
        };
        link().with_context(|| format!("cannot make the stand-in for {name}"))
    }

    pub fn shim(&self) -> PathBuf {
        shim_in(self.path())
    }

    /// A run that is given no fabric has its own here.
    pub fn fabric(&self) -> PathBuf {
        fabric_in(self.path())
    }
}

pub fn shim_in(scratch: &Path) -> PathBuf {
    scratch.join(SHIM_NAME)
}

pub fn fabric_in(scratch: &Path) -> PathBuf {
    scratch.join("fabric")
}

/// The loader cannot map a library from such a directory.
pub fn is_noexec(directory: &Path) -> io::Result<bool> {
    Ok(rustix::fs::statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

pub fn is_scratch(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
}

pub fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

pub fn is_shim(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libsoftefa-"))
}

/// Lists what can be read of a directory.
pub fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Removes what this user's earlier runs left when they were killed outright.
fn remove_abandoned(parent: &Path) {
    let is_ours = |path: &PathBuf| {
        is_scratch(path)
            && path
                .symlink_metadata()
                .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
    };
    for directory in entries(parent).filter(is_ours) {
        let shim = entries(&directory).find(|path| is_shim(path)).and_then(|path| File::open(path).ok());
        if shim.is_some_and(|shim| {
            rustix::fs::flock(shim, rustix::fs::FlockOperation::NonBlockingLockExclusive).is_ok()
        }) {
            let _ = fs::remove_dir_all(directory);
        }
    }
}

/// Removes the files in `/dev/shm` that libfabric names after the GIDs of a host, and leaves when killed.
pub fn remove_shm_files(host: HostId) {
    let gid_of = |path: &PathBuf| {
        Some(Gid(path.file_name()?.to_str()?.split_once('_')?.0.parse::<Ipv6Addr>().ok()?.octets()))
    };
    for path in entries("/dev/shm".as_ref()).filter(|path| gid_of(path).map(HostId::of) == Some(host)) {
        let _ = fs::remove_file(path);
    }
}
