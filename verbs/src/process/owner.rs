//! Which process the state in this memory belongs to.
//!
//! libc's `fork` runs handlers that give a child a fresh start. `_Fork` and a raw `clone` do not, so such a
//! child has its parent's state, but none of the threads and mappings that the state refers to.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use softefa_os::pid::own_pid;

/// This is the id of the process that has attached, or zero.
static OWNER: AtomicI32 = AtomicI32::new(0);

pub(super) fn set_attached(is_attached: bool) {
    OWNER.store(if is_attached { own_pid() } else { 0 }, Relaxed);
}

pub fn is_attached() -> bool {
    OWNER.load(Relaxed) == own_pid()
}

pub(super) fn is_another_process() -> bool {
    ![0, own_pid()].contains(&OWNER.load(Relaxed))
}
