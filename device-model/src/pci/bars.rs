//! Where each queue's ring and doorbells lie in the BARs.
//!
//! ```text
//! rings      | a ring for each QP |
//! doorbells  | a page for each QP | and each polled CQ | a page for each CQ with events |
//!            |<------------ plain memory ------------->|<------------ trapped --------->|
//! ```
//!
//! Whole pages reach a process, so no two queues share one of 4 KiB. An arm would be lost to the next poll's
//! write if the card only sampled it, so those doorbells are trapped.

use crate::abi::admin::{DOORBELL_BAR, RING_BAR};
use crate::abi::{CqNumber, QpNumber};
use crate::error::AdminError;
use crate::objects::arbitrary;
use crate::platform::{Backing, BufferId};
use crate::profile::{Profile, Resource};

pub const SEND_RINGS: Backing = Backing::Buffer(BufferId(RING_BAR));
pub const DOORBELLS: Backing = Backing::Buffer(BufferId(DOORBELL_BAR));

const PAGE: u64 = 4096;
/// A host or a guest on arm64 maps a BAR in pages of up to this size.
const LARGEST_PAGE: u64 = 64 << 10;

/// Records which queue owns each slot of a BAR.
pub(super) struct BarSlots<T>(Vec<Option<T>>);

impl<T: Copy + PartialEq> BarSlots<T> {
    pub fn find_free(&self, resource: Resource) -> Result<usize, AdminError> {
        self.0.iter().position(Option::is_none).ok_or(AdminError::Exhausted(resource))
    }

    pub fn fill(&mut self, slot: usize, queue: T) {
        self.0[slot] = Some(queue);
    }

    pub fn release(&mut self, queue: T) {
        for slot in &mut self.0 {
            if *slot == Some(queue) {
                *slot = None;
            }
        }
    }
}

pub struct Bars {
    ring_size: u64,
    pub(super) qps: BarSlots<QpNumber>,
    pub(super) cqs: BarSlots<CqNumber>,
}

impl Bars {
    pub(super) fn new(profile: &Profile) -> Self {
        Self {
            ring_size: u64::from(arbitrary::SEND_RING + profile.max_llq_size).next_multiple_of(PAGE),
            qps: BarSlots(vec![None; profile.max_qp as usize]),
            cqs: BarSlots(vec![None; profile.max_cq as usize]),
        }
    }

    pub fn ring_bytes(&self) -> u64 {
        self.send_ring(self.qps.0.len()).next_power_of_two().max(LARGEST_PAGE)
    }

    pub fn doorbell_bytes(&self) -> u64 {
        2 * self.shared_doorbell_bytes()
    }

    /// Returns the size of the first part of the doorbell BAR, which is plain memory that the card samples.
    pub fn shared_doorbell_bytes(&self) -> u64 {
        ((self.qps.0.len() + self.cqs.0.len()) as u64 * PAGE).next_power_of_two().max(LARGEST_PAGE)
    }

    pub(super) fn send_ring(&self, slot: usize) -> u64 {
        slot as u64 * self.ring_size + u64::from(arbitrary::SEND_RING)
    }

    pub(super) fn sq_doorbell(&self, slot: usize) -> u64 {
        slot as u64 * PAGE + u64::from(arbitrary::SEND_DOORBELL)
    }

    pub(super) fn rq_doorbell(&self, slot: usize) -> u64 {
        slot as u64 * PAGE + u64::from(arbitrary::RECEIVE_DOORBELL)
    }

    pub(super) fn cq_doorbell(&self, slot: usize, has_events: bool) -> u64 {
        slot as u64 * PAGE
            + u64::from(arbitrary::CQ_DOORBELL)
            + if has_events { self.shared_doorbell_bytes() } else { self.qps.0.len() as u64 * PAGE }
    }

    pub(super) fn cq_with_doorbell(&self, offset: u64) -> Option<CqNumber> {
        let within = offset.checked_sub(self.cq_doorbell(0, true)).filter(|within| within % PAGE == 0)?;
        *self.cqs.0.get((within / PAGE) as usize)?
    }
}
