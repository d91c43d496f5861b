//! The framing of netlink messages, from `linux/netlink.h`.

super::constants! {
    pub const NETLINK_RDMA: i32 = 20;
    pub const NLM_F_REQUEST: u16 = 1 << 0;
    pub const NLM_F_MULTI: u16 = 1 << 1;
    pub const NLM_F_ACK: u16 = 1 << 2;
    pub const NLM_F_DUMP: u16 = 0x300;
    pub const NLMSG_ALIGNTO: usize = 4;
    pub const NLMSG_ERROR: u16 = 2;
    pub const NLMSG_DONE: u16 = 3;
    pub const NLA_ALIGNTO: usize = 4;
}

super::structures! {
    pub struct nlmsghdr {
        pub nlmsg_len: u32,
        pub nlmsg_type: u16,
        pub nlmsg_flags: u16,
        pub nlmsg_seq: u32,
        pub nlmsg_pid: u32,
    }

    pub struct nlmsgerr {
        pub error: i32,
        pub msg: nlmsghdr,
    }

    pub struct nlattr {
        pub nla_len: u16,
        pub nla_type: u16,
    }
}
