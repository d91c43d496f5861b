//! Explains the verbs that libibverbs and libefa refuse without asking the kernel.
//!
//! Three of the hooks go into libibverbs' private table of operations, because no public hook sees the same
//! calls. `ibv_create_qp`, `ibv_create_srq` and `ibv_attach_mcast` call through that table alone, and fail
//! before any system call. Interposing those symbols would miss a libibverbs that is linked statically, and
//! a program that looks them up with `dlvsym` on its own handle.
//!
//! The table has no fixed layout, so it is searched for the functions of which the public context keeps a
//! copy. A slot is wrapped only if it is the only match. If none is, only the explanation is lost.

use std::ffi::c_int;

use softefa_verbs::memory::read_from_program;
use softefa_verbs::process::has_refused;
use softefa_verbs::{EngineId, Error, process};

use crate::abi::libibverbs::{
    IBV_QPT_RAW_PACKET, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_RECV, IBV_QPT_XRC_SEND, ibv_context,
    ibv_qp_init_attr, verbs_context,
};
use crate::descriptors::card_of;
use crate::ffi::{errno, ffi_guard};
use crate::trampoline::{Call, Hook, as_int, wrap};

/// `struct verbs_ex_private`, in libibverbs' `ibverbs.h`, is longer than this (80 words in rdma-core 44).
/// Its operations are in alphabetical order, so those that attach and create lie within these words.
const PRIVATE_WORDS: usize = 64;
const NO_SRQ: Error = Error::Unsupported("shared receive queues");

/// # Safety
///
/// `context` is the library's context of one of our devices.
pub unsafe fn wrap_context(context: usize) {
    let slots: [(Option<usize>, Hook); _] = [
        (Some(context + ibv_context::ALLOC_MW), alloc_mw),
        (context.checked_add_signed(verbs_context::CREATE_SRQ_EX), create_srq_ex),
        (context.checked_add_signed(verbs_context::CREATE_QP_EX), create_qp_ex),
        (private_slot(context, ibv_context::COMPAT_CREATE_SRQ), create_srq),
        (private_slot(context, ibv_context::COMPAT_CREATE_QP), create_qp),
        (private_slot(context, ibv_context::COMPAT_ATTACH_MCAST), attach_mcast),
    ];
    for (slot, hook) in slots {
        if let Some(slot) = slot {
            // SAFETY: each hook is for the function in its slot, and only passes its arguments on.
            unsafe { wrap(slot as *mut usize, hook, EngineId::FIRST) };
        }
    }
}

/// Finds the private slot of the function that the context has a copy of at the offset `copy`.
fn private_slot(context: usize, copy: usize) -> Option<usize> {
    let read = |address: usize| read_from_program::<usize>(address as u64).ok().filter(|&word| word != 0);
    let table = read(context.checked_add_signed(verbs_context::PRIV)?)?;
    let function = read(context + copy)?;
    let slots = (0..PRIVATE_WORDS).map(|word| table.wrapping_add(word * size_of::<usize>()));
    let mut matches = slots.filter(|&slot| read(slot) == Some(function));
    matches.next().filter(|_| matches.next().is_none())
}

/// The first argument of a verb, which leads to its card.
#[derive(Clone, Copy)]
enum Subject {
    Context,
    /// It is a PD or a QP. Both start with a pointer to their context.
    Object,
}

fn report(call: Call, subject: Subject, verb: &'static str, error: &Error) {
    let [first, ..] = *call.arguments;
    let context = match subject {
        Subject::Context => Ok(first),
        Subject::Object => read_from_program(first as u64),
    };
    let fd = context.and_then(|it: usize| read_from_program(it.wrapping_add(ibv_context::CMD_FD) as u64));
    process::refused_by_library(fd.ok().and_then(card_of).unwrap_or(0), verb, error);
}

/// Runs a verb that fails with a null pointer and errno, and explains a failure that we have not caused.
fn create(call: Call, subject: Subject, verb: &'static str, explain: impl FnOnce() -> Error) -> isize {
    // Asking clears any earlier refusal.
    has_refused();
    let result = call.proceed();
    if result == 0 && !has_refused() {
        ffi_guard(|| report(call, subject, verb, &explain()));
    }
    result
}

fn create_qp(call: Call) -> isize {
    create_qp_in(call, Subject::Object)
}

fn create_qp_ex(call: Call) -> isize {
    create_qp_in(call, Subject::Context)
}

fn create_qp_in(call: Call, subject: Subject) -> isize {
    let [_, attributes, ..] = *call.arguments;
    let qp_type = attributes.wrapping_add(ibv_qp_init_attr::QP_TYPE) as u64;
    create(call, subject, "create_qp", || match read_from_program(qp_type) {
        Ok(kind @ (IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV)) => {
            Error::Transport(kind)
        }
        _ => Error::Library(
            errno(),
            "libefa takes only UD here, within the card's limits; SRD needs efadv_create_qp_ex",
        ),
    })
}

fn create_srq(call: Call) -> isize {
    create(call, Subject::Object, "create_srq", || NO_SRQ)
}

fn create_srq_ex(call: Call) -> isize {
    create(call, Subject::Context, "create_srq", || NO_SRQ)
}

fn alloc_mw(call: Call) -> isize {
    create(call, Subject::Object, "alloc_mw", || Error::Unsupported("memory windows"))
}

fn attach_mcast(call: Call) -> isize {
    ffi_guard(|| report(call, Subject::Object, "attach_mcast", &Error::Unsupported("multicast")));
    call.proceed()
}

/// Explains the `result` of a verb that has posted to `qp`, if it is a failure, and passes it on.
#[inline]
pub fn posted(engine: EngineId, verb: &'static str, qp: u16, result: isize) -> isize {
    if as_int(result) != 0 {
        explain_post(engine, verb, qp, as_int(result));
    }
    result
}

#[cold]
fn explain_post(engine: EngineId, verb: &'static str, qp: u16, errno: c_int) {
    let error = match errno {
        libc::ENOMEM => Error::QueueFull,
        _ if verb == "post_recv" => Error::Library(
            errno,
            "libefa takes no receive in RESET or ERR, nor one with more than max_recv_sge buffers",
        ),
        _ if verb == "post_send" => Error::Library(
            errno,
            "libefa takes only signaled sends here, in RTS, and within the QP's buffers and inline bytes; \
             RDMA needs ibv_wr_rdma_read or ibv_wr_rdma_write",
        ),
        _ => Error::Library(
            errno,
            "libefa takes a request only in RTS, only if it is signaled, and only with the operations, \
             buffers and inline bytes that the QP was made for",
        ),
    };
    ffi_guard(|| process::post_refused_by_library(engine, qp, verb, &error));
}
