//! Keeps our SIGSEGV and SIGBUS handler first, and passes every fault that is not a DMA's to the
//! handler that the program believes it has installed. On request it does the same for the other signals of a crash.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{
    SA_ONSTACK, SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV,
};

use super::{from_caller_of_bad_code, resume_after_fault};
use crate::pid::own_pid;

unsafe extern "C" {
    /// This is libc's own name for `sigaction`, which the shim does not interpose.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

/// Holds the program's action, except for its mask, with which our own handler is installed.
struct Chained {
    handler: AtomicUsize,
    flags: AtomicI32,
}

/// A DMA can raise only the first two.
const SIGNALS: [c_int; 5] = [SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE];

#[derive(Clone, Copy)]
pub enum Crash {
    Signal {
        number: c_int,
        has_handler: bool,
    },
    /// The program's handler has dealt with the signal.
    Survived,
}

static CHAINED: [Chained; SIGNALS.len()] =
    [const { Chained { handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) } }; SIGNALS.len()];
/// `CHAINED` is valid in this process alone. A child of `vfork` shares the memory but not the actions.
static OWNER: AtomicI32 = AtomicI32::new(0);

static ON_PROGRAM_FAULT: OnceLock<fn(u64)> = OnceLock::new();
static ON_CRASH: OnceLock<fn(Crash)> = OnceLock::new();

fn guarded() -> &'static [c_int] {
    if ON_CRASH.get().is_some() { &SIGNALS } else { &SIGNALS[..2] }
}

fn chained(signal: c_int) -> &'static Chained {
    &CHAINED[SIGNALS.iter().position(|&it| it == signal).unwrap_or(0)]
}

/// Returns an action with an empty mask.
pub fn action(handler: libc::sighandler_t, flags: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, with an empty mask.
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } }
}

fn kernel_action(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(SIG_DFL, 0);
    // SAFETY: both pointers are valid or null.
    unsafe { __sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) };
    old
}

/// Installs the handler. It calls `on_program_fault`, which must be safe in a signal handler, with the
/// address of each fault that is not in a guarded copy.
pub fn install(on_program_fault: fn(u64)) {
    let _ = ON_PROGRAM_FAULT.set(on_program_fault);
    OWNER.store(own_pid(), Relaxed);
    take_over();
}

/// After [`install`], this adds `on_crash`, which must be safe in a signal handler too.
pub fn watch_crashes(on_crash: fn(Crash)) {
    let _ = ON_CRASH.set(on_crash);
    take_over();
}

fn take_over() {
    for &signal in guarded() {
        // SAFETY: the handler is the one that is installed already.
        unsafe { swap_action(signal, Some(&swap_action(signal, None))) };
    }
}

pub fn adopt_after_fork() {
    OWNER.store(own_pid(), Relaxed);
}

/// Says whether changes to the action for `signal` must go through [`swap_action`].
pub fn is_guarded(signal: c_int) -> bool {
    guarded().contains(&signal) && OWNER.load(Relaxed) == own_pid()
}

/// Does what `sigaction` does, as the program sees it.
///
/// # Safety
///
/// The handler in `new` must be `SIG_DFL`, `SIG_IGN`, or a function that can handle the signal.
pub unsafe fn swap_action(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let chained = chained(signal);
    let ours = on_fault as *const () as usize;
    let mut old = kernel_action(signal, None);
    if old.sa_sigaction == ours {
        old.sa_sigaction = chained.handler.load(Relaxed);
        old.sa_flags = chained.flags.load(Relaxed);
    }
    if let Some(new) = new {
        chained.handler.store(new.sa_sigaction, Relaxed);
        chained.flags.store(new.sa_flags, Relaxed);
        let stack = if matches!(new.sa_sigaction, SIG_DFL | SIG_IGN) { SA_ONSTACK } else { 0 };
        let sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO | stack;
        kernel_action(signal, Some(&libc::sigaction { sa_sigaction: ours, sa_flags, ..*new }));
    }
    old
}

/// Runs `work` with SIGSEGV and SIGBUS unblocked, since a fault while they are blocked ends the process. It
/// tells `work` whether the thread had them unblocked already.
pub(crate) fn with_faults_unblocked(work: impl FnOnce(bool)) {
    /// This is the kernel's `sigset_t`, in which bit 0 is signal 1.
    const FAULTS: u64 = 1 << (SIGSEGV - 1) | 1 << (SIGBUS - 1);
    let change = |how: c_int, set: u64| {
        let mut before = 0u64;
        // SAFETY: both sets have the size that the kernel is told.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &set, &mut before, size_of_val(&set)) };
        before
    };
    let blocked = change(libc::SIG_UNBLOCK, FAULTS) & FAULTS;
    work(blocked == 0);
    if blocked != 0 {
        change(libc::SIG_BLOCK, blocked);
    }
}

type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);

unsafe extern "C-unwind" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info` to an SA_SIGINFO handler.
    let was_sent = unsafe { (*info).si_code } <= libc::SI_USER;
    // SAFETY: it passes a valid context too.
    let interrupted = unsafe { &mut *context.cast() };
    if !was_sent && resume_after_fault(interrupted) {
        return;
    }
    // SAFETY: a fault has an address.
    let address =
        (!was_sent && matches!(signal, SIGSEGV | SIGBUS)).then(|| unsafe { (*info).si_addr() } as u64);
    if let Some((address, on_program_fault)) = address.zip(ON_PROGRAM_FAULT.get()) {
        on_program_fault(address);
    }
    let chained = chained(signal);
    let mut tell = |crash| match (ON_CRASH.get(), address, crash) {
        (Some(on_crash), Some(address), Crash::Signal { .. }) => {
            from_caller_of_bad_code(interrupted, address, || on_crash(crash))
        }
        (on_crash, ..) => on_crash.map_or((), |on_crash| on_crash(crash)),
    };
    match chained.handler.load(Relaxed) {
        SIG_IGN if was_sent => {}
        SIG_DFL | SIG_IGN => {
            tell(Crash::Signal { number: signal, has_handler: false });
            // On return the instruction faults again, and the core dump shows the true place.
            kernel_action(signal, Some(&action(SIG_DFL, 0)));
            if was_sent {
                // SAFETY: `raise` is async-signal-safe.
                unsafe { libc::raise(signal) };
            }
        }
        handler => {
            if chained.flags.load(Relaxed) & SA_RESETHAND != 0 {
                chained.handler.store(SIG_DFL, Relaxed);
            }
            tell(Crash::Signal { number: signal, has_handler: true });
            // SAFETY: the program installed it as a handler. The kernel, too, passes all three
            // arguments to one that takes only the first.
            unsafe { mem::transmute::<usize, Handler>(handler)(signal, info, context) };
            // `abort` goes on to end the process, whatever the handler has done.
            if signal != SIGABRT {
                tell(Crash::Survived);
            }
        }
    }
}
