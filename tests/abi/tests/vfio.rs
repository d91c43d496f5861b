//! The card that a guest sees, against Linux's headers for PCI and VFIO.
//!
//! The server defines no structure or flag of VFIO or vfio-user. It takes them from rust-vmm's crates.

#[path = "../../../qemu/src/server/pci_regs.rs"]
mod pci_regs;

use softefa_abi_tests::{Headers, latest_uapi};
use softefa_device_model::abi::admin::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};

#[test]
fn configuration_space_has_linuxs_registers_and_bits() {
    let pci_ids = latest_uapi().join("../linux/pci_ids.h");
    let preamble = format!("#include <pci_regs.h>\n#include {pci_ids:?}");
    let mut headers = Headers::new(&[latest_uapi().join("linux")], &preamble);
    macro_rules! same_name {
        ($($name:ident),* $(,)?) => { $(headers.value(stringify!($name), pci_regs::$name);)* };
    }
    same_name!(
        PCI_CFG_SPACE_EXP_SIZE,
        PCI_VENDOR_ID,
        PCI_DEVICE_ID,
        PCI_COMMAND,
        PCI_COMMAND_MEMORY,
        PCI_COMMAND_MASTER,
        PCI_COMMAND_PARITY,
        PCI_COMMAND_SERR,
        PCI_COMMAND_INTX_DISABLE,
        PCI_STATUS,
        PCI_STATUS_CAP_LIST,
        PCI_CLASS_DEVICE,
        PCI_CLASS_NETWORK_ETHERNET,
        PCI_CACHE_LINE_SIZE,
        PCI_BASE_ADDRESS_0,
        PCI_BASE_ADDRESS_MEM_TYPE_64,
        PCI_BASE_ADDRESS_MEM_PREFETCH,
        PCI_SUBSYSTEM_VENDOR_ID,
        PCI_SUBSYSTEM_ID,
        PCI_CAPABILITY_LIST,
        PCI_INTERRUPT_LINE,
        PCI_CAP_LIST_ID,
        PCI_CAP_LIST_NEXT,
        PCI_CAP_ID_MSIX,
        PCI_MSIX_FLAGS,
        PCI_MSIX_FLAGS_MASKALL,
        PCI_MSIX_FLAGS_ENABLE,
        PCI_MSIX_TABLE,
        PCI_MSIX_PBA,
        PCI_CAP_ID_EXP,
        PCI_EXP_FLAGS,
        PCI_EXP_DEVCAP,
        PCI_EXP_DEVCAP_FLR,
        PCI_EXP_DEVCTL,
        PCI_EXP_DEVCTL_RELAX_EN,
        PCI_EXP_DEVCTL_NOSNOOP_EN,
        PCI_EXP_DEVCTL_READRQ_512B,
        PCI_EXP_DEVCTL_BCR_FLR,
        PCI_EXP_LNKCAP,
        PCI_EXP_LNKCTL,
        PCI_EXP_LNKSTA,
        PCI_EXP_LNKSTA_NLW_SHIFT,
        PCI_EXP_LNKCAP2,
        PCI_EXP_LNKCAP2_SLS_2_5GB
    );
    headers.check();
}

#[test]
fn the_number_of_a_bar_is_the_index_of_its_region() {
    let mut headers = Headers::new(&[] as &[&str], "#include <linux/vfio.h>");
    for bar in [REGISTER_BAR, RING_BAR, DOORBELL_BAR] {
        headers.value(&format!("VFIO_PCI_BAR{bar}_REGION_INDEX"), bar);
    }
    headers.check();
}
