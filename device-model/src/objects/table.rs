//! A map for the lookups that every packet makes.

use std::cell::Cell;
use std::hash::Hash;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use az::WrappingAs;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::abi::{AhNumber, CqNumber, Gid, Key, PdNumber, QpNumber};

/// A key whose low byte mostly differs from that of the others in its table.
pub(crate) trait TableKey: Copy + Eq + Hash {
    fn low_byte(&self) -> u8;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl TableKey for $number {
            #[inline]
            fn low_byte(&self) -> u8 {
                self.0.wrapping_as()
            }
        }
    )*};
}

numbers!(AhNumber, CqNumber, Key, QpNumber);

impl TableKey for (PdNumber, Gid) {
    #[inline]
    fn low_byte(&self) -> u8 {
        self.1.0[15]
    }
}

/// Remembers where it last found a key with each low byte, and so seldom hashes. A hint is checked before
/// it is used, so no change to the map can make a lookup wrong.
pub(crate) struct Table<K, V> {
    map: IndexMap<K, V, FxBuildHasher>,
    /// A table that was never used has none.
    hints: Option<Box<[Cell<u32>; 256]>>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { map: IndexMap::default(), hints: None }
    }
}

impl<K: TableKey, V> Table<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        self.hints.get_or_insert_with(|| Box::new([const { Cell::new(0) }; _]));
        self.map.insert(key, value);
    }

    #[inline(always)]
    pub fn index_of(&self, key: &K) -> Option<usize> {
        let hint = &self.hints.as_ref()?[usize::from(key.low_byte())];
        let index = hint.get() as usize;
        match self.map.get_index(index) {
            Some((found, _)) if found == key => Some(index),
            _ => self.search(*key, hint),
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&self, key: K, hint: &Cell<u32>) -> Option<usize> {
        self.map.get_index_of(&key).inspect(|&index| hint.set(index.wrapping_as()))
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        Some(self.map.get_index(self.index_of(key)?)?.1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let index = self.index_of(key)?;
        Some(self.map.get_index_mut(index)?.1)
    }
}

impl<K: TableKey, V> Index<&K> for Table<K, V> {
    type Output = V;

    #[inline(always)]
    fn index(&self, key: &K) -> &V {
        self.get(key).expect("the object exists")
    }
}

impl<K: TableKey, V> IndexMut<&K> for Table<K, V> {
    #[inline(always)]
    fn index_mut(&mut self, key: &K) -> &mut V {
        self.get_mut(key).expect("the object exists")
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = IndexMap<K, V, FxBuildHasher>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K, V> DerefMut for Table<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_hint_finds_neither_a_removed_key_nor_its_neighbour() {
        let mut table = Table::default();
        let keys = [Key(1), Key(0x101), Key(2)];
        keys.iter().for_each(|key| table.insert(*key, key.0));
        assert_eq!(keys.map(|key| table[&key]), [1, 0x101, 2]);
        table.swap_remove(&Key(0x101));
        assert_eq!(keys.map(|key| table.get(&key).copied()), [Some(1), None, Some(2)]);
    }
}
