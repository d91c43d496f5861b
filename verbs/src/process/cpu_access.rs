//! Reports a load or store by the CPU in GPU memory, before its SIGSEGV ends the process.
//!
//! A signal handler may not lock, allocate or format. Ours therefore hands raw addresses to the background
//! thread, and waits until that has recorded the finding.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{Timespec, nanosleep};
use softefa_device_model::error::FindingKind;
use softefa_fabric::telemetry::{CallKind, CardOwner, FindingDetail, FindingKey};

use super::owner;
use crate::diagnostics::Diagnostics;
use crate::diagnostics::backtrace::{Backtrace, RawBacktrace};
use crate::memory::gpu::gpus_with;

const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// The handler gives up after five seconds, since the faulting thread may hold a lock that recording needs.
const MAX_POLLS: u32 = 5000;

struct Access {
    address: u64,
    trace: RawBacktrace,
}

/// Nobody ever waits for this lock. The background thread holds it until the finding is recorded.
static PENDING: Mutex<Option<Access>> = Mutex::new(None);
static IS_PENDING: AtomicBool = AtomicBool::new(false);

/// Runs in the signal handler, for every fault of the program's own.
pub(super) fn on_fault(address: u64) {
    if gpus_with(address).is_none() || !owner::is_attached() {
        return;
    }
    let mut unsent = Some(Access { address, trace: RawBacktrace::here() });
    for _ in 0..MAX_POLLS {
        // Several threads may fault at once, and the first to return may end the process.
        if let Ok(mut pending) = PENDING.try_lock()
            && pending.is_none()
        {
            let Some(access) = unsent.take() else { return };
            *pending = Some(access);
            IS_PENDING.store(true, Relaxed);
        }
        let _ = nanosleep(&POLL_INTERVAL);
    }
}

pub(super) fn is_pending() -> bool {
    IS_PENDING.load(Relaxed)
}

/// Runs on the background thread.
#[cold]
pub(super) fn record(diagnostics: &Diagnostics) {
    let Ok(mut pending) = PENDING.try_lock() else { return };
    IS_PENDING.store(false, Relaxed);
    if let Some(Access { address, trace }) = pending.take() {
        diagnostics.record(FindingKey::of(FindingKind::GpuMemoryAccess), false, || FindingDetail {
            message: format!("the CPU touched {address:#x}, which is a GPU's memory"),
            sites: vec![Backtrace::from(trace).site(CallKind::Called)],
            ..FindingDetail::default()
        });
    }
}
