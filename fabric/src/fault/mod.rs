//! Making the fabric misbehave.
//!
//! The hub keeps the rules in a `rule_set` and publishes them as a `table`. Each process has a
//! `injector`, which applies them to what that process sends and commands.

pub(crate) mod board;
mod grammar;
pub(crate) mod judge;
mod rule;
pub(crate) mod table;

pub use board::ListedRule;
pub use grammar::BadRule;
pub use rule::Rule;
pub use table::{Placement, SecurityGroup};

pub const MAX_RULES: usize = 256;

/// Nanoseconds on the clock that all of a machine's processes share.
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
