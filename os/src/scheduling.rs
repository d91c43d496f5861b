//! What threads that poll ask of the scheduler.

#![allow(unsafe_code, reason = "reads the thread's policy, and sets its time slice")]

use std::num::NonZeroU64;

use az::Az;
use rustix::thread::{CpuSet, Timespec, nanosleep, sched_getaffinity, sched_setaffinity};

const TIMER_SLACK_NS: u64 = 1000;
const TIME_SLICE_NS: u64 = 100_000;
const REAL_TIME_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };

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

/// Lets any other thread have this core. A real-time thread must sleep for that, because it would yield only
/// to its equals.
pub fn give_way() {
    // SAFETY: it takes no pointer.
    let policy = unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK;
    if matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR) {
        let _ = nanosleep(&REAL_TIME_PAUSE);
    } else {
        std::thread::yield_now();
    }
}

/// Lets this thread use the cores of the parent process too. A program that has pinned itself may never leave
/// its own, and a limit on the whole job still holds.
pub fn use_cores_of_parent() {
    let Some(parent) = rustix::process::getppid() else { return };
    if let (Ok(mut own), Ok(parents)) = (sched_getaffinity(None), sched_getaffinity(Some(parent))) {
        (0..CpuSet::MAX_CPU).filter(|&core| parents.is_set(core)).for_each(|core| own.set(core));
        let _ = sched_setaffinity(None, &own);
    }
}
