//! Lets the program set its SIGSEGV and SIGBUS handlers without displacing the one that guards DMA.

use std::ffi::c_int;

use libc::sighandler_t;
use softefa_os::trycopy::signal::{action, is_guarded, swap_action};

/// # Safety
///
/// As for [`swap_action`].
unsafe fn swap_handler(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: the caller makes the same promise.
    unsafe { swap_action(signal, Some(&action(handler, flags))) }.sa_sigaction
}

interpose! {
    fn [sigaction](number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int, next {
        if is_guarded(number) {
            let replaced = swap_action(number, new.as_ref());
            if !old.is_null() {
                old.write(replaced);
            }
            0
        } else {
            next(number, new, old)
        }
    }

    fn [signal, bsd_signal](number: c_int, handler: sighandler_t) -> sighandler_t, next {
        if is_guarded(number) { swap_handler(number, handler, libc::SA_RESTART) } else { next(number, handler) }
    }

    // What `signal` means to a program compiled as strict ISO C.
    fn [__sysv_signal, sysv_signal](number: c_int, handler: sighandler_t) -> sighandler_t, next {
        let once = libc::SA_RESETHAND | libc::SA_NODEFER;
        if is_guarded(number) { swap_handler(number, handler, once) } else { next(number, handler) }
    }
}
