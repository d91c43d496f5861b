//! Runs softefa's code on a thread of the program's, whatever state that thread is in.
//!
//! The thread may have a small stack, may block the signals that guard DMA, and may be watched by
//! ThreadSanitizer. Most have none of these, and pay only for a look at their stack pointer.

#![allow(unsafe_code, reason = "reads the bounds of stacks, and runs on a spare one")]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod stack;

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use self::arch::{own_thread, stack_pointer};
use self::stack::Bounds;
use crate::stderr::say;
use crate::trycopy::signal;
use crate::tsan;

/// A new thread's state is all zeros.
#[repr(C)]
struct Thread {
    /// This is the stack pointer at which the thread entered softefa, or zero outside.
    entered_at: Cell<usize>,
    /// A call with its stack pointer within these bounds needs no preparation.
    ready: Cell<Bounds>,
    /// This is empty until it has been looked up.
    stack: Cell<Bounds>,
}

// A library's `thread_local!` goes through the loader, which may allocate and so is not safe in a signal
// handler. This variable uses the initial-exec model, which a preloaded library may.
std::arch::global_asm!(
    ".pushsection .tbss.softefa_thread, \"awT\", %nobits",
    ".balign {align}",
    ".globl softefa_thread",
    ".hidden softefa_thread",
    ".type softefa_thread, %object",
    "softefa_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

#[inline(always)]
fn with_own_thread<T>(act: impl FnOnce(&Thread) -> T) -> T {
    // SAFETY: this is the address of the calling thread's variable, for which all zeros is a valid value.
    act(unsafe { &*own_thread() })
}

impl Thread {
    #[inline(always)]
    fn run<T>(&self, here: usize, work: impl FnOnce() -> T) -> T {
        self.entered_at.set(here);
        let result = work();
        self.entered_at.set(0);
        result
    }

    #[cold]
    #[inline(never)]
    fn prepare_and_run(&self, here: usize, work: &mut dyn FnMut()) {
        let (outer, stack) = (self.entered_at.get(), self.stack.get());
        if stack.contains(outer) && stack.contains(here) && here >= outer {
            report_jump();
        } else if outer != 0 {
            return work();
        }
        self.run(here, || {
            tsan::unseen(|| {
                if stack.is_empty() {
                    self.stack.set(Bounds::of_this_thread());
                }
                let roomy = self.stack.get().roomy_part();
                signal::with_faults_unblocked(|were_unblocked| {
                    self.ready.set(if were_unblocked && !tsan::is_present() { roomy } else { Bounds::EMPTY });
                    if roomy.contains(here) { work() } else { stack::on_spare(work) }
                });
            });
        });
    }
}

/// A call that starts further up the stack than one which has not returned cannot be within that.
fn report_jump() {
    static HAS_SAID: AtomicBool = AtomicBool::new(false);
    if !HAS_SAID.swap(true, Relaxed) {
        say(
            "a signal handler has jumped out of an RDMA call, which may have left the cards of this process \
             locked for good; let the handler set a flag instead",
        );
    }
}

/// Runs `work` with enough stack, with SIGSEGV and SIGBUS unblocked, and unseen by ThreadSanitizer.
#[inline(always)]
pub fn enter<T>(work: impl FnOnce() -> T) -> T {
    with_own_thread(
        #[inline(always)]
        |thread| {
            let here = stack_pointer();
            if thread.entered_at.get() == 0 && thread.ready.get().contains(here) {
                return thread.run(here, work);
            }
            let (mut work, mut result) = (Some(work), None);
            thread.prepare_and_run(here, &mut || result = work.take().map(|work| work()));
            result.expect("the work has run")
        },
    )
}

/// Says whether this thread is within [`enter`]. It is safe in a signal handler.
#[inline]
pub fn is_inside() -> bool {
    with_own_thread(|thread| thread.entered_at.get() != 0)
}

/// Makes the next [`enter`] on this thread look at its signal mask again. It is safe in a signal handler.
#[inline]
pub fn forget_signal_mask() {
    with_own_thread(|thread| thread.ready.set(Bounds::EMPTY));
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn work_that_needs_more_stack_than_its_thread_has_runs_on_a_spare_one() {
        #[inline(never)]
        fn deep() -> u8 {
            assert!(is_inside());
            black_box(&mut [7u8; 100_000])[99_999]
        }
        let thread = std::thread::Builder::new().stack_size(32 << 10);
        let results = thread.spawn(|| (enter(deep), enter(|| enter(deep)), is_inside()));
        assert_eq!(results.unwrap().join().unwrap(), (7, 7, false));
    }
}
