//! Works out why libefa has refused a QP by itself. The checks are those of `efa_check_qp_attr` and
//! `efa_check_qp_limits` in rdma-core's `providers/efa/verbs.c`.

use softefa_device_model::abi::io::{NARROW_WQE, WIDE_WQE};
use softefa_device_model::error::AdminError;
use softefa_device_model::profile::Profile;

use crate::Error;
use crate::abi::ib_user_ioctl_verbs::ib_uverbs_qp_cap;
use crate::error::require_within;

/// What a program has asked of an SRD QP.
#[derive(Default)]
pub struct QpRequest {
    pub capacity: ib_uverbs_qp_cap,
    pub rdma_read: bool,
    pub rdma_write: bool,
    pub unsolicited_write_recv: bool,
    /// The program wants an operation that no EFA card has.
    pub other_operations: bool,
}

impl QpRequest {
    pub(crate) fn explain(&self, profile: &Profile, errno: i32) -> Error {
        let found = self.check_features(profile).and_then(|()| self.check_limits(profile));
        found.err().filter(|error| error.errno().raw_os_error() == errno).unwrap_or(Error::Library(
            errno,
            "libefa needs IBV_QPT_DRIVER, a PD and both CQs, and takes no SRQ and only known flags",
        ))
    }

    fn check_features(&self, Profile { capabilities: has, .. }: &Profile) -> Result<(), Error> {
        let features = [
            (self.rdma_write, has.rdma_write, "RDMA write"),
            (self.rdma_read, has.rdma_read, "RDMA read"),
            (self.unsolicited_write_recv, has.unsolicited_write_recv, "unsolicited write-receive"),
        ];
        match features.into_iter().find(|&(asked, present, _)| asked && !present) {
            Some((.., feature)) => Err(AdminError::Unsupported(feature).into()),
            None if self.other_operations => Err(Error::Unsupported("operations but send, read and write")),
            None => Ok(()),
        }
    }

    fn check_limits(&self, profile: &Profile) -> Result<(), Error> {
        let cap = self.capacity;
        let wqe_size = if cap.max_inline_data > profile.max_inline.into() { WIDE_WQE } else { NARROW_WQE };
        require_within(profile.max_sq_sge.into(), "max_send_sge", cap.max_send_sge)?;
        require_within(profile.max_rq_sge.into(), "max_recv_sge", cap.max_recv_sge)?;
        require_within(profile.max_inline_wide.into(), "max_inline_data", cap.max_inline_data)?;
        require_within(profile.max_llq_size / wqe_size, "max_send_wr", cap.max_send_wr)?;
        require_within(profile.max_rq_depth / cap.max_recv_sge.max(1), "max_recv_wr", cap.max_recv_wr)?;
        // Before rdma-core had wide WQEs, this was its limit on any card.
        require_within(profile.max_inline.into(), "max_inline_data", cap.max_inline_data)
    }
}
