//! This process's references to the memory of its node's GPUs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use softefa_fabric::gpus::{GpuFile, Region};

use crate::arena::PAGE;
use crate::device::{self, Device};
use crate::status::{Error, Result, require, require_or};

/// What was asked for when memory was made.
#[derive(Clone, Copy, Default)]
pub struct Uses {
    pub rdma: bool,
    /// It may be exported as a shareable handle.
    pub sharing: bool,
}

/// One allocation. Drop it only under the lock of [`Memory`](crate::memory::Memory), since locks do not nest.
pub struct Pages {
    pub file: Arc<GpuFile>,
    /// The pages are here in the file.
    pub extent: Range<u64>,
    pub uses: Uses,
}

impl Pages {
    pub fn length(&self) -> u64 {
        self.extent.end - self.extent.start
    }

    /// Returns `None` for host memory.
    pub fn device(&self) -> Option<Device> {
        match Region::containing(self.extent.start) {
            Region::Gpu(position) => Some(Device(position)),
            Region::Host | Region::Exports => None,
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let _ = self.file.release(&self.extent);
    }
}

pub struct PageTable {
    pub file: Arc<GpuFile>,
    /// Importing pages that the process has already must not make a second reference.
    by_offset: BTreeMap<u64, Weak<Pages>>,
}

impl PageTable {
    pub fn open() -> Result<Self> {
        let file = device::ask_hub(|hub, node| Ok(GpuFile::reopen(hub.gpu_memory(node)?)?));
        Ok(Self { file: file.ok_or(Error::NoDevice)?.into(), by_offset: BTreeMap::new() })
    }

    pub fn allocate(&mut self, device: Option<Device>, length: u64, uses: Uses) -> Result<Arc<Pages>> {
        require(length > 0)?;
        let capacity = device::node()?.memory();
        require_or(length <= capacity, Error::OutOfMemory)?;
        let region = device.map_or(Region::Host, |device| Region::Gpu(device.0));
        let extent = self.file.allocate(region, length.next_multiple_of(PAGE), capacity)?;
        Ok(self.insert(extent.ok_or(Error::OutOfMemory)?, uses))
    }

    pub fn import(&mut self, extent: Range<u64>, uses: Uses) -> Result<Arc<Pages>> {
        if let Some(pages) = self.by_offset.get(&extent.start).and_then(Weak::upgrade) {
            return require_or(pages.extent == extent, Error::InvalidHandle).map(|()| pages);
        }
        require_or(!extent.is_empty() && self.file.hold_if_allocated(&extent)?, Error::InvalidHandle)?;
        Ok(self.insert(extent, uses))
    }

    fn insert(&mut self, extent: Range<u64>, uses: Uses) -> Arc<Pages> {
        let pages = Arc::new(Pages { file: self.file.clone(), extent, uses });
        self.by_offset.insert(pages.extent.start, Arc::downgrade(&pages));
        pages
    }

    /// Returns how much of a GPU's memory this process holds.
    pub fn bytes_on(&self, device: Device) -> u64 {
        let all = self.by_offset.values().filter_map(Weak::upgrade);
        all.filter(|it| it.device() == Some(device)).map(|it| it.length()).sum()
    }
}
