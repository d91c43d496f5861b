//! PCI configuration space: bytes, and a mask of the bits that software may change.

use softefa_device_model::abi::admin::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::pci::{Bars, VECTORS};
use softefa_device_model::profile::Profile;

pub const SIZE: usize = 4096;
pub const REGISTER_BAR_BYTES: u64 = 16 << 10;
/// In the register BAR. QEMU emulates the table.
pub const MSIX_TABLE: u32 = 0x2000;
pub const MSIX_PENDING: u32 = 0x3000;

const COMMAND: usize = 0x04;
const COMMAND_MEMORY: u32 = 1 << 1;
const COMMAND_BUS_MASTER: u32 = 1 << 2;
const BAR_64_BIT_PREFETCHABLE: u32 = 0b1100;

const MSIX: usize = 0x40;
const EXPRESS: usize = 0x50;
const DEVICE_CONTROL: usize = EXPRESS + 8;
const CAN_RESET: u32 = 1 << 28;
const START_RESET: u16 = 1 << 15;
/// 16 lanes of 16 GT/s.
const LINK: u32 = 16 << 4 | 4;

pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    pub fn new(profile: &Profile, bars: &Bars) -> Self {
        let id = u32::from(profile.pci_device_id) << 16 | u32::from(Profile::PCI_VENDOR_ID);
        let bar = |index: u32| 0x10 + 4 * index as usize;
        let address_bits = |size: u64| !(size as u32 - 1);
        // Offset, value at reset, and writable bits.
        let words = [
            (0x00, id, 0),
            // The status says that there are capabilities.
            (COMMAND, 1 << 20, COMMAND_MEMORY | COMMAND_BUS_MASTER | 0x540),
            // An Ethernet controller, revision 0.
            (0x08, 0x0200_0000, 0),
            (0x0c, 0, 0xff),
            (bar(REGISTER_BAR), 0, address_bits(REGISTER_BAR_BYTES)),
            (bar(RING_BAR), BAR_64_BIT_PREFETCHABLE, address_bits(bars.ring_bytes())),
            (bar(RING_BAR + 1), 0, !0),
            (bar(DOORBELL_BAR), 0, address_bits(bars.doorbell_bytes())),
            (0x2c, id, 0),
            (0x34, MSIX as u32, 0),
            (0x3c, 0, 0xff),
            (MSIX, u32::from(VECTORS - 1) << 16 | (EXPRESS as u32) << 8 | 0x11, 0b11 << 30),
            (MSIX + 4, MSIX_TABLE | REGISTER_BAR, 0),
            (MSIX + 8, MSIX_PENDING | REGISTER_BAR, 0),
            // An endpoint, version 2.
            (EXPRESS, 2 << 16 | 0x10, 0),
            (EXPRESS + 4, CAN_RESET, 0),
            (DEVICE_CONTROL, 0x2810, u32::from(!START_RESET)),
            (EXPRESS + 12, LINK, 0),
            (EXPRESS + 16, LINK << 16, 0xff),
        ];
        let mut space = Self { bytes: [0; SIZE], writable: [0; SIZE] };
        for (offset, value, writable) in words {
            space.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
            space.writable[offset..][..4].copy_from_slice(&writable.to_le_bytes());
        }
        space
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) {
        into.iter_mut().zip(self.bytes.iter().skip(offset as usize)).for_each(|(to, from)| *to = *from);
    }

    /// Says whether the write starts a function-level reset.
    #[must_use]
    pub fn write(&mut self, offset: u64, data: &[u8]) -> bool {
        let mut resets = false;
        for (at, &byte) in (offset as usize..SIZE).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            resets |= at == DEVICE_CONTROL + 1 && u16::from(byte) << 8 & START_RESET != 0;
        }
        resets
    }

    pub fn is_bus_master(&self) -> bool {
        u32::from(self.bytes[COMMAND]) & COMMAND_BUS_MASTER != 0
    }
}
