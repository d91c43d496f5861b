//! Steps the engine around the post, poll and arm functions of libibverbs' objects.
//!
//! No symbol is interposed, so this also works where the library is linked statically or loaded
//! privately. The library gives the kernel each object's address as its cookie, and the hooks go into
//! the function pointers that its ABI puts in those objects.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use az::{Az, WrappingAs};
use softefa_fabric::fault::are_receives_watched;
use softefa_os::tsan;
use softefa_verbs::memory::read_from_program;
use softefa_verbs::process::polls::{self, Polled};
use softefa_verbs::process::progress::{self, Posted};
use softefa_verbs::{EngineId, calls, node};

use crate::abi::libibverbs::{ibv_context, ibv_cq_ex, ibv_qp, ibv_qp_ex, ibv_send_wr};
use crate::ffi::ffi_guard;
use crate::trampoline::{Call, Hook, as_int, wrap};
use crate::{descriptors, refusals};

/// A QP and a CQ keep the pointer to their context in the same place.
const CONTEXT: usize = ibv_qp::CONTEXT;
const _: () = assert!(CONTEXT == ibv_cq_ex::CONTEXT);

/// A forked child's calls on its parent's objects fail with this.
const EIO: isize = libc::EIO as isize;

/// This holds the process's id if it was forked from one that had wrapped objects, and otherwise zero.
static FORKED_AS: AtomicI32 = AtomicI32::new(0);

extern "C" fn note_fork() {
    FORKED_AS.store(std::process::id().cast_signed(), Relaxed);
}

/// Returns the context of the QP or CQ at `cookie`, if it belongs to the device `fd` and is to be wrapped.
/// A program that makes the ioctl itself may have given any cookie.
fn context_of(fd: c_int, cookie: u64) -> Option<usize> {
    let context = read_from_program::<usize>(cookie.wrapping_add(CONTEXT as u64)).ok()?;
    let is_ours = read_from_program(context.wrapping_add(ibv_context::CMD_FD) as u64).ok() == Some(fd);
    (is_ours && node::settled()?.callers_make_progress()).then_some(context)
}

/// Wraps the verbs that create objects. A CQ is the first object that leads to the context, and every QP
/// needs one.
pub fn wrap_context_of(fd: c_int, cq: u64) {
    if let Some(context) = context_of(fd, cq) {
        // SAFETY: it is the context of the device `fd`.
        unsafe { refusals::wrap_context(context) };
    }
}

/// Wraps the data path of a QP. This waits for `modify_qp`, because libefa fills in some pointers only
/// after the QP is created.
pub fn wrap_queue_pair(fd: c_int, cookie: u64, handle: u32, engine: EngineId) {
    static FORK_HANDLER: Once = Once::new();
    let qp: usize = cookie.az();
    let has_handle = read_from_program(qp.wrapping_add(ibv_qp::HANDLE) as u64).ok() == Some(handle);
    let Some(context) = context_of(fd, cookie).filter(|_| has_handle) else { return };
    FORK_HANDLER.call_once(|| {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
    });
    // SAFETY: `qp` is the library's QP, because it has the handle and leads to the device.
    let [send_cq, recv_cq] = [ibv_qp::SEND_CQ, ibv_qp::RECV_CQ].map(|cq| unsafe { field::<usize>(qp, cq) });
    let hooks: [(usize, Hook); _] = [
        (context + ibv_context::POLL_CQ, poll_cq),
        (context + ibv_context::REQ_NOTIFY_CQ, req_notify_cq),
        (context + ibv_context::POST_SEND, post_send),
        (context + ibv_context::POST_RECV, post_recv),
        (qp + ibv_qp_ex::WR_START, wr_start),
        (qp + ibv_qp_ex::WR_COMPLETE, wr_complete),
        (qp + ibv_qp_ex::WR_ABORT, wr_abort),
        (send_cq + ibv_cq_ex::START_POLL, start_poll),
        (recv_cq + ibv_cq_ex::START_POLL, start_poll),
    ];
    let counting_hooks: [(usize, Hook); _] = [
        (context + ibv_context::POLL_CQ, counted_poll_cq),
        (send_cq + ibv_cq_ex::NEXT_POLL, counted_next_poll),
        (recv_cq + ibv_cq_ex::NEXT_POLL, counted_next_poll),
        (send_cq + ibv_cq_ex::START_POLL, counted_start_poll),
        (recv_cq + ibv_cq_ex::START_POLL, counted_start_poll),
    ];
    // A slot keeps the first hook that it gets.
    let counting_hooks = if polls::are_counted(engine) { &counting_hooks[..] } else { &[] };
    for &(slot, hook) in counting_hooks.iter().chain(&hooks) {
        // SAFETY: each hook is for the function in its slot. libefa allocates every QP and CQ in its
        // extended form.
        unsafe { wrap(slot as *mut usize, hook, engine) };
    }
}

