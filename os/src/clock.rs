//! The clock that all processes of a machine share.

use std::time::Duration;

/// Returns the time since `then`, which [`now`] has returned.
pub fn since(then: u64) -> Duration {
    Duration::from_nanos(now().saturating_sub(then))
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds.
#[allow(unsafe_code, reason = "rustix's clock would use the vDSO, which Valgrind unmaps")]
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
