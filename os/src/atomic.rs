//! The atomic word that rings and wakers use. It is a trait so that loom can check the code that ships.

use std::sync::atomic::Ordering;

pub trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    fn swap(&self, value: u32, order: Ordering) -> u32;
    /// Stores `value` if the word holds `expected`, with relaxed ordering.
    fn replace_if(&self, expected: u32, value: u32);
    fn fence(&self, order: Ordering);
}

macro_rules! word_of {
    ($library:ident) => {
        impl Word for $library::sync::atomic::AtomicU32 {
            #[inline]
            fn load(&self, order: Ordering) -> u32 {
                self.load(order)
            }

            #[inline]
            fn store(&self, value: u32, order: Ordering) {
                self.store(value, order);
            }

            #[inline]
            fn swap(&self, value: u32, order: Ordering) -> u32 {
                self.swap(value, order)
            }

            fn replace_if(&self, expected: u32, value: u32) {
                let _ = self.compare_exchange(expected, value, Ordering::Relaxed, Ordering::Relaxed);
            }

            #[inline]
            fn fence(&self, order: Ordering) {
                $library::sync::atomic::fence(order);
            }
        }
    };
}

word_of!(std);
#[cfg(feature = "loom")]
word_of!(loom);
