//! What a thread that sleeps briefly between polls asks of the scheduler.

#![allow(unsafe_code, reason = "sets the thread's time slice")]

use std::num::NonZeroU64;

use az::Az;

const TIMER_SLACK_NS: u64 = 1000;
const TIME_SLICE_NS: u64 = 100_000;

/// A short slice lets the thread preempt a spinning program when it wakes (Linux 6.12). Both
/// requests are hints, and need no privilege.
pub fn ask_for_quick_wakeups() {
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NS));
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>().az(),
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: TIME_SLICE_NS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads `attributes`, whose size it is told.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0) };
}
