//! Holds what `softefa doctor` passes to libefa and libfabric against their headers.

#[path = "../../../src/commands/doctor/abi.rs"]
mod abi;

use softefa_abi_tests::{Headers, fields};

#[test]
fn the_libraries_agree() {
    let mut headers =
        Headers::new(&["conda/include"], "#include <infiniband/efadv.h>\n#include <rdma/fabric.h>");
    headers.value("EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE", abi::EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
    headers.value(
        "EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV",
        abi::EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV,
    );
    headers.value("FI_VERSION(2, 1)", abi::fi_version(2, 1));
    fields!(
        headers,
        abi::EfadvDeviceAttr,
        "struct efadv_device_attr",
        [
            comp_mask,
            max_sq_wr,
            max_rq_wr,
            max_sq_sge,
            max_rq_sge,
            inline_buf_size,
            inline_buf_size_ex,
            device_caps,
            max_rdma_size
        ]
    );
    headers.check();
}