/// # Safety
///
/// `object` is a live object of the library, with a `T` at `offset`.
unsafe fn field<T: Copy>(object: usize, offset: usize) -> T {
    // SAFETY: the caller promises a `T` there.
    unsafe { *((object + offset) as *const T) }
}

/// # Safety
///
/// `qp` is a live QP.
unsafe fn number_of(qp: usize) -> u16 {
    // SAFETY: the caller promises a QP.
    unsafe { field::<u32>(qp, ibv_qp::QP_NUM) }.wrapping_as()
}

/// Says whether this is a forked child, which shares the object's rings and must not write to them.
///
/// # Safety
///
/// `object` is a live QP or CQ.
unsafe fn is_inherited(object: usize) -> bool {
    let own_pid = FORKED_AS.load(Relaxed);
    if own_pid == 0 {
        return false;
    }
    // SAFETY: a live object has a live context.
    let fd = unsafe { field(field(object, CONTEXT), ibv_context::CMD_FD) };
    descriptors::is_inherited(fd, own_pid)
}

unsafe fn poll(call: Call, refusal: isize, proceed: impl FnOnce() -> isize) -> isize {
    let [cq, ..] = *call.arguments;
    // SAFETY: the program passes a live CQ.
    if unsafe { is_inherited(cq) } {
        return refusal;
    }
    ffi_guard(|| progress::before_poll(call.engine(), Some(cq as u64)));
    proceed()
}

unsafe fn plain_poll(call: Call, proceed: impl FnOnce() -> isize) -> isize {
    // SAFETY: the first argument is a CQ.
    let result = unsafe { poll(call, -EIO, proceed) };
    calls::polled();
    result
}

unsafe fn extended_poll(call: Call, proceed: impl FnOnce() -> isize) -> isize {
    let [cq, ..] = *call.arguments;
    // SAFETY: the first argument is a CQ.
    let result = unsafe { poll(call, EIO, proceed) };
    calls::polled_extended(cq as u64);
    result
}

unsafe fn poll_cq(call: Call) -> isize {
    // SAFETY: the first argument is a CQ.
    unsafe { plain_poll(call, || call.proceed()) }
}

unsafe fn start_poll(call: Call) -> isize {
    // SAFETY: the first argument is a CQ.
    unsafe { extended_poll(call, || call.proceed()) }
}

/// Makes a poll, and tells the card what `polled` makes of its result.
fn count_poll(call: Call, polled: impl FnOnce(c_int) -> Polled) -> isize {
    let [cq, ..] = *call.arguments;
    ffi_guard(|| polls::begin(call.engine(), cq as u64));
    let result = call.proceed();
    ffi_guard(|| polls::end(call.engine(), cq as u64, polled(as_int(result))));
    result
}

unsafe fn counted_poll_cq(call: Call) -> isize {
    let [_cq, wanted, ..] = *call.arguments;
    // libefa also stops early at a CQE whose QP is gone, which it consumes without a word.
    let polled = |found: c_int| match u32::try_from(found) {
        Ok(count) if count == 0 || found == as_int(wanted) => Polled::Exactly(count),
        _ => Polled::UpToAll,
    };
    // SAFETY: the first argument is a CQ.
    unsafe { plain_poll(call, || count_poll(call, polled)) }
}

unsafe fn counted_start_poll(call: Call) -> isize {
    // SAFETY: the first argument is a CQ.
    unsafe { extended_poll(call, || counted_next_poll(call)) }
}

