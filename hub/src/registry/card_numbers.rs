//! Which card numbers are free. The cards of a node have consecutive ones.

use std::collections::VecDeque;
use std::ops::Range;

use softefa_fabric::topology::MAX_CARDS;

/// The numbers of this many removed nodes rest, unless the fabric needs them. Late packets then reach no new
/// card, and a run that has used a removed node can still report on it.
const RESTING_NODES: usize = 64;

#[derive(Clone)]
pub(super) struct CardNumbers {
    is_free: Vec<bool>,
    /// The oldest comes first.
    resting: VecDeque<Range<usize>>,
}

impl Default for CardNumbers {
    fn default() -> Self {
        Self { is_free: vec![true; MAX_CARDS], resting: VecDeque::new() }
    }
}

impl CardNumbers {
    /// Returns the lowest free numbers, so that the tables which they index stay small.
    pub fn find(&self, count: usize) -> Option<Range<usize>> {
        let first = self.is_free.windows(count).position(|numbers| !numbers.contains(&false))?;
        Some(first..first + count)
    }

    /// Says whether there would be room once the resting numbers and `others` were free.
    pub fn would_fit(&self, count: usize, others: impl Iterator<Item = Range<usize>>) -> bool {
        let mut all = self.clone();
        self.resting.iter().cloned().chain(others).for_each(|numbers| all.is_free[numbers].fill(true));
        all.find(count).is_some()
    }

    pub fn take(&mut self, numbers: Range<usize>) {
        self.is_free[numbers].fill(false);
    }

    pub fn rest(&mut self, numbers: Range<usize>) {
        self.resting.push_back(numbers);
    }

    pub fn are_too_many_resting(&self) -> bool {
        self.resting.len() > RESTING_NODES
    }

    /// Frees the numbers that have rested longest, and returns them.
    pub fn free_oldest(&mut self) -> Option<Range<usize>> {
        self.resting.pop_front().inspect(|numbers| self.is_free[numbers.clone()].fill(true))
    }
}
