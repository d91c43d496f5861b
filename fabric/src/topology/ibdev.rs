//! What the kernel says of an EFA device and its port, in sysfs, netlink and uverbs alike.

use softefa_device_model::profile::Profile;

pub const NODE_TYPE_UNSPECIFIED: u8 = 7;

pub const PORT_ACTIVE: u8 = 4;

pub const LINK_UP: u8 = 5;

/// The major and minor number of `uverbs<card>`.
pub fn device_number(card: usize) -> (u32, u32) {
    (231, 192 + card as u32)
}

/// A link's rate, as the InfiniBand width and speed that the driver reports for it.
pub struct PortRate {
    pub width: u8,
    pub speed: u8,
    pub text: &'static str,
}

impl PortRate {
    pub fn of(profile: &Profile) -> Self {
        match profile.link_gbps {
            400.. => Self { width: 4, speed: 64, text: "400 Gb/sec (8X HDR)" },
            200.. => Self { width: 2, speed: 64, text: "200 Gb/sec (4X HDR)" },
            120.. => Self { width: 8, speed: 8, text: "120 Gb/sec (12X FDR10)" },
            _ => Self { width: 2, speed: 32, text: "100 Gb/sec (4X EDR)" },
        }
    }
}
