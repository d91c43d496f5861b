//! The identity of an open file.

use std::os::fd::AsFd;

/// Identifies an open file, whichever descriptor refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(fd: impl AsFd) -> rustix::io::Result<Self> {
        rustix::fs::fstat(fd).map(|stat| Self { device: stat.st_dev, inode: stat.st_ino })
    }
}
