//! The constants of Valgrind and Linux that this crate needs and `libc` lacks.

/// This is `VG_USERREQ__RUNNING_ON_VALGRIND` in `valgrind.h`.
pub const RUNNING_ON_VALGRIND: usize = 0x1001;
/// This is `VG_USERREQ__MAKE_MEM_DEFINED_IF_ADDRESSABLE` in `memcheck.h`.
pub const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = 0x4d43_000b;

/// This is `TCP_LISTEN` in `netinet/tcp.h`, the state of a listening socket in `/proc/net/tcp`.
pub const TCP_LISTEN: u8 = 10;
