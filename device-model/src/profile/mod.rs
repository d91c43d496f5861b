//! What a model of card can do, and how much of it.

mod instance;
mod system;

use az::Az;
use serde::{Deserialize, Serialize};

pub use self::instance::{Gpu, Instance, PciAddress, PciGroup, PcieLink};
pub use self::system::{Feature, System, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capabilities {
    pub rdma_read: bool,
    pub rdma_write: bool,
    pub rnr_retry: bool,
    pub unsolicited_write_recv: bool,
    pub event_counters: bool,
    /// Sends may have request ids of 64 bits.
    pub long_request_ids: bool,
    /// Each aligned block of 128 bytes lands in order, and no payload lands twice.
    pub ordered_blocks: bool,
    /// A driver may register an MR with PCIe's relaxed ordering.
    pub relaxed_ordering: bool,
    /// The card has a GUID other than zero.
    pub guid: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            rdma_read: true,
            rdma_write: true,
            rnr_retry: true,
            unsolicited_write_recv: true,
            event_counters: true,
            long_request_ids: true,
            ordered_blocks: false,
            relaxed_ordering: false,
            guid: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub pci_device_id: u16,
    /// The card has RDMA read, and its driver is too old to show it.
    #[serde(skip)]
    pub hides_rdma_read: bool,
    pub link_gbps: u16,
    pub capabilities: Capabilities,
    pub mtu: u32,
    pub max_rdma_size: u32,
    /// This many device files can have a context at once.
    pub max_contexts: u32,
    pub max_pd: u32,
    pub max_cq: u32,
    pub max_qp: u32,
    pub max_ah: u32,
    pub max_event_counters: u32,
    pub max_mr: u32,
    /// The card reports this limit, from which the driver derives `max_mr_size`.
    pub max_mr_pages: u64,
    /// All MRs together may have this many pages, if that is fewer than the card reports.
    pub usable_mr_pages: Option<u64>,
    /// Each CQ consists of this many rings.
    pub sub_cqs: u16,
    pub max_cq_depth: u32,
    pub min_sq_depth: u16,
    pub max_sq_depth: u32,
    /// Software may write this many units of 64 bytes to a send ring between two doorbells. Zero is no limit.
    pub max_tx_batch: u16,
    /// This counts descriptors, of which a receive has one for each buffer.
    pub max_rq_depth: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    /// This is the most bytes that one send ring may have.
    pub max_llq_size: u32,
    pub max_inline: u16,
    /// This limit applies to 128-byte WQEs. A card has those only if it is above `max_inline`.
    pub max_inline_wide: u16,
    pub max_service_level: u8,
    /// For this long after an AH is made, a receive from its card may still report no AH.
    pub ah_delay_us: u32,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            pci_device_id: 0xefa2,
            hides_rdma_read: false,
            link_gbps: 200,
            capabilities: Capabilities::default(),
            mtu: MAX_PAYLOAD.az(),
            max_rdma_size: 1 << 30,
            max_contexts: 1024,
            max_pd: 256,
            max_cq: 512,
            max_qp: 256,
            max_ah: 1024,
            max_event_counters: 64,
            max_mr: 262_144,
            max_mr_pages: 48 << 20,
            usable_mr_pages: None,
            sub_cqs: 1,
            max_cq_depth: 32_768,
            min_sq_depth: 16,
            max_sq_depth: 4096,
            max_tx_batch: 64,
            max_rq_depth: 32_768,
            max_sq_sge: 2,
            max_rq_sge: 3,
            max_llq_size: 256 << 10,
            max_inline: 32,
            max_inline_wide: 80,
            max_service_level: 15,
            ah_delay_us: 10,
        }
    }
}

/// Something of which a card has a fixed supply, shared by everyone who uses the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumCount)]
pub enum Resource {
    #[strum(to_string = "device contexts")]
    Uar,
    #[strum(to_string = "protection domains")]
    Pd,
    #[strum(to_string = "completion queues")]
    Cq,
    #[strum(to_string = "queue pairs")]
    Qp,
    #[strum(to_string = "address handles")]
    Ah,
    #[strum(to_string = "memory regions")]
    Mr,
    #[strum(to_string = "registered pages")]
    Page,
    #[strum(to_string = "event counters")]
    EventCounter,
}

impl Profile {
    pub const PCI_VENDOR_ID: u16 = 0x1d0f;
    /// This mask has the sizes of page that an MR may have.
    pub const PAGE_SIZES: u64 = 0xffff_f000;
    /// An event counter wraps to zero after this. libfabric uses the card's only for programs that accept it.
    pub const MAX_COUNT: u64 = (1 << 31) - 1;
    pub const MAX_EQ: u16 = 32;
    pub const MAX_SUB_CQS: u16 = 2;

    /// Returns the least depth of a send queue. A card whose limit is below that has no minimum.
    pub fn least_sq_depth(&self) -> u16 {
        if u32::from(self.min_sq_depth) <= self.max_sq_depth { self.min_sq_depth } else { 0 }
    }

    /// Says whether this is the card of P4d, the only one with the first PCI id that has RDMA read.
    #[inline]
    pub fn is_p4d(&self) -> bool {
        self.pci_device_id == 0xefa0 && (self.capabilities.rdma_read || self.hides_rdma_read)
    }

    pub fn limit(&self, resource: Resource) -> u64 {
        match resource {
            Resource::Uar => self.max_contexts.into(),
            Resource::Pd => self.max_pd.into(),
            Resource::Cq => self.max_cq.into(),
            Resource::Qp => self.max_qp.into(),
            Resource::Ah => self.max_ah.into(),
            Resource::Mr => self.max_mr.into(),
            Resource::Page => self.max_mr_pages.min(self.usable_mr_pages.unwrap_or(u64::MAX)),
            Resource::EventCounter => self.max_event_counters.into(),
        }
    }
}

/// No card has a larger MTU than this.
pub const MAX_PAYLOAD: usize = 8928;
