//! A thread of ours in someone else's program.
//!
//! A thread from `std` registers a destructor as it starts. For that glibc takes the loader's lock, which a
//! constructor that opens a card holds, and aborts if memory has run out.

#![allow(unsafe_code, reason = "starts a bare POSIX thread")]

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::process_state::threads_after_main;
use crate::tsan;

// These are from `pthread.h`.
const PTHREAD_CANCEL_DISABLE: c_int = 1;
unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// Counts the threads of ours that are running in this process.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

pub struct RawThread(libc::pthread_t);

impl RawThread {
    /// A panic in `work` ends the process: by the hook, or else because it cannot unwind into C.
    pub fn spawn<W: FnOnce() + Send + 'static>(name: &'static CStr, work: W) -> io::Result<Self> {
        extern "C" fn start<W: FnOnce()>(task: *mut c_void) -> *mut c_void {
            RUNNING.fetch_add(1, SeqCst);
            tsan::unseen(|| {
                // SAFETY: it is the box below, which this thread now owns.
                let (name, work) = *unsafe { Box::from_raw(task.cast::<(&CStr, W)>()) };
                let _ = rustix::thread::set_name(name);
                work();
            });
            RUNNING.fetch_sub(1, SeqCst);
            null_mut()
        }
        let task = Box::into_raw(Box::new((name, work)));
        let mut thread = 0;
        // SAFETY: `start` takes the box, unless no thread is made.
        with_signals_blocked(|| unsafe {
            match libc::pthread_create(&mut thread, null(), start::<W>, task.cast()) {
                0 => Ok(Self(thread)),
                errno => {
                    drop(Box::from_raw(task));
                    Err(io::Error::from_raw_os_error(errno))
                }
            }
        })
    }

    /// A forked child lacks the thread, and must not call this.
    pub fn join(self) {
        // SAFETY: the thread is joinable, and `self` is its only handle.
        uncancellable(|| unsafe { libc::pthread_join(self.0, null_mut()) });
    }

    pub fn forget_all_after_fork() {
        RUNNING.store(0, SeqCst);
    }

    /// Exits with status 0 if the program's own threads have all ended, as libc would have but for ours.
    pub fn exit_if_only_ours_are_left() {
        let ours = RUNNING.load(SeqCst);
        if threads_after_main() == Some(ours) && RUNNING.load(SeqCst) == ours {
            // SAFETY: no other thread is left that could be exiting too.
            unsafe { libc::exit(0) }
        }
    }
}

/// Runs `work`, which calls a function at which libc would act on a pending `pthread_cancel`.
pub(crate) fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: the pointer is valid.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut before) };
    result
}

/// The program's signals must go to its own threads. SIGSEGV and SIGBUS stay unblocked, or a page fault in
/// a DMA would be fatal.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut()) };
    spawned
}
