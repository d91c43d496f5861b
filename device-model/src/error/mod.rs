//! Everything that can go wrong, as typed values from which statuses, errnos and findings derive.

mod admin;
mod advice;
mod completion;
mod finding;
mod violation;

pub use self::admin::{AdminError, Errno};
pub(crate) use self::admin::{missing, require, require_object, require_support, require_unused};
pub use self::advice::cure_for_shortage;
pub use self::completion::{
    AccessError, FailedWr, Nak, PageListError, RequestName, WcError, WqeError, WrKind,
};
pub use self::finding::{FindingKind, Severity};
pub use self::violation::{Origin, Violation};
