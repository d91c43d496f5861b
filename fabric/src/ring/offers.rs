//! Makes offers of rings wait their turn.
//!
//! An offer carries a descriptor, which counts against `ulimit -n` until it has been taken. An all-to-all
//! makes an offer for each pair of processes, so each recipient admits only a few at a time.

use std::sync::atomic::AtomicU32;

use softefa_os::atomic::Word;
use zerocopy::FromBytes;

/// All the processes of a host together admit about this many offers.
const OFFERS_ON_HOST: u32 = 512;
const MOST_FOR_ONE: u32 = 64;

/// Counts the offers that are on their way to one process.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct OfferQueue<W = AtomicU32>(pub(super) W);

impl<W: Word> OfferQueue<W> {
    /// Says whether the caller may make an offer now, on a host with that many `processes`.
    pub(crate) fn join(&self, processes: u32) -> bool {
        let room = (OFFERS_ON_HOST / processes.max(1)).clamp(1, MOST_FOR_ONE);
        self.0.update_with(&|waiting| (waiting < room).then(|| waiting + 1))
    }

    /// Counts an offer that has arrived, or that never will. A count that a dead or wild process has left
    /// too high comes down within a bounded number of calls.
    pub(crate) fn leave(&self) {
        self.0.update_with(&|waiting| waiting.min(MOST_FOR_ONE).checked_sub(1));
    }
}
