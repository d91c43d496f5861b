//! A work request that the card has fetched and not yet completed.

use std::cell::Cell;

use super::mr::{BlockOrder, Sge};
use super::rnr::QpFlow;
use super::wqe::{LocalData, WorkRequest, WqeInfo};
use crate::abi::{AhNumber, Gid, Operation, PdNumber, Status};
use crate::error::{Nak, WcError};
use crate::platform::{Header, Route, TxContext};

const LONG_WRITE: u32 = 64 << 10;

/// Packets that wait for one path never delay another.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub destination: Gid,
    /// This is `None` if the destination has no such QP.
    pub route: Option<Route>,
}

#[derive(Default)]
pub(crate) struct Request {
    pub wqe_info: WqeInfo,
    pub work: WorkRequest,
    pub pd: PdNumber,
    pub path: Path,
    /// This numbers the request among those to its destination that met faults.
    pub number: Option<u64>,
    /// Flushes complete in the order of posting.
    pub sequence: u64,
    pub bytes_sent: u32,
    pub packets_in_flight: u32,
    pub any_acked: bool,
    pub destination_has_acked: bool,
    /// The request's packets may land in any order, so an empty one tells the target that all have.
    pub needs_final_packet: bool,
    pub has_met_faults: bool,
    pub rnr_retries: u32,
    /// Only a card with checks enabled has this.
    pub watch: Option<Box<Watch>>,
}

/// What the checks keep of a request.
#[derive(Default)]
pub(crate) struct Watch {
    /// These are the hashes of the buffers' chunks when the request was posted.
    pub digests: Vec<u64>,
    pub next_chunk: usize,
    pub is_reported: Cell<bool>,
}

impl Request {
    pub fn ah(&self) -> AhNumber {
        self.wqe_info.ah
    }

    pub fn header(&self) -> &Header {
        &self.work.header
    }

    pub fn operation(&self) -> Operation {
        self.work.operation
    }

    pub fn remote(&self) -> Sge {
        let Header { rkey, remote_address, total_length, .. } = self.work.header;
        Sge { key: rkey, address: remote_address, length: total_length }
    }

    pub fn header_of(&self, context: TxContext) -> Header {
        let unfinished = if self.needs_final_packet && context.length > 0 { Header::UNFINISHED } else { 0 };
        let whole = self.work.header;
        Header {
            packet_offset: context.offset,
            packet_length: context.length,
            flags: whole.flags | unfinished,
            ..whole
        }
    }

    /// Returns how many bytes travel with the packet, and not with its ACK.
    pub fn payload_length(&self, context: TxContext) -> usize {
        if self.work.operation == Operation::Read { 0 } else { context.length as usize }
    }

    /// Returns the length of the next packet. Where order is promised within a block, no block is split.
    pub fn next_length(&self, mtu: u32, BlockOrder(keeps_blocks): BlockOrder) -> u32 {
        if self.bytes_left() <= mtu || !keeps_blocks {
            return self.bytes_left().min(mtu);
        }
        let target = match &self.work.local {
            LocalData::Buffers(list) if self.work.operation == Operation::Read => list[0].address,
            _ => self.work.header.remote_address,
        };
        mtu - (target.wrapping_add(u64::from(self.bytes_sent + mtu)) % BlockOrder::BLOCK) as u32
    }

    pub fn bytes_left(&self) -> u32 {
        self.work.header.total_length - self.bytes_sent
    }

    /// Returns whether the next packet must wait until all others have landed. That of immediate data does,
    /// because it announces the whole write. So does that of a long write, so that later work overtakes it,
    /// unless fault rules decide the order: they must be free to land the last packet first.
    pub fn last_packet_must_wait(&self, mtu: u32) -> bool {
        let Header { total_length, .. } = self.work.header;
        let is_long_write =
            self.work.operation == Operation::Write && total_length > LONG_WRITE && !self.has_met_faults;
        (is_long_write || self.work.header.has(Header::HAS_IMMEDIATE))
            && self.bytes_left() <= mtu
            && self.packets_in_flight > 0
    }

    pub fn cause_of(&self, nak: Nak) -> WcError {
        if self.any_acked && nak.status() == Status::RemoteErrorBadDestQpn {
            WcError::Aborted(nak)
        } else {
            nak.into()
        }
    }

    pub fn qp_flow(&self) -> QpFlow {
        QpFlow {
            source: self.wqe_info.qp,
            destination: self.path.destination,
            dest_qp: self.work.header.dest_qp,
        }
    }
}
