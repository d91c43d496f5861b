//! The arguments and results of the admin commands, in typed form.

use az::Az;

use super::page_list::Layout;
use crate::abi::io::{NARROW_WQE, RxDesc};
use crate::abi::{Access, CqNumber, PdNumber, QpNumber, QpState, Transport, UarNumber};
use crate::platform::Address;

/// A ring that software fills, with the doorbell that counts its entries.
#[derive(Clone, Copy, Debug)]
pub struct WorkQueue {
    pub start: Address,
    /// This is a power of two, or zero.
    pub entries: u32,
    pub entry_size: u32,
    pub doorbell: Address,
}

impl WorkQueue {
    /// Derives the size of a WQE from that of the ring, because no field of the command gives it.
    pub fn for_sends(start: Address, bytes: u32, depth: u32, doorbell: Address) -> Self {
        Self { start, entries: depth, entry_size: bytes.checked_div(depth).unwrap_or(NARROW_WQE), doorbell }
    }

    pub fn for_receives(start: Address, bytes: u32, doorbell: Address) -> Self {
        let entry_size: u32 = size_of::<RxDesc>().az();
        Self { start, entries: bytes / entry_size, entry_size, doorbell }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    pub uar: UarNumber,
    /// The rings of the sub-CQs follow each other from here.
    pub ring: Address,
    pub sub_cqs: u16,
    /// Each sub-CQ has this many entries.
    pub depth: u32,
    pub entry_size: u32,
    pub doorbell: Address,
    pub interrupts: bool,
    /// If this is set, a CQE has the GID of a sender that has no AH.
    pub source_gid: bool,
    pub long_request_ids: bool,
}

/// One of the two queues of a QP.
#[derive(Clone, Copy, Debug)]
pub enum QueueType {
    Send,
    Receive,
}

impl CqConfig {
    pub(crate) fn capacity(&self) -> u32 {
        self.depth * u32::from(self.sub_cqs)
    }

    /// Returns the sub-CQ of a queue. The two queues of a QP get different ones, and so keep no order.
    #[inline]
    pub(crate) fn sub_cq_of(&self, qp: QpNumber, queue: QueueType) -> u16 {
        (qp.0 ^ queue as u16) & (self.sub_cqs - 1)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub uar: UarNumber,
    pub pd: PdNumber,
    pub transport: Transport,
    pub send_cq: CqNumber,
    pub receive_cq: CqNumber,
    pub send_ring: WorkQueue,
    pub receive_ring: WorkQueue,
    pub service_level: u8,
    pub unsolicited_write_recv: bool,
    /// The send CQ must have long request ids too.
    pub long_request_ids: bool,
}

/// `None` leaves an attribute as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpChange {
    pub state: Option<QpState>,
    pub qkey: Option<u32>,
    pub sq_psn: Option<u32>,
    pub rnr_retry: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAttributes {
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
    pub sq_draining: bool,
}

#[derive(Clone, Debug)]
pub struct MrConfig {
    pub pd: PdNumber,
    /// Requests name the first byte by this address.
    pub iova: u64,
    pub layout: Layout,
    pub page_shift: u8,
    pub access: Access,
}
