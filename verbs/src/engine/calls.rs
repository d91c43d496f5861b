//! What the hooks note of a program's calls, for the report of a hang. Each note is a store or two, and needs
//! no lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use az::Az;

/// Objects share the entries of a table by the hash of their cookie.
const ENTRIES: usize = 256;

static HAS_POLLED: AtomicBool = AtomicBool::new(false);
static HAS_POLLED_LIBFABRIC: AtomicBool = AtomicBool::new(false);
/// A shared entry makes both CQs count as polled, which at worst hides an unread completion.
static POLLED_EXTENDED: [AtomicBool; ENTRIES] = [const { AtomicBool::new(false) }; ENTRIES];
/// Holds the cookie of each QP that is within a batch. A shared entry at worst hides one of two batches.
static OPEN_BATCHES: [OwnLine; ENTRIES] = [const { OwnLine(AtomicU64::new(0)) }; ENTRIES];
/// Counts the threads that are inside a call of libfabric that waits.
static WAITERS: AtomicUsize = AtomicUsize::new(0);
static SEES_LIBFABRIC: AtomicBool = AtomicBool::new(false);

/// Keeps threads that use different QPs from taking a cache line from each other.
#[repr(align(64))]
struct OwnLine(AtomicU64);

/// Sets a flag that many threads set, and leaves its cache line shared if it is set already.
#[inline]
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

/// This is Fibonacci hashing, since a cookie is an aligned address.
#[inline]
fn entry(cookie: u64) -> usize {
    (cookie.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ENTRIES.ilog2())).az()
}

/// Follows `ibv_poll_cq`, which tells the CQ's doorbell of every CQE that it reads.
#[inline]
pub fn polled() {
    raise(&HAS_POLLED);
}

/// Follows `ibv_start_poll`. libefa does not ring the doorbell after such a poll if it has emptied the CQ.
#[inline]
pub fn polled_extended(cq: u64) {
    polled();
    raise(&POLLED_EXTENDED[entry(cq)]);
}

/// Follows a poll on libfabric's direct data path, which is like an extended poll of any of the CQs.
#[inline]
pub fn polled_libfabric() {
    polled();
    raise(&HAS_POLLED_LIBFABRIC);
}

/// Runs `wait`, a call of libfabric that may poll for a long time without passing a hook.
pub fn while_waiting<T>(wait: impl FnOnce() -> T) -> T {
    /// A thread that is cancelled in the call drops this too.
    struct Waiter;
    impl Drop for Waiter {
        fn drop(&mut self) {
            polled_libfabric();
            WAITERS.fetch_sub(1, Relaxed);
        }
    }
    WAITERS.fetch_add(1, Relaxed);
    let _waiter = Waiter;
    wait()
}

/// Notes that libfabric's polls pass through hooks: its own, or those of libibverbs.
pub fn found_libfabric() {
    SEES_LIBFABRIC.store(true, Relaxed);
}

/// Follows `ibv_wr_start`. Until the batch ends, libefa keeps it in its own memory, where the card cannot see it.
#[inline]
pub fn began_batch(qp: u64) {
    OPEN_BATCHES[entry(qp)].0.store(qp, Relaxed);
}

#[inline]
pub fn ended_batch(qp: u64) {
    OPEN_BATCHES[entry(qp)].0.store(0, Relaxed);
}

pub(crate) fn is_within_batch(qp: u64) -> bool {
    qp != 0 && OPEN_BATCHES[entry(qp)].0.load(Relaxed) == qp
}

pub(crate) fn has_waiters() -> bool {
    WAITERS.load(Relaxed) > 0
}

pub(crate) fn sees_libfabric() -> bool {
    SEES_LIBFABRIC.load(Relaxed)
}

/// Says whether the program has polled since the last call of this function.
pub(crate) fn take_polls() -> bool {
    HAS_POLLED.swap(false, Relaxed) || has_waiters()
}

/// Returns a test for whether a CQ may have been read without its doorbell, since the last call of this function.
pub(crate) fn take_unannounced_polls() -> impl Fn(u64) -> bool {
    let all = HAS_POLLED_LIBFABRIC.swap(false, Relaxed) || has_waiters();
    let some = POLLED_EXTENDED.each_ref().map(|it| it.load(Relaxed) && it.swap(false, Relaxed));
    move |cq| all || some[entry(cq)]
}
