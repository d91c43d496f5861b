//! One card's vfio-user socket.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use az::Az;
use parking_lot::Mutex;
use softefa_device_model::abi::admin::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::pci::VECTORS;
use softefa_fabric::port::HubAllocator;
use softefa_os::panic::catch_from;
use softefa_os::stderr::say;
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion, SparseArea};

use super::card::GuestCard;
use super::cards::GuestCards;
use super::config_space;
use super::memory::CardMemory;

/// Serves one QEMU after another. The card is reset after each.
pub fn serve(listener: UnixListener, guest: &Mutex<GuestCards>, index: usize) {
    let regions =
        (0..=VFIO_PCI_CONFIG_REGION_INDEX).map(|number| region(&guest.lock().cards[index], number)).collect();
    let span = guest.lock().cards[index].span.clone();
    let _span = span.enter();
    let server = vfio_user::Server::from_owned_fd(listener.into(), true, interrupts(), regions);
    let mut connection = Connection { guest, index };
    while !guest.lock().stopping {
        // The crate panics at a malformed greeting.
        if let Some(Err(error)) = catch_from("vfio_user", || server.run(&mut connection)) {
            tracing::debug!("the connection ended: {error}");
            std::thread::sleep(Duration::from_millis(10));
        }
        connection.with_card(|card, allocator| {
            card.reset(allocator);
            card.bus.memory.unmap(0, u64::MAX);
            card.bus.interrupts = Default::default();
        });
    }
}

/// Describes a VFIO region. QEMU maps its shared part into the guest, and traps accesses to the rest.
fn region(card: &GuestCard, index: u32) -> ServerRegion {
    let CardMemory { rings, doorbells, .. } = &card.bus.memory;
    let (size, shared) = match index {
        REGISTER_BAR => (config_space::REGISTER_BAR_BYTES, None),
        RING_BAR => (rings.size(), Some((rings, rings.size()))),
        DOORBELL_BAR => (doorbells.size(), Some((doorbells, card.device.bars().shared_doorbell_bytes()))),
        VFIO_PCI_CONFIG_REGION_INDEX => (config_space::SIZE as u64, None),
        _ => (0, None),
    };
    let flags = if size > 0 { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE } else { 0 };
    let flags = flags | shared.map_or(0, |_| VFIO_REGION_INFO_FLAG_MMAP);
    ServerRegion {
        region_info: vfio_region_info {
            argsz: size_of::<vfio_region_info>().az(),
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
    guest: &'a Mutex<GuestCards>,
    index: usize,
}

impl Connection<'_> {
    fn with_card<T>(&self, work: impl FnOnce(&mut GuestCard, &mut HubAllocator) -> T) -> T {
        let GuestCards { port, cards, .. } = &mut *self.guest.lock();
        work(&mut cards[self.index], &mut port.allocator(self.index))
    }
}

/// As on a bus, no access fails.
impl ServerBackend for Connection<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with_card(|card, _| card.read(region, offset, data));
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        self.with_card(|card, allocator| card.write(allocator, region, offset, data));
        // One step here executes the usual lone command at once. The poller takes any others.
        let mut guest = self.guest.lock();
        if guest.step() {
            guest.port.waker().wake();
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        tracing::trace!("map {size:#x} bytes at {address:#x}, {flags:?}");
        // ROM and other devices' registers come without a descriptor, and stay out of reach.
        let Some(file) = file else { return Ok(()) };
        self.with_card(|card, _| card.bus.memory.map(address, size, &file, offset, flags))
            .inspect_err(|error| say(format_args!("cannot map the guest's memory at {address:#x}: {error}")))
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        tracing::trace!("unmap {size:#x} bytes at {address:#x}");
        let (address, size) =
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) { (0, u64::MAX) } else { (address, size) };
        self.with_card(|card, _| {
            if card.surroundings.has_iommu && card.bus.memory.is_bus_master {
                card.device.note_unmapping(address, size);
            }
            card.bus.memory.unmap(address, size)
        });
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with_card(GuestCard::reset);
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
            self.with_card(|card, _| card.bus.interrupts.assign(first, count, triggers));
        }
        Ok(())
    }
}
