//! The backing for a function that is bound to the kernel's `vfio-pci`.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use memmap2::MmapRaw;
use vfio_ioctls::{VfioContainer, VfioDevice};
use vmm_sys_util::eventfd::EventFd;

use crate::Backing;

/// The fields are dropped in this order, so the memory outlives the card's way to it.
pub struct Vfio {
    device: VfioDevice,
    container: Arc<VfioContainer>,
    shared: Vec<MmapRaw>,
}

impl Vfio {
    /// Opens the function at an address such as `0000:01:00.0`.
    pub fn open(address: &str) -> Result<Self> {
        let container = Arc::new(VfioContainer::new(None).context("load vfio-pci first")?);
        let device =
            VfioDevice::new(&Path::new("/sys/bus/pci/devices").join(address), container.clone(), false);
        let device =
            device.with_context(|| format!("{address} must be behind an IOMMU, and bound to vfio-pci"))?;
        Ok(Self { device, container, shared: Vec::new() })
    }
}

impl Backing for Vfio {
    fn read(&self, region: u32, offset: u64, into: &mut [u8]) {
        self.device.region_read(region, into, offset);
    }

    fn write(&self, region: u32, offset: u64, data: &[u8]) {
        self.device.region_write(region, data, offset);
    }

    fn share(&mut self, memory: &File, address: u64) -> Result<()> {
        let mapping = MmapRaw::map_raw(memory)?;
        // SAFETY: no reference into the mapping is ever made, and it lasts as long as the container.
        #[allow(unsafe_code, reason = "lets the card write to this process's memory")]
        unsafe { self.container.vfio_dma_map(address, mapping.len(), mapping.as_mut_ptr()) }?;
        self.shared.push(mapping);
        Ok(())
    }

    fn connect_interrupts(&mut self, triggers: &[EventFd]) -> Result<()> {
        Ok(self.device.enable_msix(triggers.iter().collect())?)
    }
}
