//! The RDMA netlink ABI is that of the newest kernel's headers.

use softefa_abi_tests::{Headers, latest_uapi};
use softefa_fabric::topology::ibdev;
use softefa_verbs::abi::{netlink, rdma_netlink};

#[test]
fn constants_and_structures_match_the_headers() {
    let includes = "#include <linux/netlink.h>\n#include <rdma_netlink.h>";
    let mut headers = Headers::new(&[latest_uapi().join("rdma")], includes);
    for (expression, ours) in [netlink::CONSTANTS, netlink::LAYOUTS, rdma_netlink::CONSTANTS].concat() {
        headers.value(expression, ours);
    }
    headers.value("RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, 0)", rdma_netlink::NLDEV_TYPE_BASE);
    headers.value("RDMA_NODE_UNSPECIFIED", ibdev::RDMA_NODE_UNSPECIFIED);
    headers.check();
}
