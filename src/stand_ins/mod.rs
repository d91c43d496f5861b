//! The programs that `softefa` acts as when it is started under their names.

pub mod nvidia;
pub mod ssh;
