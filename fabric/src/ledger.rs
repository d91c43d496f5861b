//! What a process writes down about itself, usable beside its port.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use softefa_device_model::{Departure, Gid, Operation};

use crate::account::Account;
use crate::capture::Tap;
use crate::directory::Directory;
use crate::journal::GROUPS;
use crate::shared::Shared;
use crate::{CardAccount, Group, Item, Note};

pub struct Ledger {
    pub(crate) account: Shared<Account>,
    directory: Arc<Shared<Directory>>,
    /// Each with its place in the journal.
    groups: Mutex<FxHashMap<Group<&'static str>, usize>>,
    is_capturing: bool,
    tap: Mutex<Option<Tap>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Ledger {
    pub(crate) fn new(account: Shared<Account>, directory: Arc<Shared<Directory>>, tap: Option<Tap>) -> Self {
        Self { account, directory, groups: Mutex::default(), is_capturing: tap.is_some(), tap: tap.into() }
    }

    pub fn card(&self, card: usize) -> &CardAccount {
        &self.account.cards[card]
    }

    #[inline]
    pub fn count_served(&self, card: usize, requester: Gid, operation: Operation, length: u32) {
        self.directory.card(requester).inspect(|&it| self.card(card).count_served(it, operation, length));
    }

    /// Counts a finding. Only the first of its group is described.
    #[cold]
    pub fn record(&self, group: Group<&'static str>, describe: impl FnOnce() -> Note) {
        let mut groups = locked(&self.groups);
        let next = groups.len();
        if next < GROUPS && !groups.contains_key(&group) {
            self.account.journal.begin(next, &group, describe());
            groups.insert(group.clone(), next);
        }
        groups.get(&group).inspect(|&&index| self.account.journal.count(index));
    }

    /// `place` is one of the lowest that are free, or the item's own.
    pub fn list(&self, place: usize, card: usize, item: Item) {
        self.account.inventory.set(place, Some((card, item)));
    }

    pub fn unlist(&self, place: usize) {
        self.account.inventory.set(place, None);
    }

    #[inline]
    pub fn capture(&self, own: Gid, packet: &Departure) {
        if self.is_capturing {
            locked(&self.tap).as_ref().inspect(|tap| tap.note(own, packet));
        }
    }

    /// For a process that is about to exit.
    pub fn finish_capture(&self) {
        locked(&self.tap).take();
    }
}
