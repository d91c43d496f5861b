//! What the kernel says of an EFA device and its port, in sysfs, netlink and uverbs alike.

use az::Az;
use softefa_device_model::profile::Profile;

/// A card has one port, which has this number.
pub const PORT: u8 = 1;

/// `rdma/ib_user_verbs.h` defines the version of the core's ABI.
pub const IB_USER_VERBS_ABI_VERSION: u64 = 6;
/// `rdma/efa-abi.h` defines the version of the driver's ABI.
pub const EFA_UVERBS_ABI_VERSION: u64 = 1;
/// `rdma/rdma_netlink.h` defines the node types.
pub const RDMA_NODE_UNSPECIFIED: u8 = 7;

// The kernel's own `rdma/ib_verbs.h` defines these.
pub const IB_PORT_ACTIVE: u8 = 4;
pub const IB_PORT_PHYS_STATE_LINK_UP: u8 = 5;
pub const IB_WIDTH_4X: u8 = 2;
pub const IB_WIDTH_8X: u8 = 4;
pub const IB_WIDTH_12X: u8 = 8;
pub const IB_SPEED_FDR10: u16 = 8;
pub const IB_SPEED_EDR: u16 = 32;
pub const IB_SPEED_HDR: u16 = 64;
pub const IB_SPEED_NDR: u16 = 128;
pub const IB_SPEED_XDR: u16 = 256;

// The kernel's `uverbs_main.c` defines these.
const IB_UVERBS_MAJOR: u32 = 231;
const IB_UVERBS_BASE_MINOR: u32 = 192;

/// Returns the major and minor number of `uverbs<card>`.
pub fn device_number(card: usize) -> (u32, u32) {
    (IB_UVERBS_MAJOR, IB_UVERBS_BASE_MINOR + card.az::<u32>())
}

/// A link's rate, as the InfiniBand width and speed that the driver reports for it.
pub struct PortRate {
    pub width: u8,
    pub speed: u16,
    /// The file `rate` in sysfs holds this text.
    pub text: &'static str,
}

impl PortRate {
    pub fn of(profile: &Profile) -> Self {
        match profile.link_gbps {
            1600.. => Self { width: IB_WIDTH_8X, speed: IB_SPEED_XDR, text: "1600 Gb/sec (8X XDR)" },
            800.. => Self { width: IB_WIDTH_8X, speed: IB_SPEED_NDR, text: "800 Gb/sec (8X NDR)" },
            400.. => Self { width: IB_WIDTH_8X, speed: IB_SPEED_HDR, text: "400 Gb/sec (8X HDR)" },
            200.. => Self { width: IB_WIDTH_4X, speed: IB_SPEED_HDR, text: "200 Gb/sec (4X HDR)" },
            120.. => Self { width: IB_WIDTH_12X, speed: IB_SPEED_FDR10, text: "120 Gb/sec (12X FDR10)" },
            _ => Self { width: IB_WIDTH_4X, speed: IB_SPEED_EDR, text: "100 Gb/sec (4X EDR)" },
        }
    }
}