fn counted_next_poll(call: Call) -> isize {
    count_poll(call, |result| Polled::Exactly((result != libc::ENOENT).into()))
}

unsafe fn req_notify_cq(call: Call) -> isize {
    let [cq, ..] = *call.arguments;
    let mut result = EIO;
    // SAFETY: the program passes a live CQ.
    if !unsafe { is_inherited(cq) } {
        let ring_doorbell = || {
            result = call.proceed();
            as_int(result) == 0
        };
        ffi_guard(|| progress::arm(call.engine(), cq as u64, ring_doorbell));
    }
    result
}

/// Fails a forked child's list of requests, and says whether it has.
unsafe fn refuses_list(call: Call) -> bool {
    let [qp, wr, bad_wr, ..] = *call.arguments;
    // SAFETY: the program passes a live QP.
    let is_refused = unsafe { is_inherited(qp) };
    if is_refused {
        // SAFETY: the program passes a place for the request that fails.
        unsafe { *(bad_wr as *mut usize) = wr };
    }
    is_refused
}

/// The card looks at a receive doorbell when a packet comes, so there is nothing to step.
unsafe fn post_recv(call: Call) -> isize {
    let [qp, ..] = *call.arguments;
    // SAFETY: the call posts a list of requests.
    if unsafe { refuses_list(call) } {
        return EIO;
    }
    // SAFETY: the program passes a live QP.
    let number = unsafe { number_of(qp) };
    if are_receives_watched() {
        ffi_guard(|| progress::before_receives(call.engine(), number));
    }
    tsan::before_post();
    refusals::posted(call.engine(), "post_recv", number, call.proceed())
}

unsafe fn post_send(call: Call) -> isize {
    let [qp, mut wr, bad_wr, ..] = *call.arguments;
    // SAFETY: the call posts a list of requests.
    if unsafe { refuses_list(call) } {
        return EIO;
    }
    // SAFETY: the program passes a live QP.
    let (number, mut result) = (unsafe { number_of(qp) }, 0);
    let ring = || {
        result = call.proceed();
        // SAFETY: a call that fails has stored the first request that it did not post.
        let end = if as_int(result) == 0 { 0 } else { unsafe { field(bad_wr, 0) } };
        std::iter::from_fn(move || {
            let request = Some(wr).filter(|&wr| wr != end && wr != 0)?;
            // SAFETY: the library has just read this request.
            wr = unsafe { field(request, ibv_send_wr::NEXT) };
            // SAFETY: as above.
            Some(unsafe { field(request, ibv_send_wr::WR_ID) })
        })
    };
    tsan::before_post();
    ffi_guard(|| progress::post_list(call.engine(), number, ring));
    refusals::posted(call.engine(), "post_send", number, result)
}

fn wr_start(call: Call) -> isize {
    let [qp, ..] = *call.arguments;
    ffi_guard(|| progress::before_batch(call.engine()));
    calls::began_batch(qp as u64);
    call.proceed()
}

fn wr_abort(call: Call) -> isize {
    let [qp, ..] = *call.arguments;
    calls::ended_batch(qp as u64);
    call.proceed()
}

unsafe fn wr_complete(call: Call) -> isize {
    let [qp, ..] = *call.arguments;
    calls::ended_batch(qp as u64);
    // SAFETY: the program passes a live QP.
    if unsafe { is_inherited(qp) } {
        // SAFETY: the QP is an extended one. Aborting releases the lock that `wr_start` took.
        unsafe { field::<unsafe extern "C" fn(usize)>(qp, ibv_qp_ex::WR_ABORT)(qp) };
        return EIO;
    }
    // SAFETY: the QP is a live, extended one.
    let (number, wr_id) = unsafe { (number_of(qp), field(qp, ibv_qp_ex::WR_ID)) };
    let mut result = 0;
    let ring = || {
        result = call.proceed();
        Posted::<std::iter::Empty<_>>::Batch(wr_id)
    };
    tsan::before_post();
    ffi_guard(|| progress::post(call.engine(), number, ring));
    refusals::posted(call.engine(), "wr_complete", number, result)
}
