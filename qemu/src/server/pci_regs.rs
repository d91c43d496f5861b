//! The registers and bits of PCI configuration space, under their names in `linux/pci_regs.h`.
//!
//! The class is from `linux/pci_ids.h`.

pub const PCI_CFG_SPACE_EXP_SIZE: usize = 4096;

pub const PCI_VENDOR_ID: usize = 0x00;
pub const PCI_DEVICE_ID: usize = 0x02;
pub const PCI_COMMAND: usize = 0x04;
pub const PCI_COMMAND_MEMORY: u16 = 0x002;
pub const PCI_COMMAND_MASTER: u16 = 0x004;
pub const PCI_COMMAND_PARITY: u16 = 0x040;
pub const PCI_COMMAND_SERR: u16 = 0x100;
pub const PCI_COMMAND_INTX_DISABLE: u16 = 0x400;
pub const PCI_STATUS: usize = 0x06;
pub const PCI_STATUS_CAP_LIST: u16 = 0x10;
pub const PCI_CLASS_DEVICE: usize = 0x0a;
pub const PCI_CLASS_NETWORK_ETHERNET: u16 = 0x0200;
pub const PCI_CACHE_LINE_SIZE: usize = 0x0c;
pub const PCI_BASE_ADDRESS_0: usize = 0x10;
pub const PCI_BASE_ADDRESS_MEM_TYPE_64: u32 = 0x04;
pub const PCI_BASE_ADDRESS_MEM_PREFETCH: u32 = 0x08;
pub const PCI_SUBSYSTEM_VENDOR_ID: usize = 0x2c;
pub const PCI_SUBSYSTEM_ID: usize = 0x2e;
pub const PCI_CAPABILITY_LIST: usize = 0x34;
pub const PCI_INTERRUPT_LINE: usize = 0x3c;

// The offsets from here on are relative to a capability.
pub const PCI_CAP_LIST_ID: usize = 0;
pub const PCI_CAP_LIST_NEXT: usize = 1;

pub const PCI_CAP_ID_MSIX: u8 = 0x11;
pub const PCI_MSIX_FLAGS: usize = 2;
pub const PCI_MSIX_FLAGS_MASKALL: u16 = 0x4000;
pub const PCI_MSIX_FLAGS_ENABLE: u16 = 0x8000;
pub const PCI_MSIX_TABLE: usize = 4;
pub const PCI_MSIX_PBA: usize = 8;

pub const PCI_CAP_ID_EXP: u8 = 0x10;
pub const PCI_EXP_FLAGS: usize = 0x02;
pub const PCI_EXP_DEVCAP: usize = 0x04;
pub const PCI_EXP_DEVCAP_FLR: u32 = 0x1000_0000;
pub const PCI_EXP_DEVCTL: usize = 0x08;
pub const PCI_EXP_DEVCTL_RELAX_EN: u16 = 0x0010;
pub const PCI_EXP_DEVCTL_NOSNOOP_EN: u16 = 0x0800;
pub const PCI_EXP_DEVCTL_READRQ_512B: u16 = 0x2000;
pub const PCI_EXP_DEVCTL_BCR_FLR: u16 = 0x8000;
pub const PCI_EXP_LNKCAP: usize = 0x0c;
pub const PCI_EXP_LNKCTL: usize = 0x10;
pub const PCI_EXP_LNKSTA: usize = 0x12;
pub const PCI_EXP_LNKSTA_NLW_SHIFT: u32 = 4;
pub const PCI_EXP_LNKCAP2: usize = 0x2c;
pub const PCI_EXP_LNKCAP2_SLS_2_5GB: u32 = 0x02;
