//! Steps the engine around the post and poll functions of libibverbs' objects.
//!
//! No symbol is interposed, so this also works where the library is linked statically or loaded
//! privately. The library gives the kernel each object's address as its cookie, and the offsets
//! below are fixed by its ABI.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use softefa_verbs::memory::read_from_program;
use softefa_verbs::node::Node;
use softefa_verbs::process::progress;

use crate::descriptors;
use crate::interpose::ffi_guard;
use crate::refusals::{self, posted};
use crate::trampoline::{Call, Hook, wrap};

/// A QP and a CQ both start with a pointer to their context.
const CONTEXT: usize = 0;
const CONTEXT_POLL_CQ: usize = 96;
const CONTEXT_REQ_NOTIFY_CQ: usize = 104;
const CONTEXT_POST_SEND: usize = 208;
const CONTEXT_POST_RECV: usize = 216;
const CONTEXT_CMD_FD: usize = 264;
const CQ_START_POLL: usize = 144;
const QP_SEND_CQ: usize = 24;
const QP_RECV_CQ: usize = 32;
const QP_HANDLE: usize = 48;
const QP_WR_COMPLETE: usize = 328;
const QP_WR_ABORT: usize = 336;

/// This process's id if it was forked from one that had wrapped objects, and otherwise zero.
static FORKED_AS: AtomicI32 = AtomicI32::new(0);

extern "C" fn note_fork() {
    FORKED_AS.store(std::process::id() as i32, Relaxed);
}

/// The context of the library's `object`. A program that makes the ioctl itself may have given any cookie.
fn context_of(fd: c_int, object: u64) -> Option<usize> {
    let context = read_from_program::<usize>(object).ok()?;
    let is_ours = read_from_program(context.wrapping_add(CONTEXT_CMD_FD) as u64).ok() == Some(fd);
    (is_ours && Node::current()?.callers_make_progress()).then_some(context)
}

/// A CQ is the first object that leads to the context, and every queue pair needs one.
pub fn wrap_context_of(fd: c_int, cq: u64) {
    // SAFETY: it is the context of the device `fd`.
    context_of(fd, cq).inspect(|&context| unsafe { refusals::wrap_context(context) });
}

/// Called when a queue pair is modified, since libefa fills some pointers only after creating it.
pub fn wrap_queue_pair(fd: c_int, cookie: u64, handle: u32) {
    static FORK_HANDLER: Once = Once::new();
    let qp = cookie as usize;
    let has_handle = read_from_program(qp.wrapping_add(QP_HANDLE) as u64).ok() == Some(handle);
    let Some(context) = context_of(fd, cookie).filter(|_| has_handle) else { return };
    // SAFETY: `qp` is the library's queue pair, and each hook is for the function at its offset.
    unsafe {
        FORK_HANDLER.call_once(|| {
            libc::pthread_atfork(None, None, Some(note_fork));
        });
        let hooks: [(usize, Hook); _] = [
            (context + CONTEXT_POLL_CQ, poll_cq),
            (context + CONTEXT_REQ_NOTIFY_CQ, req_notify_cq),
            (context + CONTEXT_POST_SEND, post_send),
            (context + CONTEXT_POST_RECV, post_recv),
            (qp + QP_WR_COMPLETE, wr_complete),
            (field::<usize>(qp, QP_SEND_CQ) + CQ_START_POLL, start_poll),
            (field::<usize>(qp, QP_RECV_CQ) + CQ_START_POLL, start_poll),
        ];
        for (slot, hook) in hooks {
            wrap(slot as *mut usize, hook);
        }
    }
}

/// # Safety
///
/// `object` is a live object of the library, with a `T` at `offset`. The hooks below rely on their
/// first argument being one.
unsafe fn field<T: Copy>(object: usize, offset: usize) -> T {
    // SAFETY: as the caller promises.
    unsafe { *((object + offset) as *const T) }
}

/// A forked child shares its parent's rings, and must not write to them.
unsafe fn is_inherited(call: Call) -> bool {
    let own_pid = FORKED_AS.load(Relaxed);
    // SAFETY: the first argument is a QP or a CQ.
    own_pid != 0
        && descriptors::is_inherited(
            unsafe { field(field(call.arguments[0], CONTEXT), CONTEXT_CMD_FD) },
            own_pid,
        )
}

const EIO: isize = libc::EIO as isize;

unsafe fn poll(call: Call, refusal: isize) -> isize {
    // SAFETY: the first argument is a CQ.
    if unsafe { is_inherited(call) } {
        return refusal;
    }
    ffi_guard(|| progress::before_poll(Some(call.arguments[0] as u64)));
    call.proceed()
}

unsafe fn poll_cq(call: Call) -> isize {
    // SAFETY: the first argument is a CQ.
    unsafe { poll(call, -EIO) }
}

unsafe fn start_poll(call: Call) -> isize {
    // SAFETY: the first argument is a CQ.
    unsafe { poll(call, EIO) }
}

unsafe fn req_notify_cq(call: Call) -> isize {
    let mut result = EIO;
    // SAFETY: the first argument is a CQ.
    if !unsafe { is_inherited(call) } {
        let ring = || {
            result = call.proceed();
            result as c_int == 0
        };
        ffi_guard(|| progress::arm(call.arguments[0] as u64, ring));
    }
    result
}

unsafe fn post_list(verb: &'static str, call: Call) -> isize {
    let [_, first_request, bad_request, ..] = *call.arguments;
    // SAFETY: the arguments are a QP, a list of requests, and the place for the one that failed.
    unsafe {
        if !is_inherited(call) {
            return posted(verb, call.proceed());
        }
        *(bad_request as *mut usize) = first_request;
    }
    EIO
}

/// The card looks at a receive doorbell when a packet comes, so there is nothing to step.
unsafe fn post_recv(call: Call) -> isize {
    // SAFETY: it posts a list.
    unsafe { post_list("post_recv", call) }
}

unsafe fn post_send(call: Call) -> isize {
    // SAFETY: it posts a list.
    let result = unsafe { post_list("post_send", call) };
    ffi_guard(progress::after_post);
    result
}

unsafe fn wr_complete(call: Call) -> isize {
    let qp = call.arguments[0];
    // SAFETY: the first argument is an extended QP. Aborting releases the lock that `wr_start` took.
    unsafe {
        if is_inherited(call) {
            field::<unsafe extern "C" fn(usize)>(qp, QP_WR_ABORT)(qp);
            return EIO;
        }
    }
    let result = posted("wr_complete", call.proceed());
    ffi_guard(progress::after_post);
    result
}
