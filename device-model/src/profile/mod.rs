//! What a model of card can do, and how much of it.

mod instance;

use az::Az;
use serde::{Deserialize, Serialize};

pub use self::instance::{Gpu, Instance, PciAddress, PciGroup, PcieLink};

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
    /// Each aligned block of 128 bytes lands in order.
    pub ordered_blocks: bool,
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
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub pci_device_id: u16,
    pub link_gbps: u16,
    pub capabilities: Capabilities,
    pub mtu: u32,
    pub max_rdma_size: u32,
    pub max_pd: u32,
    pub max_cq: u32,
    pub max_qp: u32,
    pub max_ah: u32,
    pub max_event_counters: u32,
    pub max_mr: u32,
    /// This limits the sum over all MRs of the card.
    pub max_mr_pages: u64,
    pub max_cq_depth: u32,
    pub max_sq_depth: u32,
    /// This counts descriptors, of which a receive has one for each buffer.
    pub max_rq_depth: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    /// This is the most bytes that one send ring may have.
    pub max_llq_size: u32,
    pub max_inline: u16,
    /// This limit applies to 128-byte WQEs.
    pub max_inline_wide: u16,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            pci_device_id: 0xefa2,
            link_gbps: 200,
            capabilities: Capabilities::default(),
            mtu: MAX_PAYLOAD.az(),
            max_rdma_size: 1 << 30,
            max_pd: 256,
            max_cq: 512,
            max_qp: 256,
            max_ah: 1024,
            max_event_counters: 64,
            max_mr: 262_144,
            max_mr_pages: 48 << 20,
            max_cq_depth: 32_768,
            max_sq_depth: 4096,
            max_rq_depth: 32_768,
            max_sq_sge: 2,
            max_rq_sge: 3,
            max_llq_size: 256 << 10,
            max_inline: 32,
            max_inline_wide: 80,
        }
    }
}

/// Something of which a card has a fixed supply, shared by everyone who uses the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumCount)]
pub enum Resource {
    #[strum(to_string = "user access regions")]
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

    pub fn limit(&self, resource: Resource) -> u64 {
        match resource {
            // No attribute states a limit, so the width of the number is the only one.
            Resource::Uar => u16::MAX.into(),
            Resource::Pd => self.max_pd.into(),
            Resource::Cq => self.max_cq.into(),
            Resource::Qp => self.max_qp.into(),
            Resource::Ah => self.max_ah.into(),
            Resource::Mr => self.max_mr.into(),
            Resource::Page => self.max_mr_pages,
            Resource::EventCounter => self.max_event_counters.into(),
        }
    }
}

/// No card has a larger MTU than this.
pub const MAX_PAYLOAD: usize = 8928;
