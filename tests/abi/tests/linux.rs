//! Holds the few constants of Linux and Valgrind that `libc` lacks against their headers.

#[path = "../../../verbs/src/memory/abi.rs"]
mod memory;
#[path = "../../../os/src/abi.rs"]
mod os;

use softefa_abi_tests::{Headers, fields};

#[test]
fn the_kernel_agrees() {
    let preamble = "#include <linux/fs.h>\n#include <linux/mempolicy.h>\n#include <netinet/tcp.h>";
    let mut headers = Headers::new(&["debian13/usr/include"], preamble);
    headers.value("TCP_LISTEN", os::TCP_LISTEN);
    headers.value("MPOL_F_ADDR", memory::MPOL_F_ADDR);
    headers.value("PROCMAP_QUERY", memory::PROCMAP_QUERY);
    headers.value("PROCMAP_QUERY_VMA_READABLE", memory::PROCMAP_QUERY_VMA_READABLE);
    headers.value("PROCMAP_QUERY_VMA_WRITABLE", memory::PROCMAP_QUERY_VMA_WRITABLE);
    headers.value("PROCMAP_QUERY_VMA_SHARED", memory::PROCMAP_QUERY_VMA_SHARED);
    fields!(
        headers,
        memory::ProcmapQuery,
        "struct procmap_query",
        [
            size,
            query_flags,
            query_addr,
            vma_start,
            vma_end,
            vma_flags,
            vma_page_size,
            vma_offset,
            inode,
            dev_major,
            dev_minor
        ]
    );
    headers.check();
}

#[test]
fn valgrind_agrees() {
    let mut headers = Headers::new(&["/usr/include/valgrind"], "#include <memcheck.h>");
    headers.value("VG_USERREQ__RUNNING_ON_VALGRIND", os::RUNNING_ON_VALGRIND);
    headers.value("VG_USERREQ__MAKE_MEM_DEFINED_IF_ADDRESSABLE", os::MAKE_MEM_DEFINED_IF_ADDRESSABLE);
    headers.check();
}
