//! Host memory that CUDA knows of.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::context::Context;
use crate::status::{Error, Result, require, require_or};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The stand-in allocated it.
    Cuda,
    /// The program has only registered it.
    Program,
}

pub struct Pinned {
    pub range: Range<u64>,
    pub context: Context,
    owner: Owner,
}

#[derive(Default)]
pub struct PinnedRanges(BTreeMap<u64, Pinned>);

impl PinnedRanges {
    pub fn find(&self, address: u64) -> Option<&Pinned> {
        self.0.range(..=address).next_back().map(|(_, it)| it).filter(|it| it.range.contains(&address))
    }

    pub fn insert(&mut self, start: u64, length: u64, context: Context, owner: Owner) -> Result {
        require(start != 0 && length > 0)?;
        let range = start..start.checked_add(length).ok_or(Error::InvalidValue)?;
        let is_new = self.0.range(..range.end).next_back().is_none_or(|(_, it)| it.range.end <= start);
        require_or(is_new, Error::AlreadyRegistered)?;
        self.0.insert(start, Pinned { range, context, owner });
        Ok(())
    }

    /// Returns whether there was such a range.
    pub fn remove(&mut self, start: u64, owner: Owner) -> bool {
        self.0.get(&start).is_some_and(|it| it.owner == owner) && self.0.remove(&start).is_some()
    }
}
