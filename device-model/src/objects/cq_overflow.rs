//! Decides when a CQ has certainly overflowed.
//!
//! The consumer index in the doorbell says little. libefa and libfabric leave it stale whenever a batch of
//! polls empties the ring, and efa.ko writes it only to arm. So an overflow needs one of three proofs: every
//! poll is counted, software has never looked at the ring, or an index was already too old when it was
//! written.

use az::WrappingAs;

use super::config::CqConfig;
use crate::abi::io::CqDoorbell;
use crate::platform::Memory;

/// What a poll that has returned took from the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    Exactly(u32),
    /// It took some entries, and may have emptied the ring.
    UpToAll,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Reader {
    /// No reported poll has found anything, and the ring has not wrapped.
    #[default]
    Unknown,
    /// Software has consumed this many entries at most.
    Counted(u32),
    /// Software reads the ring without its polls being reported.
    Unreported,
}

#[derive(Default)]
pub(crate) struct OverflowDetector {
    reader: Reader,
    polls_in_progress: u32,
    has_counted_a_poll: bool,
    /// This is the doorbell that software last wrote.
    doorbell: Option<CqDoorbell>,
    /// This many entries had been written when the doorbell was last looked at.
    produced_at_look: u32,
}

impl OverflowDetector {
    pub fn sees_polls(&self) -> bool {
        self.has_counted_a_poll
    }

    pub fn begin_poll(&mut self) {
        self.polls_in_progress += 1;
    }

    pub fn end_poll(&mut self, polled: Polled, produced: u32) {
        self.polls_in_progress = self.polls_in_progress.saturating_sub(1);
        self.has_counted_a_poll |= polled != Polled::Exactly(0);
        self.reader = match (self.reader, polled) {
            (Reader::Unreported, _) | (_, Polled::Exactly(0)) => self.reader,
            (_, Polled::UpToAll) => Reader::Counted(produced),
            (Reader::Unknown, Polled::Exactly(count)) => Reader::Counted(count),
            (Reader::Counted(before), Polled::Exactly(count)) => Reader::Counted(before.wrapping_add(count)),
        };
    }

    /// Returns whether the entry that follows `produced` others overwrites one that is certainly unread.
    pub fn is_full(&mut self, memory: &impl Memory, config: &CqConfig, room: u32, produced: u32) -> bool {
        if self.reader == Reader::Unknown {
            // A ring in software's own memory can be read in ways that nobody sees.
            if config.ring.backing != config.doorbell.backing {
                self.reader = Reader::Unreported;
            } else if produced == 0 {
                memory.forget_reads(config.ring);
            } else if produced >= room && self.polls_in_progress == 0 {
                self.reader =
                    if memory.is_unread(config.ring) { Reader::Counted(0) } else { Reader::Unreported };
            }
        }
        let Reader::Counted(consumed) = self.reader else { return false };
        // A poll that is slow to be reported has been counted already if another has emptied the ring.
        let unread = produced.wrapping_sub(consumed).cast_signed();
        self.polls_in_progress == 0 && unread >= room.cast_signed()
    }

    /// Takes what the doorbell holds, if anything. Returns whether that shows an overflow which has happened
    /// earlier, and which [`OverflowDetector::is_full`] could not see.
    pub fn has_overflowed(&mut self, doorbell: Option<CqDoorbell>, depth: u32, produced: u32) -> bool {
        let produced_since = produced.wrapping_sub(std::mem::replace(&mut self.produced_at_look, produced));
        let Some(written) = doorbell.filter(|&it| Some(it) != self.doorbell) else { return false };
        let previous = self.doorbell.replace(written);
        // libefa arms without the CQ's lock, so another thread may have polled since it read the index.
        let is_current = !written.arms() || previous.is_some_and(|it| it.consumed() == written.consumed());
        let unread = u32::from(produced.wrapping_as::<u16>().wrapping_sub(written.consumed()));
        is_current && self.reader == Reader::Unreported && unread.saturating_sub(produced_since) > depth
    }
}
