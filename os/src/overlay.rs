//! Lays one tree over another with bind mounts, because overlayfs takes neither sysfs nor `/dev`.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{MountFlags, mount, mount_bind_recursive, mount_move};

const TMPFS_OPTIONS: &CStr = c"mode=0755";
/// The kernel opens a terminal only if `ptmx` has `pts` beside it in the same mount.
const PTMX: &str = "ptmx";
const OLD_DEV: &str = ".host";

pub struct Overlay<'a> {
    /// Each merged directory is put together in this empty one, and then moved to its place.
    pub workspace: &'a Path,
    /// Says whether a directory of this name hides that of the lower tree. The others are merged.
    pub is_opaque: fn(&OsStr) -> bool,
}

impl Overlay<'_> {
    /// Makes the files in `upper` appear in `lower`. What is written to either later still shows.
    pub fn merge(&self, upper: &Path, lower: &Path) -> io::Result<()> {
        let list = |directory| -> io::Result<BTreeMap<_, _>> {
            fs::read_dir(directory)?.map(|entry| entry.map(|it| (it.file_name(), it.path()))).collect()
        };
        let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        let (shared, added): (BTreeMap<_, _>, _) = list(upper)?.into_iter().partition(|(name, path)| {
            is_directory(path) && is_directory(&lower.join(name)) && !(self.is_opaque)(name)
        });
        if !added.is_empty() {
            mount("softefa", self.workspace, "tmpfs", MountFlags::empty(), TMPFS_OPTIONS)?;
            let mut entries = list(lower)?;
            entries.extend(added);
            for (name, path) in entries {
                if name == PTMX && !path.is_symlink() {
                    bind(lower, &self.workspace.join(OLD_DEV))?;
                    symlink(Path::new(OLD_DEV).join(PTMX), self.workspace.join(PTMX))?;
                } else if let Err(error) = bind(&path, &self.workspace.join(name))
                    && error.kind() != io::ErrorKind::NotFound
                {
                    return Err(error);
                }
            }
            mount_move(self.workspace, lower)?;
        }
        shared.iter().try_for_each(|(name, path)| self.merge(path, &lower.join(name)))
    }
}

fn bind(from: &Path, to: &Path) -> io::Result<()> {
    match from.symlink_metadata()?.file_type() {
        kind if kind.is_symlink() => return symlink(fs::read_link(from)?, to),
        kind if kind.is_dir() => fs::create_dir(to)?,
        _ => drop(File::create(to)?),
    }
    Ok(mount_bind_recursive(from, to)?)
}
