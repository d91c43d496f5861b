//! The id of this process.

/// Asks the kernel each time, because a child of `vfork` shares any cached value with its parent.
pub fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}
