//! GPU memory as a descriptor, which any process of the node can use: a dma-buf, or a shareable handle.
//!
//! The descriptor is a [`GpuFile`] that holds the memory. Its position points to an [`Export`] in the file.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::SeekFrom;
use serde::{Deserialize, Serialize};

use super::{GpuFile, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// That process has the memory at that address.
    DmaBuf {
        pid: u32,
        address: u64,
    },
    ShareableHandle {
        is_for_rdma: bool,
    },
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub purpose: Purpose,
    /// These parts of the file make up the memory, in this order.
    pub extents: Vec<Range<u64>>,
}

impl Export {
    pub fn create(&self, memory: &GpuFile) -> io::Result<OwnedFd> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let record = [&(body.len() as u64).to_ne_bytes()[..], &body].concat();
        let file = GpuFile::reopen(memory)?;
        let place = file.allocate(
            Region::Exports,
            (record.len() as u64).next_multiple_of(softefa_os::page::page_size()),
            u64::MAX,
        )?;
        let start = place.ok_or(io::ErrorKind::OutOfMemory)?.start;
        rustix::io::pwrite(&file, &record, start)?;
        rustix::fs::seek(&file, SeekFrom::Start(start))?;
        self.extents.iter().try_for_each(|extent| file.hold(extent))?;
        Ok(file.into())
    }

    /// Returns `None` if the descriptor is no export, or if the program has moved its position.
    pub fn behind(file: BorrowedFd) -> Option<Self> {
        let start = rustix::fs::tell(file).ok()?;
        if !GpuFile::is_behind(file) || Region::containing(start) != Region::Exports {
            return None;
        }
        let mut length = [0; size_of::<u64>()];
        let body_start = start + rustix::io::pread(file, &mut length, start).ok()? as u64;
        let mut body = vec![0; u32::try_from(u64::from_ne_bytes(length)).ok()? as usize];
        rustix::io::pread(file, &mut body, body_start).ok()?;
        postcard::from_bytes(&body).ok()
    }

    pub fn length(&self) -> u64 {
        self.extents.iter().map(|it| it.end - it.start).sum()
    }

    /// Lists the parts of the file that have this range of the memory.
    pub fn extents_of(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut position = 0;
        self.extents.iter().filter_map(move |extent| {
            let (first, length) = (position, extent.end - extent.start);
            position += length;
            let [start, end] = [range.start, range.end].map(|it| it.saturating_sub(first).min(length));
            (start < end).then(|| extent.start + start..extent.start + end)
        })
    }
}
