//! The clock that all processes of a machine share.

use std::time::Duration;

/// Returns the time since `then`, which [`now`] has returned.
pub fn since(then: u64) -> Duration {
    Duration::from_nanos(now().saturating_sub(then))
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
