//! The uverbs ABI is that of the newest kernel's headers.

use std::fs;

use softefa_abi_tests::{Headers, latest_uapi};
use softefa_device_model::abi::{Access, QpState};
use softefa_fabric::topology::ibdev;
use softefa_verbs::abi::{
    efa_abi, ib_user_ioctl_cmds, ib_user_ioctl_verbs, ib_user_verbs, ib_verbs, magic, rdma_user_ioctl_cmds,
};

/// Each comes before those that include it, which would otherwise find Debian's older copy.
const INCLUDES: &str = "
#include <ib_user_verbs.h>
#include <ib_user_ioctl_cmds.h>
#include <ib_user_ioctl_verbs.h>
#include <rdma_user_ioctl_cmds.h>
#include <efa-abi.h>
#include <linux/magic.h>
";

#[test]
fn constants_and_structures_match_the_headers() {
    let mut headers = Headers::new(&[latest_uapi().join("rdma")], INCLUDES);
    let facts = [
        efa_abi::CONSTANTS,
        efa_abi::LAYOUTS,
        ib_user_ioctl_cmds::CONSTANTS,
        ib_user_ioctl_verbs::CONSTANTS,
        ib_user_ioctl_verbs::LAYOUTS,
        ib_user_verbs::CONSTANTS,
        ib_user_verbs::LAYOUTS,
        magic::CONSTANTS,
        rdma_user_ioctl_cmds::CONSTANTS,
        rdma_user_ioctl_cmds::LAYOUTS,
    ];
    for (expression, ours) in facts.concat() {
        // A field whose name is a keyword of Rust has a prefix.
        headers.value(&expression.replace("r#", ""), ours);
    }
    headers.value("IB_USER_VERBS_ABI_VERSION", ibdev::IB_USER_VERBS_ABI_VERSION);
    headers.value("EFA_UVERBS_ABI_VERSION", ibdev::EFA_UVERBS_ABI_VERSION);
    // The driver hands these flags to the card as they are.
    for (name, right) in Access::all().iter_names() {
        headers.value(&format!("IB_UVERBS_ACCESS_{name}"), right.bits());
    }
    headers.check();
}

/// Returns some enums of `ib_verbs.h`, since the whole of it compiles only inside the kernel.
fn kernel_enums(names: &[&str]) -> String {
    let header = fs::read_to_string(latest_uapi().join("../rdma/ib_verbs.h")).unwrap();
    let definition = |name: &&str| {
        let start = header.find(&format!("enum {name} {{")).unwrap_or_else(|| panic!("no enum {name}"));
        header[start..].split_inclusive("};").next().unwrap()
    };
    let genmask = "#define GENMASK(high, low) ((2ULL << (high)) - (1ULL << (low)))\n";
    [genmask].into_iter().chain(names.iter().map(definition)).collect()
}

#[test]
fn values_that_only_the_kernel_defines_match_its_enums() {
    let enums = kernel_enums(&[
        "ib_mtu",
        "ib_port_phys_state",
        "ib_port_speed",
        "ib_port_state",
        "ib_port_width",
        "ib_qp_attr_mask",
        "ib_qp_state",
    ]);
    let mut headers = Headers::new(&[latest_uapi().join("rdma")], &enums);
    for (expression, ours) in ib_verbs::CONSTANTS {
        headers.value(expression, ours);
    }
    for state in (0..).map_while(QpState::from_repr) {
        headers.value(&format!("IB_QPS_{state}"), state as u8);
    }
    headers.value("IB_PORT_ACTIVE", ibdev::IB_PORT_ACTIVE);
    headers.value("IB_PORT_PHYS_STATE_LINK_UP", ibdev::IB_PORT_PHYS_STATE_LINK_UP);
    headers.value("IB_WIDTH_4X", ibdev::IB_WIDTH_4X);
    headers.value("IB_WIDTH_8X", ibdev::IB_WIDTH_8X);
    headers.value("IB_WIDTH_12X", ibdev::IB_WIDTH_12X);
    headers.value("IB_SPEED_FDR10", ibdev::IB_SPEED_FDR10);
    headers.value("IB_SPEED_EDR", ibdev::IB_SPEED_EDR);
    headers.value("IB_SPEED_HDR", ibdev::IB_SPEED_HDR);
    headers.value("IB_SPEED_NDR", ibdev::IB_SPEED_NDR);
    headers.value("IB_SPEED_XDR", ibdev::IB_SPEED_XDR);
    headers.check();
}
