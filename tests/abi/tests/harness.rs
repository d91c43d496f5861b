//! The comparison can fail.

use softefa_abi_tests::{Headers, latest_uapi, layout};

#[repr(C)]
struct Swapped {
    nla_type: u16,
    length: u16,
}

#[test]
fn a_field_in_the_wrong_place_is_named() {
    let mut headers = Headers::new(&[latest_uapi().join("rdma")], "#include <linux/netlink.h>");
    layout!(headers, Swapped, "struct nlattr", [nla_type, length = "nla_len"]);
    assert!(headers.compile().unwrap_err().contains("offsetof(struct nlattr, nla_len) is 2 in softefa"));
}
