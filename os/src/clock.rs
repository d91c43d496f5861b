//! The clock that all processes of a machine share.

use std::time::Duration;

/// Returns the time since `then`, which [`now`] has returned.
pub fn since(then: u64) -> Duration {
    Duration::from_nanos(now().saturating_sub(then))
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds.
pub fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// Returns how long all threads of this process have run.
pub fn process_cpu_time() -> Duration {
    Duration::from_nanos(read(libc::CLOCK_PROCESS_CPUTIME_ID))
}

#[allow(unsafe_code, reason = "rustix's clock would use the vDSO, which Valgrind unmaps")]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
