//! Explains the verbs that libibverbs and libefa refuse without asking the kernel.

use softefa_verbs::memory::read_from_program;
use softefa_verbs::process::has_refused;
use softefa_verbs::{Error, process};

use crate::interpose::{errno, ffi_guard};
use crate::trampoline::{Call, Hook, wrap};

/// From an `ibv_context`. Those below it are in the `verbs_context` that ends in it.
const ALLOC_MW: isize = 64;
const OLD_CREATE_SRQ: isize = 136;
const OLD_CREATE_QP: isize = 176;
const OLD_ATTACH_MCAST: isize = 240;
const CREATE_SRQ_EX: isize = -40;
const CREATE_QP_EX: isize = -56;
const PRIVATE: isize = -112;
/// The private structure is longer (80 words in rdma-core 44), but its operations that create come first.
const PRIVATE_WORDS: usize = 64;
/// In both kinds of `ibv_qp_init_attr`.
const QP_TYPE: u64 = 52;

/// # Safety
///
/// `context` is the library's context of one of our devices.
pub unsafe fn wrap_context(context: usize) {
    let slot = |offset| context.wrapping_add_signed(offset) as *mut usize;
    let read = |slot: *mut usize| read_from_program::<usize>(slot as u64).ok().filter(|&word| word != 0);
    let public: [(_, Hook); _] =
        [(ALLOC_MW, alloc_mw), (CREATE_SRQ_EX, create_srq), (CREATE_QP_EX, create_qp)];
    let private: [(_, Hook); _] =
        [(OLD_CREATE_SRQ, create_srq), (OLD_CREATE_QP, create_qp), (OLD_ATTACH_MCAST, attach_mcast)];
    // The private table has no fixed layout, but the context keeps a copy of its older entries.
    let private = private.into_iter().filter_map(|(copy, hook)| {
        let (table, function) = (read(slot(PRIVATE))? as *mut usize, read(slot(copy))?);
        let words = (0..PRIVATE_WORDS).map(|word| table.wrapping_add(word));
        let mut matches = words.filter(|&word| read(word) == Some(function));
        Some((matches.next().filter(|_| matches.next().is_none())?, hook))
    });
    for (slot, hook) in public.map(|(offset, hook)| (slot(offset), hook)).into_iter().chain(private) {
        // SAFETY: each hook is for the function in its slot, and only passes its arguments on.
        unsafe { wrap(slot, hook) };
    }
}

/// For a verb that gives a null pointer and sets errno.
fn create(call: Call, verb: &'static str, explain: impl FnOnce() -> Error) -> isize {
    has_refused();
    let result = call.proceed();
    if result == 0 && !has_refused() {
        ffi_guard(|| process::refused_by_library(verb, &explain()));
    }
    result
}

fn create_qp(call: Call) -> isize {
    create(call, "create_qp", || match read_from_program::<u32>(call.arguments[1] as u64 + QP_TYPE) {
        Ok(kind @ (2 | 3 | 8..=10)) => Error::Transport(kind),
        _ => Error::Library(
            errno(),
            "libefa takes only UD here, within the card's limits; SRD needs efadv_create_qp_ex",
        ),
    })
}

fn create_srq(call: Call) -> isize {
    create(call, "create_srq", || Error::Unsupported("shared receive queues"))
}

fn alloc_mw(call: Call) -> isize {
    create(call, "alloc_mw", || Error::Unsupported("memory windows"))
}

fn attach_mcast(call: Call) -> isize {
    ffi_guard(|| process::refused_by_library("attach_mcast", &Error::Unsupported("multicast")));
    call.proceed()
}

/// Passes on the result of a post.
#[inline]
pub fn posted(verb: &'static str, result: isize) -> isize {
    let error = match result as i32 {
        0 => return result,
        libc::ENOMEM => Error::QueueFull,
        errno => Error::Library(
            errno,
            "libefa takes only the operations, buffers and inline bytes that the queue pair was made for, from RTS",
        ),
    };
    ffi_guard(|| process::refused_by_library(verb, &error));
    result
}
