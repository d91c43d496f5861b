//! PCI configuration space: bytes, and a mask of the bits that software may change.

use az::{Az, SaturatingAs, WrappingAs};
use softefa_device_model::abi::admin::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::pci::{Bars, VECTORS};
use softefa_device_model::profile::{PcieLink, Profile};

use super::pci_regs::*;

pub const SIZE: usize = PCI_CFG_SPACE_EXP_SIZE;
pub const REGISTER_BAR_BYTES: u64 = 16 << 10;
/// This is an offset in the register BAR. QEMU emulates the table.
pub const MSIX_TABLE: u32 = 0x2000;
/// The pending-bit array is at this offset in the register BAR.
pub const MSIX_PBA: u32 = 0x3000;

// The two capabilities are at these offsets.
const MSIX: usize = 0x40;
const EXPRESS: usize = 0x50;
const EXPRESS_VERSION: u16 = 2;

#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    /// Returns the space as it is after a reset.
    pub fn new(profile: &Profile, link: PcieLink, bars: &Bars) -> Self {
        let mut space = Self { bytes: [0; SIZE], writable: [0; SIZE] };
        space.define_header(profile);
        space.define_bars(bars);
        space.define_msix();
        space.define_express(link);
        space
    }

    fn define_header(&mut self, profile: &Profile) {
        let commands = PCI_COMMAND_MEMORY
            | PCI_COMMAND_MASTER
            | PCI_COMMAND_PARITY
            | PCI_COMMAND_SERR
            | PCI_COMMAND_INTX_DISABLE;
        self.word(PCI_VENDOR_ID, Profile::PCI_VENDOR_ID, 0);
        self.word(PCI_DEVICE_ID, profile.pci_device_id, 0);
        self.word(PCI_COMMAND, 0, commands);
        self.word(PCI_STATUS, PCI_STATUS_CAP_LIST, 0);
        self.word(PCI_CLASS_DEVICE, PCI_CLASS_NETWORK_ETHERNET, 0);
        self.byte(PCI_CACHE_LINE_SIZE, 0, !0);
        self.word(PCI_SUBSYSTEM_VENDOR_ID, Profile::PCI_VENDOR_ID, 0);
        self.word(PCI_SUBSYSTEM_ID, profile.pci_device_id, 0);
        self.byte(PCI_CAPABILITY_LIST, MSIX.az(), 0);
        self.byte(PCI_INTERRUPT_LINE, 0, !0);
    }

    /// Software learns the size of a BAR from the address bits that it cannot set.
    fn define_bars(&mut self, bars: &Bars) {
        let bar = |index: u32| PCI_BASE_ADDRESS_0 + size_of::<u32>() * index as usize;
        let address_bits = |size: u64| !(size - 1).wrapping_as::<u32>();
        let ring_flags = PCI_BASE_ADDRESS_MEM_TYPE_64 | PCI_BASE_ADDRESS_MEM_PREFETCH;
        self.dword(bar(REGISTER_BAR), 0, address_bits(REGISTER_BAR_BYTES));
        self.dword(bar(RING_BAR), ring_flags, address_bits(bars.ring_bytes()));
        self.dword(bar(RING_BAR + 1), 0, !0);
        self.dword(bar(DOORBELL_BAR), 0, address_bits(bars.doorbell_bytes()));
    }

    fn define_msix(&mut self) {
        self.byte(MSIX + PCI_CAP_LIST_ID, PCI_CAP_ID_MSIX, 0);
        self.byte(MSIX + PCI_CAP_LIST_NEXT, EXPRESS.az(), 0);
        self.word(MSIX + PCI_MSIX_FLAGS, VECTORS - 1, PCI_MSIX_FLAGS_MASKALL | PCI_MSIX_FLAGS_ENABLE);
        self.dword(MSIX + PCI_MSIX_TABLE, MSIX_TABLE | REGISTER_BAR, 0);
        self.dword(MSIX + PCI_MSIX_PBA, MSIX_PBA | REGISTER_BAR, 0);
    }

    fn define_express(&mut self, link: PcieLink) {
        let control = PCI_EXP_DEVCTL_RELAX_EN | PCI_EXP_DEVCTL_NOSNOOP_EN | PCI_EXP_DEVCTL_READRQ_512B;
        // The link's capabilities and its status have the width and the speed in the same bits.
        let width_and_speed = u16::from(link.lanes) << PCI_EXP_LNKSTA_NLW_SHIFT | u16::from(link.generation);
        let supported_speeds = (0..link.generation).map(|older| PCI_EXP_LNKCAP2_SLS_2_5GB << older).sum();
        self.byte(EXPRESS + PCI_CAP_LIST_ID, PCI_CAP_ID_EXP, 0);
        // The type of port stays zero, which is an endpoint.
        self.word(EXPRESS + PCI_EXP_FLAGS, EXPRESS_VERSION, 0);
        self.dword(EXPRESS + PCI_EXP_DEVCAP, PCI_EXP_DEVCAP_FLR, 0);
        self.word(EXPRESS + PCI_EXP_DEVCTL, control, !PCI_EXP_DEVCTL_BCR_FLR);
        self.dword(EXPRESS + PCI_EXP_LNKCAP, width_and_speed.into(), 0);
        self.byte(EXPRESS + PCI_EXP_LNKCTL, 0, !0);
        self.word(EXPRESS + PCI_EXP_LNKSTA, width_and_speed, 0);
        self.dword(EXPRESS + PCI_EXP_LNKCAP2, supported_speeds, 0);
    }

    fn byte(&mut self, offset: usize, value: u8, writable: u8) {
        self.define(offset, [value], [writable]);
    }

    fn word(&mut self, offset: usize, value: u16, writable: u16) {
        self.define(offset, value.to_le_bytes(), writable.to_le_bytes());
    }

    fn dword(&mut self, offset: usize, value: u32, writable: u32) {
        self.define(offset, value.to_le_bytes(), writable.to_le_bytes());
    }

    fn define<const N: usize>(&mut self, offset: usize, value: [u8; N], writable: [u8; N]) {
        self.bytes[offset..][..N].copy_from_slice(&value);
        self.writable[offset..][..N].copy_from_slice(&writable);
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) {
        for (to, from) in into.iter_mut().zip(self.bytes.iter().skip(offset.saturating_as())) {
            *to = *from;
        }
    }

    /// Says whether the write starts a function-level reset.
    #[must_use]
    pub fn write(&mut self, offset: u64, data: &[u8]) -> bool {
        let mut resets = false;
        for (at, &byte) in (offset.saturating_as()..SIZE).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            // The bit is in the register's high byte.
            resets |=
                at == EXPRESS + PCI_EXP_DEVCTL + 1 && u16::from(byte) << 8 & PCI_EXP_DEVCTL_BCR_FLR != 0;
        }
        resets
    }

    pub fn is_bus_master(&self) -> bool {
        u16::from(self.bytes[PCI_COMMAND]) & PCI_COMMAND_MASTER != 0
    }
}

#[cfg(test)]
mod tests {
    use softefa_device_model::pci::PciDevice;

    use super::*;

    #[test]
    fn the_link_has_the_speed_and_width_of_the_instance_type() {
        let device = PciDevice::new(Default::default(), 0, Default::default(), Default::default());
        for (generation, lanes, link, speeds) in
            [(4, 16, 0x104, 0x1e), (5, 8, 0x85, 0x3e), (1, 32, 0x201, 0x02)]
        {
            let space = ConfigSpace::new(&Profile::default(), PcieLink { generation, lanes }, device.bars());
            let read = |register: usize| {
                let mut bytes = [0; 2];
                space.read((EXPRESS + register) as u64, &mut bytes);
                u16::from_le_bytes(bytes)
            };
            assert_eq!([PCI_EXP_LNKCAP, PCI_EXP_LNKSTA, PCI_EXP_LNKCAP2].map(read), [link, link, speeds]);
        }
    }
}
