//! Explains the SRD QPs that libefa refuses without asking the kernel.
//!
//! Programs call `efadv_*` by name and through no table, so these symbols are interposed. That misses a
//! libefa that is linked statically or looked up with `dlsym` on its own handle, which loses only the
//! explanation.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{MaybeUninit, transmute};

use softefa_verbs::memory::read_from_program;
use softefa_verbs::process::{self, QpRequest, has_refused};

use crate::abi::libibverbs::*;
use crate::descriptors::card_of;
use crate::ffi::{errno, ffi_guard, set_errno};

/// Both functions have at most four integer arguments, and return a QP.
type CreateQp = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> usize;

/// Finds the definition that ours hides. `RTLD_NEXT` misses a libefa that was loaded privately, as Python and
/// Open MPI load theirs, and so the library that serves the context comes first.
///
/// # Safety
///
/// `context` is a live context.
unsafe fn hidden(name: &CStr, context: usize) -> Option<CreateQp> {
    // SAFETY: every context is the end of a `verbs_context`, in which its provider has set this operation.
    let operation =
        unsafe { *(context.wrapping_add_signed(verbs_context::QUERY_DEVICE_EX) as *const *const c_void) };
    let mut provider = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in `provider` if it succeeds, and nothing new is loaded. The context keeps its
    // provider loaded, and the signature is that in `efadv.h`.
    unsafe {
        let mut function = std::ptr::null_mut();
        if libc::dladdr(operation, provider.as_mut_ptr()) != 0 {
            let handle = libc::dlopen(provider.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !handle.is_null() {
                function = libc::dlsym(handle, name.as_ptr());
                libc::dlclose(handle);
            }
        }
        if function.is_null() {
            function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        }
        transmute::<*mut c_void, Option<CreateQp>>(function)
    }
}

/// # Safety
///
/// `context` is a live context, and `arguments` are the caller's own for the function `name`.
unsafe fn create_qp(
    name: &CStr,
    context: usize,
    [a, b, c, d]: [usize; 4],
    read_request: impl FnOnce() -> Option<QpRequest>,
) -> usize {
    // SAFETY: the caller promises a context.
    let Some(function) = ffi_guard(|| unsafe { hidden(name, context) }) else {
        // libefa says the same of a device that is not its own.
        set_errno(libc::EOPNOTSUPP);
        return 0;
    };
    // Asking clears any earlier refusal.
    has_refused();
    // SAFETY: the arguments are the caller's own.
    let qp = unsafe { function(a, b, c, d) };
    if qp == 0 && !has_refused() {
        let errno = errno();
        // SAFETY: the caller promises a context.
        let fd = unsafe { *((context + ibv_context::CMD_FD) as *const c_int) };
        ffi_guard(|| {
            if let Some(card) = card_of(fd)
                && let Some(request) = read_request()
            {
                process::qp_refused_by_library(card, &request, errno);
            }
        });
    }
    qp
}

fn address(structure: usize, offset: usize) -> u64 {
    structure.wrapping_add(offset) as u64
}

fn read_plain_request(attributes: usize) -> Option<QpRequest> {
    let capacity = read_from_program(address(attributes, ibv_qp_init_attr::CAP)).ok()?;
    Some(QpRequest { capacity, ..QpRequest::default() })
}

fn read_extended_request(attributes: usize, efa_attributes: usize, efa_length: usize) -> Option<QpRequest> {
    const WRITES: u64 = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    const KNOWN: u64 = WRITES | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let mask: u32 = read_from_program(address(attributes, ibv_qp_init_attr_ex::COMP_MASK)).ok()?;
    let (mut operations, mut flags) = (0u64, 0u16);
    if mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
        operations = read_from_program(address(attributes, ibv_qp_init_attr_ex::SEND_OPS_FLAGS)).ok()?;
    }
    if efa_length >= efadv_qp_init_attr::FLAGS + size_of_val(&flags) {
        flags = read_from_program(address(efa_attributes, efadv_qp_init_attr::FLAGS)).ok()?;
    }
    Some(QpRequest {
        rdma_read: operations & IBV_QP_EX_WITH_RDMA_READ != 0,
        rdma_write: operations & WRITES != 0,
        unsolicited_write_recv: flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV != 0,
        other_operations: operations & !KNOWN != 0,
        ..read_plain_request(attributes)?
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn efadv_create_qp_ex(
    context: usize,
    attributes: usize,
    efa_attributes: usize,
    efa_length: u32,
) -> usize {
    let arguments @ [.., efa_length] = [context, attributes, efa_attributes, efa_length as usize];
    let read_request = || read_extended_request(attributes, efa_attributes, efa_length);
    // SAFETY: the arguments are the caller's own.
    unsafe { create_qp(c"efadv_create_qp_ex", context, arguments, read_request) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn efadv_create_driver_qp(pd: usize, attributes: usize, qp_type: u32) -> usize {
    // SAFETY: the program passes a live PD.
    let context = unsafe { *((pd + ibv_pd::CONTEXT) as *const usize) };
    let arguments = [pd, attributes, qp_type as usize, 0];
    // SAFETY: the arguments are the caller's own.
    unsafe { create_qp(c"efadv_create_driver_qp", context, arguments, || read_plain_request(attributes)) }
}
