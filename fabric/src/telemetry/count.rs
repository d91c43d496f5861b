//! A number that a process counts in, and the hub reads.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::FromBytes;

/// A count with one writer, which therefore needs no locked instruction.
#[derive(FromBytes)]
#[repr(transparent)]
pub(super) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn add_to(&self, total: &mut u64) {
        *total = total.wrapping_add(self.get());
    }
}
