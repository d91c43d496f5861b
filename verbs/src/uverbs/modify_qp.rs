//! Modifying a queue pair: which attributes each change of state needs and allows.

use rustix::thread::CapabilitySet;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{QpState, Transport};
use softefa_device_model::error::AdminError;
use softefa_device_model::objects::QpChange;
use softefa_fabric::topology::ibdev::PORT;

use super::context::Handle;
use super::{Command, Effect, Request};
use crate::Error;
use crate::abi::ib_user_verbs::ib_uverbs_modify_qp;
use crate::abi::ib_verbs::{AttributeMask, IB_QP_ALT_PATH, IB_QP_ATTR_STANDARD_BITS, IB_QP_AV};
use crate::error::require;

impl AttributeMask {
    pub(super) const QUERIABLE: Self =
        Self::all().difference(Self::CUR_STATE.union(Self::EN_SQD_ASYNC_NOTIFY));
    const MODIFIABLE: Self = Self::all().difference(Self::CAP);

    /// Returns the required and the optional attributes of a legal transition.
    fn of_transition(transport: Transport, from: QpState, to: QpState) -> (Self, Self) {
        use QpState::*;
        let none = Self::empty();
        let keys = Self::PKEY_INDEX | Self::QKEY;
        let rnr_retry = if transport == Transport::Srd { Self::RNR_RETRY } else { none };
        match (from, to) {
            (Reset, Init) => (keys | Self::PORT, none),
            (Init, Init) => (none, keys | Self::PORT),
            (Init, Rtr) | (Sqd, Sqd) => (none, keys),
            (Rtr, Rts) => (Self::SQ_PSN, Self::CUR_STATE | Self::QKEY | rnr_retry),
            (_, Rts) => (none, Self::CUR_STATE | Self::QKEY),
            (Rts, Sqd) => (none, Self::EN_SQD_ASYNC_NOTIFY),
            _ => (none, none),
        }
    }
}

/// Only a privileged process may use a Q_Key that has this bit, the kernel's `IB_QP_SET_QKEY`.
const PRIVILEGED_QKEY: u32 = 1 << 31;

pub(super) const MODIFY: Command = Command {
    name: "modify_qp",
    request_size: size_of::<ib_uverbs_modify_qp>(),
    response_size: 0,
    serve: modify,
};

fn modify(request: &mut Request) -> Result<Effect, Error> {
    let command: ib_uverbs_modify_qp = request.core_input()?;
    if command.attr_mask & !IB_QP_ATTR_STANDARD_BITS != 0 {
        return Err(Error::Unsupported("such QP attribute"));
    }
    let handle = Handle(command.qp_handle.into());
    let qp = *request.driver.context.qp(handle)?;
    let mask = AttributeMask::from_bits_retain(command.attr_mask);
    let state = |attribute, value: u8| {
        let state = QpState::from_repr(value).ok_or(Error::Invalid { what: "QP state", value: value.into() });
        mask.contains(attribute).then_some(state).transpose()
    };
    require(!mask.contains(AttributeMask::PORT) || command.port_num == PORT, "port", command.port_num)?;
    require(
        command.attr_mask & IB_QP_AV == 0 || command.dest.port_num == PORT,
        "port of the path",
        command.dest.port_num,
    )?;
    require(command.attr_mask & IB_QP_ALT_PATH == 0, "mask outside InfiniBand", command.attr_mask)?;
    let from = state(AttributeMask::CUR_STATE, command.cur_qp_state)?.unwrap_or(qp.state);
    let change = QpChange {
        state: state(AttributeMask::STATE, command.qp_state)?,
        qkey: mask.contains(AttributeMask::QKEY).then_some(command.qkey),
        sq_psn: mask.contains(AttributeMask::SQ_PSN).then_some(command.sq_psn),
        rnr_retry: mask.contains(AttributeMask::RNR_RETRY).then_some(command.rnr_retry),
    };
    if change.qkey.is_some_and(|qkey| qkey & PRIVILEGED_QKEY != 0) && !has_cap_net_raw() {
        return Err(Error::PrivilegedQkey(command.qkey));
    }
    request.call.driver_input::<()>(0)?;
    let to = change.state.unwrap_or(from);
    check(qp.transport, from, to, mask)?;
    if mask.contains(AttributeMask::PKEY_INDEX) && command.pkey_index != 0 {
        return Err(Error::Unsupported("pkey but the first"));
    }
    let driver = &mut request.driver;
    driver.engine.command(driver.context.card, Opcode::ModifyQp, |card, platform, _| {
        card.modify_qp(platform, qp.number, change)
    })?;
    let qp = driver.context.qp(handle)?;
    qp.state = to;
    qp.psn = change.sq_psn.unwrap_or(qp.psn);
    let qp = *qp;
    let slot = driver.context.restrack_slot_of(handle);
    driver.engine.platform.telemetry.list(slot, driver.context.card, qp.res_entry());
    Ok(Effect::QpInUse { cookie: qp.cookie, handle: command.qp_handle, engine: driver.context.engine })
}

fn check(transport: Transport, from: QpState, to: QpState, mask: AttributeMask) -> Result<(), Error> {
    if !AttributeMask::MODIFIABLE.contains(mask) {
        return Err(Error::Unsupported("such QP attribute"));
    }
    if !from.may_become(to) {
        return Err(AdminError::Transition { from, to }.into());
    }
    let (required, optional) = AttributeMask::of_transition(transport, from, to);
    let missing = required - mask;
    let excess = mask - required - optional - AttributeMask::STATE;
    if (missing | excess).is_empty() {
        Ok(())
    } else {
        Err(Error::QpAttributes { from, to, missing, excess })
    }
}

fn has_cap_net_raw() -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW))
}
