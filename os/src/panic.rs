//! What a panic does: it says that softefa has a bug, and ends the process and its run with status 125.
//!
//! Nothing unwinds, so no lock is poisoned and no state is used half changed. Peers learn of the end as
//! they do of any other, and their outstanding requests fail.

#![allow(unsafe_code, reason = "ends the process without its exit handlers")]

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::stderr::say;

/// This is the status with which softefa reports any failure of its own.
pub const EXIT_STATUS: u8 = 125;

type Cleanup = Box<dyn Fn() + Send + Sync>;

static CLEANUP: OnceLock<Cleanup> = OnceLock::new();
static IS_ENDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Names the crate whose panics [`catch_from`] is waiting for.
    static EXPECTED_FROM: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Installs the hook. Each program and shared library has its own copy of `std`, and so must call this.
pub fn install_hook() {
    panic::set_hook(Box::new(on_panic));
}

/// Sets what the hook does before the process ends. It must take no lock. Only the first call counts.
pub fn set_cleanup(cleanup: impl Fn() + Send + Sync + 'static) {
    let _ = CLEANUP.set(Box::new(cleanup));
}

/// Runs `work`, and returns `None` if the crate `dependency` panics in it, as some do on bad input.
pub fn catch_from<T>(dependency: &'static str, work: impl FnOnce() -> T) -> Option<T> {
    let outer = EXPECTED_FROM.replace(Some(dependency));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    EXPECTED_FROM.set(outer);
    result.ok()
}

/// Never returns if another thread has panicked, so that the hook alone decides how the process ends.
pub fn halt_if_ending() {
    while IS_ENDING.load(SeqCst) {
        std::thread::park();
    }
}

fn on_panic(info: &PanicHookInfo) {
    let location = info.location().map_or(String::new(), ToString::to_string);
    // Cargo unpacks a dependency into a folder that is named after it and its version.
    if EXPECTED_FROM.get().is_some_and(|name| location.contains(&format!("/{name}-"))) {
        return;
    }
    IS_ENDING.store(true, SeqCst);
    let payload = info.payload();
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(|it| &**it));
    say(format_args!(
        "internal error in process {} at {location}: {}; this is a bug in softefa, and not in your program",
        std::process::id(),
        text.unwrap_or("no message"),
    ));
    if let Some(cleanup) = CLEANUP.get() {
        cleanup();
    }
    // SAFETY: `_exit` has no precondition. Exit handlers would call back into the state that has failed.
    unsafe { libc::_exit(EXIT_STATUS.into()) }
}
