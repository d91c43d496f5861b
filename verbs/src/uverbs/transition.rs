//! Modifying a queue pair: which attributes each change of state needs and allows.

use rustix::thread::CapabilitySet;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{QpState, Transport};
use softefa_device_model::error::AdminError;
use softefa_device_model::objects::QpChange;

use super::context::Handle;
use super::{Command, Effect, PORT, Request, abi};
use crate::Error;
use crate::abi::AttributeMask;
use crate::error::require;

impl AttributeMask {
    pub(super) const QUERIABLE: Self =
        Self::all().difference(Self::CUR_STATE.union(Self::EN_SQD_ASYNC_NOTIFY));
    const MODIFIABLE: Self = Self::all().difference(Self::CAP);

    /// The required and the optional attributes of a legal transition.
    fn of(transport: Transport, from: QpState, to: QpState) -> (Self, Self) {
        use QpState::*;
        let (none, keys) = (Self::empty(), Self::PKEY_INDEX | Self::QKEY);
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

abi! {
    struct Modify {
        destination: [u8; 31],
        path_port: u8,
        alternate_path: [u8; 32],
        qp: u32,
        mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        connected_only: [u32; 2],
        pkey_index: u16,
        alternate_pkey_index: u16,
        state: u8,
        current_state: u8,
        connected_only2: [u8; 6],
        port: u8,
        timeouts: [u8; 2],
        rnr_retry: u8,
        rest: [u8; 4],
    }
}

const _: () = assert!(size_of::<Modify>() == 112);

pub(super) const MODIFY: Command =
    Command { name: "modify_qp", sizes: (size_of::<Modify>(), 0), serve: modify };

fn modify(request: &mut Request) -> Result<Effect, Error> {
    let command: Modify = request.core_input()?;
    const PATH: u32 = 1 << 7;
    const ALTERNATE_PATH: u32 = 1 << 14;
    if command.mask >> 21 != 0 {
        return Err(Error::Unsupported("such QP attribute"));
    }
    let handle = Handle(command.qp.into());
    let qp = *request.driver.context.qp(handle)?;
    let mask = AttributeMask::from_bits_retain(command.mask);
    let state = |attribute, value: u8| {
        let state = QpState::from_repr(value).ok_or(Error::Invalid { what: "QP state", value: value.into() });
        mask.contains(attribute).then_some(state).transpose()
    };
    require(!mask.contains(AttributeMask::PORT) || command.port == PORT, "port", command.port)?;
    require(command.mask & PATH == 0 || command.path_port == PORT, "port of the path", command.path_port)?;
    require(command.mask & ALTERNATE_PATH == 0, "mask outside InfiniBand", command.mask)?;
    let from = state(AttributeMask::CUR_STATE, command.current_state)?.unwrap_or(qp.state);
    let change = QpChange {
        state: state(AttributeMask::STATE, command.state)?,
        qkey: mask.contains(AttributeMask::QKEY).then_some(command.qkey),
        sq_psn: mask.contains(AttributeMask::SQ_PSN).then_some(command.sq_psn),
        rnr_retry: mask.contains(AttributeMask::RNR_RETRY).then_some(command.rnr_retry),
    };
    if change.qkey.is_some_and(|qkey| qkey >> 31 != 0) && !has_cap_net_raw() {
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
    (qp.state, qp.psn) = (to, change.sq_psn.unwrap_or(qp.psn));
    let qp = *qp;
    driver.engine.platform.telemetry.list(driver.context.slot(handle), driver.context.card, qp.item());
    Ok(Effect::QpInUse { cookie: qp.cookie, handle: command.qp })
}

fn check(transport: Transport, from: QpState, to: QpState, mask: AttributeMask) -> Result<(), Error> {
    if !AttributeMask::MODIFIABLE.contains(mask) {
        return Err(Error::Unsupported("such QP attribute"));
    }
    if !from.may_become(to) {
        return Err(AdminError::Transition { from, to }.into());
    }
    let (required, optional) = AttributeMask::of(transport, from, to);
    let (missing, excess) = (required - mask, mask - required - optional - AttributeMask::STATE);
    if (missing | excess).is_empty() {
        Ok(())
    } else {
        Err(Error::QpAttributes { from, to, missing, excess })
    }
}

fn has_cap_net_raw() -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW))
}
