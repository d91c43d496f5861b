//! softefa's own exit statuses, which are those of `timeout` and `env`.

pub const TIMED_OUT: u8 = 124;
pub const FAILED: u8 = softefa_os::panic::EXIT_STATUS;
pub const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;
/// A shell gives this for a process that SIGKILL has ended.
pub const KILLED: u8 = 137;
