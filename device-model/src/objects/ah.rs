//! Address handles, looked up by number when sending and by address when receiving.

use std::collections::VecDeque;
use std::time::Duration;

use super::table::Table;
use crate::abi::{AhNumber, Gid, PdNumber};

struct Handle {
    pd: PdNumber,
    destination: Gid,
    references: u32,
    has_acked: bool,
}

#[derive(Default)]
pub(crate) struct AddressHandles {
    by_number: Table<AhNumber, Handle>,
    by_address: Table<(PdNumber, Gid), AhNumber>,
    /// The receiving side of the card learns of each of these AHs at the time beside it, the earliest first.
    unlearned: VecDeque<(Duration, AhNumber)>,
}

impl AddressHandles {
    /// Returns the AH's destination, and whether that has ever acknowledged a packet.
    #[inline]
    pub fn destination(&self, pd: PdNumber, ah: AhNumber) -> Option<(&Gid, bool)> {
        self.by_number
            .get(&ah)
            .filter(|handle| handle.pd == pd)
            .map(|handle| (&handle.destination, handle.has_acked))
    }

    pub fn has_acked(&self, ah: AhNumber) -> bool {
        self.by_number.get(&ah).is_some_and(|handle| handle.has_acked)
    }

    pub fn note_ack(&mut self, ah: AhNumber) {
        if let Some(handle) = self.by_number.get_mut(&ah) {
            handle.has_acked = true;
        }
    }

    #[inline]
    pub fn find(&self, pd: PdNumber, card: Gid) -> Option<AhNumber> {
        self.by_address.get(&(pd, card)).copied()
    }

    /// Says whether the AH is so new that a receive does not report it yet. It seldom needs the time.
    #[inline]
    pub fn is_unlearned(&mut self, ah: AhNumber, now: impl FnOnce() -> Duration) -> bool {
        if self.unlearned.is_empty() {
            return false;
        }
        self.learn(now());
        self.unlearned.iter().any(|&(_, unlearned)| unlearned == ah)
    }

    #[cold]
    fn learn(&mut self, now: Duration) {
        self.unlearned.drain(..self.unlearned.partition_point(|&(due, _)| due <= now));
    }

    pub fn learn_later(&mut self, ah: AhNumber, now: Duration, delay: Duration) {
        self.learn(now);
        self.unlearned.push_back((now + delay, ah));
    }

    pub fn count(&self) -> usize {
        self.by_number.len()
    }

    pub fn any_in(&self, pd: PdNumber) -> bool {
        self.by_number.values().any(|handle| handle.pd == pd)
    }

    /// Takes another reference to the domain's handle for `card`, if it has one.
    pub fn share(&mut self, pd: PdNumber, card: Gid) -> Option<AhNumber> {
        let number = self.find(pd, card)?;
        self.by_number.get_mut(&number)?.references += 1;
        Some(number)
    }

    pub fn insert(&mut self, number: AhNumber, pd: PdNumber, destination: Gid) {
        self.by_number.insert(number, Handle { pd, destination, references: 1, has_acked: false });
        self.by_address.insert((pd, destination), number);
    }

    /// Drops one reference and returns how many are left, or `None` if the PD has no such AH.
    pub fn release(&mut self, pd: PdNumber, ah: AhNumber) -> Option<u32> {
        let handle = self.by_number.get_mut(&ah).filter(|handle| handle.pd == pd)?;
        handle.references -= 1;
        let left = handle.references;
        if left == 0 {
            self.by_address.swap_remove(&(pd, handle.destination));
            self.by_number.swap_remove(&ah);
        }
        Some(left)
    }
}
