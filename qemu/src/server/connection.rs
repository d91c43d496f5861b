//! One card's vfio-user socket.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use parking_lot::Mutex;
use softefa_device_model::abi::admin::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::pci::VECTORS;
use softefa_fabric::port::HubAllocator;
use softefa_os::stderr::say;
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion, SparseArea};

use super::cards::GuestCards;
use super::config_space;
use super::slot::Slot;

/// Serves one QEMU after another. Each finds the card as new.
pub fn serve(listener: UnixListener, node: &Mutex<GuestCards>, card: usize) {
    let (regions, span) = {
        let slot = &node.lock().slots[card];
        ((0..=VFIO_PCI_CONFIG_REGION_INDEX).map(|index| region(slot, index)).collect(), slot.span.clone())
    };
    let _card = span.enter();
    let server = vfio_user::Server::from_owned_fd(listener.into(), true, interrupts(), regions);
    let mut connection = Connection { node, card };
    while !node.lock().stopping {
        // The crate panics at a malformed greeting.
        if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| server.run(&mut connection))) {
            tracing::debug!("the connection ended: {error}");
            std::thread::sleep(Duration::from_millis(10));
        }
        connection.with_slot(|slot, allocator| {
            slot.reset(allocator);
            slot.bus.memory.unmap(0, u64::MAX);
            slot.bus.interrupts = Default::default();
        });
    }
}

fn region(slot: &Slot, index: u32) -> ServerRegion {
    let (rings, doorbells) = (&slot.bus.memory.rings, &slot.bus.memory.doorbells);
    let (size, shared) = match index {
        REGISTER_BAR => (config_space::REGISTER_BAR_BYTES, None),
        RING_BAR => (rings.size(), Some((rings, rings.size()))),
        DOORBELL_BAR => (doorbells.size(), Some((doorbells, slot.device.bars().shared_doorbell_bytes()))),
        VFIO_PCI_CONFIG_REGION_INDEX => (config_space::SIZE as u64, None),
        _ => (0, None),
    };
    let flags = if size > 0 { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE } else { 0 };
    let flags = flags | shared.map_or(0, |_| VFIO_REGION_INFO_FLAG_MMAP);
    ServerRegion {
        region_info: vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags,
            index,
            size,
            ..Default::default()
        },
        sparse_areas: shared
            .iter()
            .map(|&(_, size)| SparseArea { area: vfio_region_sparse_mmap_area { offset: 0, size } })
            .collect(),
        mmap_fd: shared.map(|(bar, _)| bar.file.as_raw_fd()),
    }
}

fn interrupts() -> Vec<IrqInfo> {
    let count = |index| if index == VFIO_PCI_MSIX_IRQ_INDEX { VECTORS.into() } else { 0 };
    (0..=VFIO_PCI_MSIX_IRQ_INDEX)
        .map(|index| IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count: count(index) })
        .collect()
}

struct Connection<'a> {
    node: &'a Mutex<GuestCards>,
    card: usize,
}

impl Connection<'_> {
    fn with_slot<T>(&self, act: impl FnOnce(&mut Slot, &mut HubAllocator) -> T) -> T {
        let GuestCards { port, slots, .. } = &mut *self.node.lock();
        act(&mut slots[self.card], &mut port.allocator(self.card))
    }
}

/// As on a bus, no access fails.
impl ServerBackend for Connection<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with_slot(|slot, _| slot.read(region, offset, data));
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        self.with_slot(|slot, allocator| slot.write(allocator, region, offset, data));
        // One step here answers the usual lone command at once. The poller takes any others.
        let mut node = self.node.lock();
        if node.step() {
            node.port.waker().wake();
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        rights: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        tracing::trace!("map {size:#x} bytes at {address:#x}, {rights:?}");
        // ROM and other devices' registers come without a descriptor, and stay out of reach.
        let Some(file) = file else { return Ok(()) };
        self.with_slot(|slot, _| slot.bus.memory.map(address, size, &file, offset, rights))
            .inspect_err(|error| say(format_args!("cannot map the guest's memory at {address:#x}: {error}")))
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        tracing::trace!("unmap {size:#x} bytes at {address:#x}");
        let (address, size) =
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) { (0, u64::MAX) } else { (address, size) };
        self.with_slot(|slot, _| slot.bus.memory.unmap(address, size));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with_slot(Slot::reset);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        first: u32,
        count: u32,
        triggers: Vec<File>,
    ) -> io::Result<()> {
        if index == VFIO_PCI_MSIX_IRQ_INDEX && flags & VFIO_IRQ_SET_ACTION_TRIGGER != 0 {
            // A count of zero disables all.
            let (first, count) = if count == 0 { (0, VECTORS.into()) } else { (first, count) };
            self.with_slot(|slot, _| slot.bus.interrupts.assign(first, count, triggers));
        }
        Ok(())
    }
}
