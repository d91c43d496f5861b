//! Counts the traffic from this host's cards to those of other hosts.

use std::ops::Range;
use std::sync::Mutex;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::Operation;
use softefa_device_model::platform::Header;
use softefa_fabric::telemetry::{CardSnapshot, Volume};
use softefa_fabric::topology::CardId;
use softefa_os::sync::locked;
use strum::EnumCount;

/// What this host's cards have done on those of others. A target counts it too, but on its own host.
#[derive(Default)]
pub(crate) struct Exports(Mutex<FxHashMap<[CardId; 2], [Volume; Operation::COUNT]>>);

impl Exports {
    /// `cards` are the requester and the target.
    pub fn count(&self, cards: [CardId; 2], header: &Header) {
        if let Some(operation) = header.operation() {
            locked(&self.0).entry(cards).or_default()[operation as usize] +=
                Volume { operations: 1, bytes: header.total_length.into() };
        }
    }

    pub(super) fn forget(&self, numbers: &Range<usize>) {
        locked(&self.0).retain(|cards, _| !cards.iter().any(|card| numbers.contains(&card.index())));
    }

    pub(crate) fn add_to(&self, snapshot: &mut [CardSnapshot]) {
        for (&[from, to], &volumes) in locked(&self.0).iter() {
            snapshot[to.index()].served.insert(from, volumes);
        }
    }
}
