//! What the driver needs from the machine: the function's regions, DMA memory and interrupts.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use az::Az;
use rustix::fs::MemfdFlags;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The card sees the driver's memory here. It is above 4 GiB, so that both halves of an address count.
pub const DMA_BASE: u64 = 0x2_0000_0000;
pub const DMA_BYTES: u64 = 1 << 20;
pub const PAGE: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A way to a PCI function. Regions are numbered as in VFIO.
pub trait Backing {
    fn read(&self, region: u32, offset: u64, into: &mut [u8]);
    fn write(&self, region: u32, offset: u64, data: &[u8]);
    /// Lets the function reach the whole file at `address`.
    fn share(&mut self, memory: &File, address: u64) -> Result<()>;
    /// Connects one trigger to each MSI-X vector.
    fn connect_interrupts(&mut self, triggers: &[EventFd]) -> Result<()>;
}

pub struct Platform {
    pub function: Box<dyn Backing>,
    memory: File,
    allocated: Cell<u64>,
    interrupts: [EventFd; 2],
}

impl Platform {
    pub fn new(mut function: Box<dyn Backing>) -> Result<Self> {
        let memory = File::from(rustix::fs::memfd_create("dma", MemfdFlags::CLOEXEC)?);
        memory.set_len(DMA_BYTES)?;
        function.share(&memory, DMA_BASE)?;
        let interrupts = [EventFd::new(EFD_NONBLOCK)?, EventFd::new(EFD_NONBLOCK)?];
        function.connect_interrupts(&interrupts)?;
        Ok(Self { function, memory, allocated: Cell::new(0), interrupts })
    }

    /// Returns the address of a page of zeros.
    pub fn page(&self) -> u64 {
        let address = DMA_BASE + self.allocated.replace(self.allocated.get() + PAGE);
        assert!(address < DMA_BASE + DMA_BYTES, "out of DMA memory");
        self.store(address, vec![0u8; PAGE.az()].as_slice());
        address
    }

    /// Frees all pages, which is safe only once the card has been reset.
    pub(crate) fn free_all_pages(&self) {
        self.allocated.set(0);
    }

    pub fn store(&self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.memory.write_all_at(value.as_bytes(), address - DMA_BASE).expect("it is within the memory");
    }

    pub fn load<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.memory.read_exact_at(value.as_mut_bytes(), address - DMA_BASE).expect("it is within the memory");
        value
    }

    /// Waits for the card to write an entry. The mark comes last, so the rest is read after it.
    pub fn await_entry<T: FromBytes + IntoBytes>(
        &self,
        what: &str,
        address: u64,
        is_marked: impl Fn(T) -> bool,
    ) -> Result<T> {
        wait_until(what, || is_marked(self.load(address))).map(|()| self.load(address))
    }

    pub fn await_interrupt(&self, vector: u8) -> Result<()> {
        wait_until("interrupt", || self.interrupts[usize::from(vector)].read().is_ok())
    }
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        ensure!(started.elapsed() < TIMEOUT, "no {what} came");
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}
