//! Decodes a send WQE, and finds what is wrong with it before any packet leaves.

use az::{Az, WrappingAs};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U16;

use super::config::QpConfig;
use super::cq::BLANK_CQE;
use super::mr::{Sge, total_length};
use crate::abi::io::{Cqe, MAX_INLINE, NUM_BUFS, NUM_RDMA_BUFS, TxBufDesc, TxMetaDesc, TxWqe, WIDE_WQE};
use crate::abi::{Access, AhNumber, Gid, Key, Operation, QpNumber, Transport};
use crate::error::{RequestName, WcError, WqeError, WrKind};
use crate::platform::Header;
use crate::profile::Profile;

/// Where a request's bytes come from or go to.
pub(crate) enum LocalData {
    Inline([u8; MAX_INLINE]),
    /// The list ends in [`Sge::UNUSED`] if the request has fewer buffers.
    Buffers([Sge; NUM_BUFS as usize]),
}

/// The fields of a WQE that its CQE needs. They are known even for a malformed WQE.
#[derive(Clone, Copy, Default)]
pub(crate) struct WqeInfo {
    pub qp: QpNumber,
    pub opcode: u8,
    req_id: u16,
    req_id_ex: [U16; 3],
    pub is_signaled: bool,
    /// This field and those after it serve to report a failure.
    pub ordinal: u64,
    /// This is the id that software gave the request, if it is known.
    pub wr_id: Option<u64>,
    pub length: u32,
    pub ah: AhNumber,
    pub to: QpNumber,
}

impl WqeInfo {
    #[inline(always)]
    pub fn of(qp: QpNumber, ordinal: u64, TxWqe { meta, data }: &TxWqe) -> Self {
        let is_send = meta.ctrl1 & TxMetaDesc::OP_TYPE == Operation::Send as u8;
        let length = match meta.length.get() {
            bytes if bytes == 0 || meta.ctrl1 & TxMetaDesc::INLINE_MSG != 0 => bytes.into(),
            NUM_BUFS if is_send => data[0].length.get().saturating_add(data[1].length.get()),
            _ => data[usize::from(!is_send)].length.get(),
        };
        Self {
            ordinal,
            wr_id: None,
            length,
            ah: AhNumber(meta.ah.get()),
            to: QpNumber(meta.dest_qp_num.get()),
            qp,
            opcode: meta.ctrl1 & TxMetaDesc::OP_TYPE,
            req_id: meta.req_id.get(),
            req_id_ex: meta.req_id_ex,
            is_signaled: meta.ctrl2 & TxMetaDesc::COMP_REQ != 0,
        }
    }

    /// Returns the request id of a QP whose ids have 64 bits. libefa puts the whole `wr_id` there.
    pub fn long_id(self) -> u64 {
        let high = self.req_id_ex.iter().rev().fold(0, |id, word| id << u16::BITS | u64::from(word.get()));
        high << u16::BITS | u64::from(self.req_id)
    }

    pub fn name(self) -> RequestName {
        RequestName { ordinal: self.ordinal, wr_id: self.wr_id }
    }

    pub fn subject(self) -> WrKind {
        let Self { length, to, .. } = self;
        WrKind::Request { name: self.name(), operation: Operation::from_repr(self.opcode), length, to }
    }

    #[inline(always)]
    pub fn cqe(self, long_ids: bool) -> Cqe {
        let flags = Cqe::SEND_QUEUE | (self.opcode << Cqe::OP_TYPE_SHIFT) & Cqe::OP_TYPE;
        let [length, ah, src_qp_num] = if long_ids { self.req_id_ex } else { [BLANK_CQE.length; 3] };
        Cqe { req_id: self.req_id.into(), flags, length, ah, src_qp_num, ..BLANK_CQE }
    }
}

pub(crate) struct WorkRequest {
    pub operation: Operation,
    pub local: LocalData,
    /// The header lacks only the offset and length of each packet.
    pub header: Header,
}

impl Default for WorkRequest {
    fn default() -> Self {
        Self {
            operation: Operation::Send,
            local: LocalData::Buffers(Default::default()),
            header: Header::default(),
        }
    }
}

