//! A completion ring, and the events that software arms on it.

use az::{SaturatingAs, WrappingAs};
use zerocopy::{IntoBytes, transmute};

use super::arbitrary::UNUSED_BYTE;
use super::config::{CqConfig, QueueType};
use super::cq_overflow::{OverflowDetector, Polled};
use crate::abi::io::{CqDoorbell, Cqe};
use crate::abi::{CqNumber, QpNumber};
use crate::error::Violation;
use crate::platform::{DmaFault, Memory, Observer, Platform, publish};
use crate::profile::Profile;

/// The card leaves this in the doorbell after each read, so that any write shows. Software never sets these
/// bits.
const DOORBELL_SEEN: u32 = CqDoorbell::RESERVED;

/// A CQE starts as this, and each completion fills in only the fields that have a meaning for it.
pub(crate) const BLANK_CQE: Cqe = {
    let unused: Cqe = transmute!([UNUSED_BYTE; size_of::<Cqe>()]);
    Cqe { status: 0, flags: 0, ..unused }
};

pub(crate) struct CompletionQueue {
    number: CqNumber,
    pub config: CqConfig,
    /// This counts the CQEs of all sub-CQs, as the doorbell does.
    produced: u32,
    produced_by_sub_cq: [u32; Profile::MAX_SUB_CQS as usize],
    /// Nothing has shown yet that software reads the ring.
    may_be_unread: bool,
    /// This was the value of `produced` at the last event.
    produced_at_event: u32,
    /// This is the consumer index that software last wrote, if it has written one.
    consumed: Option<u16>,
    /// Software may have read this many CQEs without saying so.
    assumed_read: u32,
    /// Only a card with checks enabled has this.
    overflows: Option<OverflowDetector>,
    /// With checks enabled, this is the QP of the latest entry.
    latest_qp: QpNumber,
    events_raised: u8,
    armed: bool,
    /// Every arm is reported through [`CompletionQueue::arm`], so none needs to be guessed.
    pub arms_are_trapped: bool,
}

impl CompletionQueue {
    pub fn new(platform: &impl Platform, number: CqNumber, config: CqConfig) -> Result<Self, DmaFault> {
        platform.memory().store_word(config.doorbell, DOORBELL_SEEN)?;
        Ok(Self {
            number,
            config,
            produced: 0,
            produced_by_sub_cq: [0; _],
            may_be_unread: config.ring.backing == config.doorbell.backing,
            produced_at_event: 0,
            consumed: None,
            assumed_read: 0,
            overflows: None,
            latest_qp: QpNumber(0),
            events_raised: 0,
            armed: false,
            arms_are_trapped: false,
        })
    }

    /// Returns how many CQEs are unread, and the index of the first.
    pub fn unread(&self, memory: &impl Memory) -> (u16, u16) {
        let rung = memory.load_word(self.config.doorbell).ok().filter(|&word| word != DOORBELL_SEEN);
        let consumed = rung.map(|word| CqDoorbell(word).consumed()).or(self.consumed).unwrap_or(0);
        let produced: u16 = self.produced.wrapping_as();
        let count = produced
            .wrapping_sub(consumed)
            .min(self.produced.wrapping_sub(self.assumed_read).saturating_as());
        (count, produced.wrapping_sub(count))
    }

    pub fn assume_read(&mut self) {
        self.assumed_read = self.produced;
    }

    pub fn is_armed(&self) -> bool {
        self.armed
    }

    pub fn enable_checks(&mut self) {
        self.overflows.get_or_insert_default();
    }

    pub fn begin_poll(&mut self) {
        if let Some(overflows) = &mut self.overflows {
            overflows.begin_poll();
        }
    }

    pub fn end_poll(&mut self, polled: Polled) {
        if let Some(overflows) = &mut self.overflows {
            overflows.end_poll(polled, self.produced);
        }
    }

    /// Returns how many unread CQEs may be left before one for `sub_cq` certainly has no room. Nothing shows which
    /// sub-CQ a poll has read, so this is exact only while all CQEs go to one.
    pub fn room_in(&self, sub_cq: u16) -> u32 {
        let is_only_one =
            self.produced_by_sub_cq[usize::from(sub_cq % Profile::MAX_SUB_CQS)] == self.produced;
        if is_only_one { self.config.depth } else { self.config.capacity() }
    }

    /// Says whether another CQE would certainly overwrite one that is unread.
    #[inline]
    pub fn is_certainly_full(&mut self, memory: &impl Memory, room: u32) -> bool {
        if let Some(overflows) = self.overflows.as_mut().filter(|it| it.sees_polls()) {
            return overflows.is_full(memory, &self.config, room, self.produced);
        }
        if !self.may_be_unread || self.produced < room {
            return false;
        }
        self.may_be_unread = memory.is_unread(self.config.ring);
        self.may_be_unread
    }

