//! The EC2 instance types, and the cards that each has.

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Profile};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[strum(ascii_case_insensitive)]
pub enum InstanceType {
    #[strum(to_string = "c5n.18xlarge")]
    C5n,
    #[strum(to_string = "hpc7a.96xlarge")]
    Hpc7a,
    #[strum(to_string = "p3dn.24xlarge")]
    P3dn,
    #[strum(to_string = "p4d.24xlarge")]
    P4d,
    #[strum(to_string = "p4de.24xlarge")]
    P4de,
    #[strum(to_string = "p5.4xlarge")]
    P5Small,
    #[strum(to_string = "p5.48xlarge")]
    P5,
    #[strum(to_string = "p5e.48xlarge")]
    P5e,
    #[strum(to_string = "p5en.48xlarge")]
    P5en,
    #[strum(to_string = "p6-b200.48xlarge")]
    P6B200,
    #[strum(to_string = "p6-b300.48xlarge")]
    P6B300,
}

impl InstanceType {
    /// The number of cards, their PCI id, and the speed of each.
    fn equipment(self) -> (usize, u16, u16) {
        match self {
            Self::C5n | Self::P3dn => (1, 0xefa0, 100),
            Self::P4d | Self::P4de => (4, 0xefa0, 100),
            Self::Hpc7a => (2, 0xefa1, 150),
            Self::P5Small => (1, 0xefa1, 100),
            Self::P5 | Self::P5e => (32, 0xefa1, 100),
            Self::P5en => (16, 0xefa2, 200),
            Self::P6B200 => (8, 0xefa3, 400),
            Self::P6B300 => (16, 0xefa3, 400),
        }
    }

    pub fn cards(self) -> usize {
        self.equipment().0
    }

    pub fn profile(self) -> Profile {
        let ((_, pci_device_id, link_gbps), newest) = (self.equipment(), Profile::default());
        let is_recent = pci_device_id >= 0xefa2;
        Profile {
            pci_device_id,
            link_gbps,
            capabilities: Capabilities {
                rdma_read: !matches!(self, Self::C5n | Self::P3dn),
                rdma_write: pci_device_id >= 0xefa1,
                rnr_retry: true,
                unsolicited_write_recv: is_recent,
                event_counters: is_recent,
                long_request_ids: is_recent,
                ordered_blocks: pci_device_id >= 0xefa1 && self != Self::Hpc7a,
            },
            max_sq_depth: if self == Self::P6B300 { 2048 } else { newest.max_sq_depth },
            max_mr_pages: if is_recent { newest.max_mr_pages } else { 24 << 20 },
            max_inline_wide: if is_recent { newest.max_inline_wide } else { newest.max_inline },
            ..newest
        }
    }
}
