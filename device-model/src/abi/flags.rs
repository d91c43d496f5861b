//! Sets of bits that both admin commands and verbs carry.

use super::id::Operation;

bitflags::bitflags! {
    /// An MR's rights beyond local read, which every MR has. They are `EFA_ADMIN_REG_MR_CMD_*_ENABLE_MASK`,
    /// and `EFA_IO_FAST_MR_REG_REQ_*_ENABLE_MASK` too.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
    }
}

bitflags::bitflags! {
    /// The events that an event counter can count, `EFA_ADMIN_EVENT_COUNTER_ATTACH_QP_EVENTS_*_MASK`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QpEvents: u32 {
        const SEND = 1;
        const SEND_ERROR = 1 << 1;
        const RECEIVE = 1 << 2;
        const RECEIVE_ERROR = 1 << 3;
        const READ = 1 << 4;
        const READ_ERROR = 1 << 5;
        const WRITE = 1 << 6;
        const WRITE_ERROR = 1 << 7;
        const REMOTE_READ = 1 << 8;
        const REMOTE_WRITE = 1 << 9;
    }
}

impl QpEvents {
    pub(crate) fn of_request(operation: Operation, succeeded: bool) -> Self {
        let (success, error) = match operation {
            Operation::Send => (Self::SEND, Self::SEND_ERROR),
            Operation::Read => (Self::READ, Self::READ_ERROR),
            Operation::Write => (Self::WRITE, Self::WRITE_ERROR),
        };
        if succeeded { success } else { error }
    }

    pub(crate) fn of_receive(succeeded: bool) -> Self {
        if succeeded { Self::RECEIVE } else { Self::RECEIVE_ERROR }
    }
}
