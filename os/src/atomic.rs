//! The atomic word that rings and wakers use. It is a trait so that loom can check the code that ships.

use std::sync::atomic::Ordering;

pub trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    fn swap(&self, value: u32, order: Ordering) -> u32;
    fn set_bits(&self, bits: u32, order: Ordering);
    /// Stores `value` if the word holds `expected`, with relaxed ordering.
    fn replace_if(&self, expected: u32, value: u32);
    /// Stores what `change` makes of the word, with relaxed ordering. Says whether it made anything.
    fn update_with(&self, change: &dyn Fn(u32) -> Option<u32>) -> bool;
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

            fn set_bits(&self, bits: u32, order: Ordering) {
                self.fetch_or(bits, order);
            }

            fn replace_if(&self, expected: u32, value: u32) {
                let _ = self.compare_exchange(expected, value, Ordering::Relaxed, Ordering::Relaxed);
            }

            fn update_with(&self, change: &dyn Fn(u32) -> Option<u32>) -> bool {
                self.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).is_ok()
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
