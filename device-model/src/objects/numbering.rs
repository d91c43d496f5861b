//! Chooses the numbers of new objects.

use std::sync::{Arc, Mutex, MutexGuard};

use az::Az;
use rustc_hash::FxHashSet;

use super::arbitrary::FIRST_NUMBER;

/// The numbers of a card's objects. Parts of a card that share these can tell each other's objects from
/// their own, so a program that mixes up two contexts fails as it would on a real card.
#[derive(Clone, Default)]
pub struct Numbering {
    pub(crate) uars: Numbers,
    pub(crate) pds: Numbers,
    pub(crate) cqs: Numbers,
    pub(crate) ahs: Numbers,
    pub(crate) counters: Numbers,
}

/// Hands out numbers in rotation, so that a stale one stays invalid for as long as possible.
#[derive(Clone, Default)]
pub(crate) struct Numbers(Arc<Mutex<Rotation>>);

struct Rotation {
    next: u16,
    in_use: FxHashSet<u16>,
}

impl Default for Rotation {
    fn default() -> Self {
        Self { next: FIRST_NUMBER, in_use: FxHashSet::default() }
    }
}

impl Numbers {
    fn rotation(&self) -> MutexGuard<'_, Rotation> {
        self.0.lock().expect("no holder of this lock panics")
    }

    /// Returns the number that is next in turn. It stays free until [`Numbers::take`].
    pub fn next_free(&self, limit: u32) -> Option<u16> {
        let (limit, Rotation { next, in_use }) = (limit.min(u16::MAX.into()), &*self.rotation());
        (0..limit).map(|i| ((u32::from(*next) + i) % limit).az()).find(|number| !in_use.contains(number))
    }

    pub fn take(&self, number: u16) {
        let rotation = &mut *self.rotation();
        rotation.next = number + 1;
        rotation.in_use.insert(number);
    }

    pub fn give_back(&self, number: u16) {
        self.rotation().in_use.remove(&number);
    }
}
