//! The registers of `linux/pci_regs.h` that a node's `config` files show.

// These are offsets in the header of the configuration space, and its size.
pub const PCI_CFG_SPACE_SIZE: usize = 256;
pub const PCI_VENDOR_ID: usize = 0x00;
pub const PCI_DEVICE_ID: usize = 0x02;
pub const PCI_COMMAND: usize = 0x04;
pub const PCI_STATUS: usize = 0x06;
pub const PCI_CLASS_REVISION: usize = 0x08;
pub const PCI_HEADER_TYPE: usize = 0x0e;
pub const PCI_PRIMARY_BUS: usize = 0x18;
pub const PCI_SECONDARY_BUS: usize = 0x19;
pub const PCI_SUBORDINATE_BUS: usize = 0x1a;
pub const PCI_SUBSYSTEM_VENDOR_ID: usize = 0x2c;
pub const PCI_SUBSYSTEM_ID: usize = 0x2e;
pub const PCI_CAPABILITY_LIST: usize = 0x34;

// These are bits of the command and status registers.
pub const PCI_COMMAND_MEMORY: u16 = 0x2;
pub const PCI_COMMAND_MASTER: u16 = 0x4;
pub const PCI_STATUS_CAP_LIST: u16 = 0x10;

// These make up the header type.
pub const PCI_HEADER_TYPE_BRIDGE: u8 = 1;
pub const PCI_HEADER_TYPE_MFD: u8 = 0x80;

// These are offsets in the PCI Express capability.
pub const PCI_CAP_LIST_ID: usize = 0;
pub const PCI_EXP_FLAGS: usize = 0x02;
pub const PCI_EXP_LNKCAP: usize = 0x0c;
pub const PCI_EXP_LNKSTA: usize = 0x12;

// These are values in the PCI Express capability.
pub const PCI_CAP_ID_EXP: u8 = 0x10;
pub const PCI_EXP_TYPE_ENDPOINT: u8 = 0;
pub const PCI_EXP_TYPE_ROOT_PORT: u8 = 4;
pub const PCI_EXP_TYPE_UPSTREAM: u8 = 5;
pub const PCI_EXP_TYPE_DOWNSTREAM: u8 = 6;
pub const PCI_EXP_LNKSTA_NLW_SHIFT: u8 = 4;
