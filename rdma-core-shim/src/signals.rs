//! Lets the program handle or block SIGSEGV and SIGBUS without disabling the handler that guards DMA.

use std::ffi::c_int;

use libc::sighandler_t;
use softefa_os::caller::forget_signal_mask;
use softefa_os::trycopy::signal::{action, is_guarded, swap_action};

/// # Safety
///
/// As for [`swap_action`].
unsafe fn swap_handler(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: the caller makes the same promise.
    unsafe { swap_action(signal, Some(&action(handler, flags))) }.sa_sigaction
}

interpose!(
    #[aliases(sigprocmask)]
    unsafe fn pthread_sigmask(
        next: _,
        how: c_int,
        new: *const libc::sigset_t,
        old: *mut libc::sigset_t,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own.
        let result = unsafe { next(how, new, old) };
        forget_signal_mask();
        result
    }

    unsafe fn sigaction(
        next: _,
        number: c_int,
        new: *const libc::sigaction,
        old: *mut libc::sigaction,
    ) -> c_int {
        if !is_guarded(number) {
            // SAFETY: the arguments are the caller's own.
            return unsafe { next(number, new, old) };
        }
        // SAFETY: `new` is null or an action, whose handler the caller vouches for.
        let replaced = unsafe { swap_action(number, new.as_ref()) };
        if !old.is_null() {
            // SAFETY: the caller has made room for an action there.
            unsafe { old.write(replaced) };
        }
        0
    }

    #[aliases(bsd_signal)]
    unsafe fn signal(next: _, number: c_int, handler: sighandler_t) -> sighandler_t {
        if is_guarded(number) {
            // SAFETY: the caller vouches for the handler.
            unsafe { swap_handler(number, handler, libc::SA_RESTART) }
        } else {
            // SAFETY: the arguments are the caller's own.
            unsafe { next(number, handler) }
        }
    }

    /// A program that is compiled as strict ISO C calls this for `signal`.
    #[aliases(sysv_signal)]
    unsafe fn __sysv_signal(next: _, number: c_int, handler: sighandler_t) -> sighandler_t {
        if is_guarded(number) {
            // SAFETY: the caller vouches for the handler.
            unsafe { swap_handler(number, handler, libc::SA_RESETHAND | libc::SA_NODEFER) }
        } else {
            // SAFETY: the arguments are the caller's own.
            unsafe { next(number, handler) }
        }
    }
);
