//! The PCI registers in a node's sysfs are where `linux/pci_regs.h` says.

#[path = "../../../hub/src/sysfs/pci_regs.rs"]
mod pci_regs;

use softefa_abi_tests::Headers;

/// A constant that is left out here is dead code, so the lints notice it.
macro_rules! values {
    ($headers:expr, $($name:ident),*) => { $($headers.value(stringify!($name), pci_regs::$name);)* };
}

#[test]
fn the_registers_match_the_header() {
    let mut headers = Headers::new(&["debian13/usr/include"], "#include <linux/pci_regs.h>");
    values!(
        headers,
        PCI_CFG_SPACE_SIZE,
        PCI_VENDOR_ID,
        PCI_DEVICE_ID,
        PCI_COMMAND,
        PCI_STATUS,
        PCI_CLASS_REVISION,
        PCI_HEADER_TYPE,
        PCI_PRIMARY_BUS,
        PCI_SECONDARY_BUS,
        PCI_SUBORDINATE_BUS,
        PCI_SUBSYSTEM_VENDOR_ID,
        PCI_SUBSYSTEM_ID,
        PCI_CAPABILITY_LIST,
        PCI_COMMAND_MEMORY,
        PCI_COMMAND_MASTER,
        PCI_STATUS_CAP_LIST,
        PCI_HEADER_TYPE_BRIDGE,
        PCI_HEADER_TYPE_MFD,
        PCI_CAP_LIST_ID,
        PCI_EXP_FLAGS,
        PCI_EXP_LNKCAP,
        PCI_EXP_LNKSTA,
        PCI_CAP_ID_EXP,
        PCI_EXP_TYPE_ENDPOINT,
        PCI_EXP_TYPE_ROOT_PORT,
        PCI_EXP_TYPE_UPSTREAM,
        PCI_EXP_TYPE_DOWNSTREAM,
        PCI_EXP_LNKSTA_NLW_SHIFT
    );
    headers.check();
}