impl WorkRequest {
    /// Overwrites every field. Returning a new value would cost the data path a tenth of its instructions.
    #[inline(always)]
    pub fn decode(
        &mut self,
        wqe: &TxWqe,
        profile: &Profile,
        (source, source_qp, ordinal): (Gid, QpNumber, u64),
        qp: &QpConfig,
    ) -> Result<(), WcError> {
        let meta = &wqe.meta;
        let operation = decode_operation(meta, profile, qp.transport)?;
        self.operation = operation;
        let data = &wqe.data[usize::from(operation != Operation::Send)..];
        let length = if meta.ctrl1 & TxMetaDesc::INLINE_MSG != 0 {
            let limit = match (qp.send_ring.entry_size, operation) {
                (WIDE_WQE, _) => profile.max_inline_wide,
                (_, Operation::Send) => profile.max_inline,
                _ => 0,
            };
            self.local.decode_inline(data, meta.length.get(), limit)?
        } else {
            let limit = if operation == Operation::Send { profile.max_sq_sge } else { NUM_RDMA_BUFS };
            self.local.decode_buffers(data, meta.length.get(), limit)?
        };
        let limit = if operation == Operation::Send { profile.mtu } else { profile.max_rdma_size };
        if length > limit.into() {
            return Err(WcError::TooLong { length, limit });
        }

        let flag = |set: bool, flag: u16| if set { flag } else { 0 };
        let remote = if operation == Operation::Send { TxBufDesc::default() } else { wqe.data[0] };
        self.header = Header {
            source,
            source_qp,
            dest_qp: QpNumber(meta.dest_qp_num.get()),
            qkey: meta.qkey.get(),
            opcode: operation as u8,
            ordinal: ordinal.wrapping_as(),
            flags: flag(qp.transport == Transport::Ud, Header::DATAGRAM)
                | flag(meta.ctrl1 & TxMetaDesc::HAS_IMM != 0, Header::HAS_IMMEDIATE)
                | flag(qp.unsolicited_write_recv, Header::UNSOLICITED)
                | flag(profile.is_p4d(), Header::FROM_P4D),
            immediate: meta.immediate_data.get(),
            rkey: Key(remote.key.get()),
            remote_address: remote.address.get(),
            total_length: length.az(),
            packet_offset: 0,
            packet_length: 0,
        };
        Ok(())
    }

    pub fn local_access(&self) -> Access {
        if self.operation == Operation::Read { Access::LOCAL_WRITE } else { Access::empty() }
    }
}

/// Checks `ctrl1` and `ctrl2`. The phase bit is ignored: a reset leaves software's phase as it was, so only
/// the doorbell counts.
pub(crate) fn check_control_bits(meta: &TxMetaDesc) -> Result<(), WqeError> {
    let TxMetaDesc { ctrl1, ctrl2, .. } = *meta;
    if ctrl1 & (TxMetaDesc::META_DESC | TxMetaDesc::META_EXTENSION) != TxMetaDesc::META_DESC
        || ctrl2 & TxMetaDesc::FIRST_AND_LAST != TxMetaDesc::FIRST_AND_LAST
    {
        return Err(WqeError::ControlBits { ctrl1, ctrl2 });
    }
    Ok(())
}

#[inline(always)]
fn decode_operation(
    meta: &TxMetaDesc,
    profile: &Profile,
    transport: Transport,
) -> Result<Operation, WcError> {
    check_control_bits(meta)?;
    let ctrl1 = meta.ctrl1;
    let opcode = ctrl1 & TxMetaDesc::OP_TYPE;
    let operation = Operation::from_repr(opcode)
        .filter(|operation| match operation {
            Operation::Send => true,
            Operation::Read => transport == Transport::Srd && profile.capabilities.rdma_read,
            Operation::Write => transport == Transport::Srd && profile.capabilities.rdma_write,
        })
        .ok_or(WcError::UnsupportedOperation { opcode, transport })?;
    if operation == Operation::Read && ctrl1 & (TxMetaDesc::INLINE_MSG | TxMetaDesc::HAS_IMM) != 0 {
        return Err(WqeError::ReadWithData.into());
    }
    Ok(operation)
}

/// Each of these returns the length of the data.
impl LocalData {
    #[inline(always)]
    fn decode_inline(&mut self, data: &[TxBufDesc], length: u16, limit: u16) -> Result<u64, WqeError> {
        let limit = limit.min(MAX_INLINE.az());
        if length > limit {
            return Err(WqeError::InlineLength { length, limit });
        }
        *self = Self::Inline(*data.as_bytes().first_chunk().expect("a WQE has room for its inline data"));
        Ok(length.into())
    }

    #[inline(always)]
    fn decode_buffers(&mut self, data: &[TxBufDesc], count: u16, limit: u16) -> Result<u64, WqeError> {
        let limit = limit.min(NUM_BUFS);
        if count > limit {
            return Err(WqeError::BufferCount { count, limit });
        }
        let list = std::array::from_fn(|index| {
            let TxBufDesc { key, address, length } = data[index];
            let sge =
                Sge { key: Key::from_descriptor(key.get()), address: address.get(), length: length.get() };
            if index < count.into() { sge } else { Sge::UNUSED }
        });
        *self = Self::Buffers(list);
        Ok(total_length(&list))
    }
}
