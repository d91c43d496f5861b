//! The framing of the uverbs ioctl, from `rdma/rdma_user_ioctl_cmds.h`.

super::constants! {
    pub const RDMA_VERBS_IOCTL: u64 = 0xc018_1b01;

    pub const UVERBS_ATTR_F_MANDATORY: u16 = 1 << 0;
    pub const UVERBS_ATTR_F_VALID_OUTPUT: u16 = 1 << 1;
}

super::structures! {
    pub struct ib_uverbs_attr {
        pub attr_id: u16,
        pub len: u16,
        pub flags: u16,
        pub attr_data: u16,
        pub data: u64,
    }

    pub struct ib_uverbs_ioctl_hdr {
        pub length: u16,
        pub object_id: u16,
        pub method_id: u16,
        pub num_attrs: u16,
        pub reserved1: u64,
        pub driver_id: u32,
        pub reserved2: u32,
    }
}
