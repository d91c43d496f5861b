//! Locking without an `unwrap` at each use.

use std::sync::{Mutex, MutexGuard};

/// Locks `mutex`. The [panic hook](crate::panic) lets nothing of ours unwind, so poison is itself a bug.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a thread panicked while it held this lock")
}