    #[cold]
    fn check_room(&mut self, platform: &impl Platform, qp: QpNumber, sub_cq: u16) {
        self.inspect_doorbell(platform);
        let room = self.room_in(sub_cq);
        self.latest_qp = qp;
        if let Some(overflows) = &mut self.overflows
            && overflows.is_full(platform.memory(), &self.config, room, self.produced)
        {
            self.report_overflow(platform, room);
        }
    }

    /// Looks for a sign of an overflow in the doorbell, and leaves the doorbell as it is.
    pub fn inspect_doorbell(&mut self, platform: &impl Platform) {
        let word = platform.memory().load_word(self.config.doorbell).ok();
        self.judge_doorbell(platform, word.filter(|&word| word != DOORBELL_SEEN).map(CqDoorbell));
    }

    fn judge_doorbell(&mut self, platform: &impl Platform, doorbell: Option<CqDoorbell>) {
        let room = (0..self.config.sub_cqs).map(|it| self.room_in(it)).min().unwrap_or(0);
        if let Some(overflows) = &mut self.overflows
            && overflows.has_overflowed(doorbell, room, self.produced)
        {
            self.report_overflow(platform, room);
        }
    }

    fn report_overflow(&self, platform: &impl Platform, depth: u32) {
        let (cq, qp) = (self.number, self.latest_qp);
        platform.observer().warn(Violation::CqOverflow { cq, qp, depth });
    }

    #[cold]
    fn report_unmapped(&self, platform: &impl Platform) {
        let address = self.config.ring.offset;
        platform.observer().warn(Violation::Unmapped { what: "a completion queue", address });
    }

    /// Appends an entry. The consumer index is not reliable, so a full ring is overrun.
    #[inline(always)]
    pub fn push(&mut self, platform: &impl Platform, mut cqe: Cqe) {
        let CqConfig { ring, depth, entry_size, .. } = self.config;
        let queue = if cqe.flags & Cqe::SEND_QUEUE != 0 { QueueType::Send } else { QueueType::Receive };
        let sub_cq = self.config.sub_cq_of(QpNumber(cqe.qp_num.get()), queue);
        if self.overflows.is_some() {
            self.check_room(platform, QpNumber(cqe.qp_num.get()), sub_cq);
        }
        let position = &mut self.produced_by_sub_cq[usize::from(sub_cq % Profile::MAX_SUB_CQS)];
        if *position & depth == 0 {
            cqe.flags |= Cqe::PHASE;
        }
        let slot = ring.plus(u64::from((u32::from(sub_cq) * depth + (*position & (depth - 1))) * entry_size));
        *position = position.wrapping_add(1);
        self.produced = self.produced.wrapping_add(1);

        if publish(platform.memory(), slot, &mut cqe.as_mut_bytes()[..entry_size as usize], 0).is_err() {
            self.report_unmapped(platform);
        } else if self.armed {
            self.raise_event(platform);
        }
    }

    /// Looks at a doorbell that is plain memory.
    ///
    /// Polling writes the same word without the arm bit, and may have covered an arm. A lost arm
    /// is a hang and a spare event is harmless, so such a write arms too, unless software still has
    /// an event to wake it.
    pub fn sample_doorbell(&mut self, platform: &impl Platform) -> bool {
        let Some(doorbell) = self.take_doorbell(platform) else { return false };
        let may_hide_an_arm =
            !self.arms_are_trapped && doorbell.cmd_sn() == self.events_raised % CqDoorbell::CMD_SN_MODULUS;
        if doorbell.arms() || may_hide_an_arm {
            self.arm_at(platform, doorbell);
        }
        true
    }

    /// Arms the queue, as software has just asked, whatever the doorbell holds by now.
    pub fn arm(&mut self, platform: &impl Platform) {
        if let Some(doorbell) = self.take_doorbell(platform) {
            self.arm_at(platform, doorbell);
        }
    }

    fn take_doorbell(&mut self, platform: &impl Platform) -> Option<CqDoorbell> {
        if platform.memory().load_word(self.config.doorbell).ok()? == DOORBELL_SEEN {
            return None;
        }
        let doorbell = CqDoorbell(platform.memory().swap_word(self.config.doorbell, DOORBELL_SEEN).ok()?);
        self.consumed = Some(doorbell.consumed());
        self.judge_doorbell(platform, Some(doorbell));
        Some(doorbell)
    }

    /// Arms the queue. Unread entries raise the event at once, unless an event has been raised since they
    /// were written: perftest arms before it polls, and takes every event for a new entry.
    fn arm_at(&mut self, platform: &impl Platform, doorbell: CqDoorbell) {
        self.armed = self.config.interrupts;
        if self.armed
            && doorbell.consumed() != self.produced.wrapping_as::<u16>()
            && self.produced_at_event != self.produced
        {
            self.raise_event(platform);
        }
    }

    #[inline(never)]
    fn raise_event(&mut self, platform: &impl Platform) {
        self.armed = false;
        self.produced_at_event = self.produced;
        self.events_raised = self.events_raised.wrapping_add(1);
        platform.interrupt(self.number);
    }
}
