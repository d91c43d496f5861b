//! Hands GPU memory to the cards.

use std::ops::Range;
use std::os::fd::OwnedFd;

use softefa_fabric::gpus::shim::Unreachable;
use softefa_fabric::gpus::{Export, Purpose};

use crate::memory::{self, Mapping, Memory};

impl Memory {
    fn dmabuf(&mut self, range: Range<u64>) -> Result<OwnedFd, Unreachable> {
        let mappings = self.covering(&range).or(Err(Unreachable::NotAllocated))?;
        if !mappings.iter().all(|it| it.pages.uses.rdma) {
            return Err(Unreachable::NotForRdma);
        }
        let extent = |mapping: &&mut Mapping| {
            let Range { start, end } = mapping.whole_pages();
            let in_file = |address: u64| mapping.pages.extent.start + (address.clamp(start, end) - start);
            in_file(range.start)..in_file(range.end)
        };
        let purpose = Purpose::DmaBuf { pid: std::process::id(), address: range.start };
        let export = Export { purpose, extents: mappings.iter().map(extent).collect() };
        export.create(&self.pages.file).or(Err(Unreachable::OutOfResources))
    }
}

/// Exports a range of whole pages of the host.
pub fn dmabuf(range: Range<u64>) -> Result<OwnedFd, Unreachable> {
    memory::with(|memory| Ok(memory.dmabuf(range))).unwrap_or(Err(Unreachable::NotAllocated))
}
