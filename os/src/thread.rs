//! A thread of ours in someone else's program.
//!
//! A thread from `std` registers a destructor as it starts. For that glibc takes the loader's lock, which a
//! constructor that opens a card holds, and aborts if memory has run out.

#![allow(unsafe_code, reason = "starts a bare POSIX thread")]

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

pub struct RawThread(libc::pthread_t);

impl RawThread {
    /// A panic in `work` ends the process: by the hook, or else because it cannot unwind into C.
    pub fn spawn<W: FnOnce() + Send + 'static>(name: &'static CStr, work: W) -> io::Result<Self> {
        extern "C" fn start<W: FnOnce()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: it is the box below, which this thread now owns.
            let (name, work) = *unsafe { Box::from_raw(task.cast::<(&CStr, W)>()) };
            let _ = rustix::thread::set_name(name);
            work();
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
        unsafe { libc::pthread_join(self.0, null_mut()) };
    }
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
