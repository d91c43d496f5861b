//! Chooses keys and QP numbers that differ between cards, and between hosts.
//!
//! Hosts start without knowing of each other. Each draws on one of [`MAX_HOSTS`] *shares* of the numbers, and if
//! two with the same share meet, one moves to another.

use std::collections::VecDeque;

use az::{Az, WrappingAs};
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Key, QpNumber};
use softefa_device_model::objects::arbitrary;
use softefa_fabric::control::protocol::KEY_BLOCK;
use softefa_fabric::topology::{HostId, MAX_CARDS, MAX_HOSTS, QP_TABLE_SIZE};

/// The blocks start at the second, so that no key is zero.
const FIRST_KEY_BLOCK: usize = (arbitrary::FIRST_KEY / KEY_BLOCK - 1) as usize;
const FIRST_QP_RANGE: usize = arbitrary::FIRST_QP as usize / QP_TABLE_SIZE;
const QP_RANGES: usize = (1 << u16::BITS) / QP_TABLE_SIZE;
/// Cards with the same range of QP numbers start this far apart in it.
const QP_STRIDE: usize = QP_TABLE_SIZE * QP_RANGES / MAX_CARDS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Share {
    number: u8,
    /// The host has handed out a key or a QP number.
    pub is_in_use: bool,
}

impl Share {
    /// Returns the share to which the host `own` must move, given those of the `others`. A host whose numbers
    /// are in use stays, unless the other's are too.
    pub fn after_meeting(self, own: HostId, others: &[(HostId, Self)]) -> Option<Self> {
        let outranks = |&(host, its): &(HostId, Self)| {
            its.number == self.number && (its.is_in_use, host) > (self.is_in_use, own)
        };
        let is_free = |number: &u8| others.iter().all(|(_, its)| its.number != *number);
        let number = (0..MAX_HOSTS.az()).find(is_free).filter(|_| others.iter().any(outranks))?;
        Some(Self { number, ..self })
    }

    /// `card` counts only this host's cards. The lowest shares lie furthest apart, so the ranges of a small
    /// fabric do not overlap at all.
    pub fn qp_numbers(self, card: usize) -> impl Iterator<Item = QpNumber> + Clone + use<> {
        let ranges = QP_RANGES / MAX_HOSTS;
        let first = usize::from(self.number.reverse_bits());
        qp_numbers(first + card, card / ranges)
    }
}

/// Returns the QP numbers of a card on a fabric that has no other hosts.
pub(super) fn qp_numbers_on_one_host(card: usize) -> impl Iterator<Item = QpNumber> + Clone {
    qp_numbers(card, (card + FIRST_QP_RANGE) / QP_RANGES)
}

/// Returns a card's QP numbers, in the order of their use. libfabric's tests expect the lowest that is free.
fn qp_numbers(range: usize, start: usize) -> impl Iterator<Item = QpNumber> + Clone {
    let number =
        move |turn| (FIRST_QP_RANGE + range) * QP_TABLE_SIZE + (start * QP_STRIDE + turn) % QP_TABLE_SIZE;
    (0..QP_TABLE_SIZE).map(move |turn| QpNumber(number(turn).wrapping_as()))
}

/// All cards share one supply, so that a key is never valid on the wrong one.
pub(super) struct KeyBlocks(VecDeque<Key>);

impl Default for KeyBlocks {
    fn default() -> Self {
        let mut free: VecDeque<_> =
            (KEY_BLOCK..1 << Key::BITS).step_by(KEY_BLOCK as usize).map(Key).collect();
        free.rotate_left(FIRST_KEY_BLOCK);
        Self(free)
    }
}

impl KeyBlocks {
    /// A host that has used up its share takes from the others, since failing would be worse.
    pub fn take(&mut self, share: Option<Share>) -> Option<Key> {
        let is_own = |block: &Key| {
            share.is_none_or(|it| (block.0 / KEY_BLOCK) as usize % MAX_HOSTS == usize::from(it.number))
        };
        self.0.remove(self.0.iter().position(is_own).unwrap_or(0))
    }

    pub fn give_back(&mut self, blocks: &[Key]) {
        self.0.extend(blocks);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn shares(count: usize) -> impl Iterator<Item = Share> {
        (0..count.az()).map(|number| Share { number, is_in_use: true })
    }

    #[test]
    fn the_first_qp_numbers_of_all_cards_differ() {
        let numbers: HashSet<_> =
            (0..MAX_CARDS).flat_map(|card| qp_numbers_on_one_host(card).take(8)).collect();
        assert_eq!(numbers.len(), 8 * MAX_CARDS);
    }

    #[test]
    fn the_qp_numbers_of_hosts_differ() {
        for (hosts, cards, qps) in [(64, 128, 8), (64, 4, 256), (8, 32, 256), (2, 128, 256)] {
            let numbers =
                shares(hosts).flat_map(|it| (0..cards).flat_map(move |card| it.qp_numbers(card).take(qps)));
            assert_eq!(numbers.collect::<HashSet<_>>().len(), hosts * cards * qps);
        }
    }

    #[test]
    fn the_keys_of_hosts_differ() {
        let blocks = shares(MAX_HOSTS).flat_map(|share| {
            let mut blocks = KeyBlocks::default();
            (0..255).map(move |_| blocks.take(Some(share)).unwrap())
        });
        assert_eq!(blocks.collect::<HashSet<_>>().len(), 255 * MAX_HOSTS);
    }

    #[test]
    fn hosts_that_start_together_settle_on_different_shares() {
        let mut hosts: Vec<_> = (0..MAX_HOSTS as u64).map(|id| (HostId(id), Share::default())).collect();
        hosts[5].1.is_in_use = true;
        // In each round, all of them move at once.
        for _ in 0..MAX_HOSTS {
            let before = hosts.clone();
            for (own, share) in &mut hosts {
                let others: Vec<_> = before.iter().copied().filter(|it| it.0 != *own).collect();
                *share = share.after_meeting(*own, &others).unwrap_or(*share);
            }
        }
        assert_eq!(hosts.iter().map(|it| it.1.number).collect::<HashSet<_>>().len(), MAX_HOSTS);
        assert_eq!(hosts[5].1.number, 0);
    }
}
