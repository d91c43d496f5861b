//! Explains the calls that fail only because softefa has threads and memory in this process.

use std::ffi::c_int;

use softefa_os::stderr::say;
use softefa_verbs::process::is_attached;

use crate::ffi::{errno, ffi_guard};

const HAS_A_THREAD: &str = "a process with an open card has a thread of softefa's, and only a process with one \
                            thread may enter a user, mount or time namespace; do that before opening the card";
const HAS_MEMORY: &str = "mlockall counts softefa's tables too, which have about 70 MiB once a card is open; \
                          raise `ulimit -l`";

/// Passes on the `result` of a call, after saying `why` if it has failed with `error`.
fn explain(result: c_int, error: c_int, why: &str) -> c_int {
    if result != 0 && errno() == error && is_attached() {
        ffi_guard(|| say(why));
    }
    result
}

interpose!(
    unsafe fn unshare(next: _, flags: c_int) -> c_int {
        // SAFETY: the argument is the caller's own.
        explain(unsafe { next(flags) }, libc::EINVAL, HAS_A_THREAD)
    }

    unsafe fn setns(next: _, fd: c_int, kind: c_int) -> c_int {
        // SAFETY: the arguments are the caller's own.
        explain(unsafe { next(fd, kind) }, libc::EINVAL, HAS_A_THREAD)
    }

    unsafe fn mlockall(next: _, flags: c_int) -> c_int {
        // SAFETY: the argument is the caller's own.
        explain(unsafe { next(flags) }, libc::ENOMEM, HAS_MEMORY)
    }
);
