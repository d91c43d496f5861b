//! Holds the shim's view of libfabric's objects and tables against libfabric's headers.

#[path = "../../../rdma-core-shim/src/abi/libfabric.rs"]
mod abi;

use abi::*;
use softefa_abi_tests::{Headers, fields, layout, stack};

const INCLUDES: &str =
    "#include <rdma/fi_rma.h>\n#include <rdma/fi_tagged.h>\n#include <rdma/providers/fi_prov.h>";

/// Requires the header itself, because the compiler would fall back to that of Debian 13.
fn check(include_directory: &str) {
    let header = stack::directory().join(include_directory).join("rdma/fabric.h");
    assert!(header.exists(), "{} is missing; run `make setup`", header.display());
    let mut headers = Headers::new(&[include_directory], INCLUDES);
    headers.value("FI_CLASS_CQ", FI_CLASS_CQ);
    headers.value("FI_CLASS_CNTR", FI_CLASS_CNTR);
    headers.value("FI_ENABLE", FI_ENABLE);
    headers.value("FI_VERSION(2, 3)", version(2, 3));
    fields!(headers, FiProvider, "struct fi_provider", [version, fi_version, context, name, getinfo, fabric]);
    layout!(headers, Fid, "struct fid", [fclass, context, ops]);
    fields!(headers, FidFabric, "struct fid_fabric", [fid, ops]);
    fields!(headers, FidDomain, "struct fid_domain", [fid, ops]);
    fields!(headers, FidCq, "struct fid_cq", [fid, ops]);
    fields!(headers, FidCntr, "struct fid_cntr", [fid, ops]);
    fields!(headers, FidEp, "struct fid_ep", [fid, ops, cm, msg, rma, tagged]);
    fields!(headers, FiOps, "struct fi_ops", [size, close, bind, control]);
    fields!(
        headers,
        FiOpsFabric,
        "struct fi_ops_fabric",
        [size, domain, passive_ep, eq_open, wait_open, trywait, domain2]
    );
    fields!(
        headers,
        FiOpsDomain,
        "struct fi_ops_domain",
        [
            size,
            av_open,
            cq_open,
            endpoint,
            scalable_ep,
            cntr_open,
            poll_open,
            stx_ctx,
            srx_ctx,
            query_atomic,
            query_collective,
            endpoint2
        ]
    );
    fields!(
        headers,
        FiOpsMsg,
        "struct fi_ops_msg",
        [size, recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata]
    );
    fields!(
        headers,
        FiOpsMsg,
        "struct fi_ops_tagged",
        [size, recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata]
    );
    fields!(
        headers,
        FiOpsRma,
        "struct fi_ops_rma",
        [size, read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata]
    );
    fields!(headers, FiOpsCq, "struct fi_ops_cq", [size, read, readfrom, readerr, sread, sreadfrom]);
    fields!(headers, FiOpsCntr, "struct fi_ops_cntr", [size, read, readerr, add, set, wait]);
    headers.check();
}

#[test]
fn the_tables_are_those_of_debian_13() {
    check("debian13/usr/include");
}
