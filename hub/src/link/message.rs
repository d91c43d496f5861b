//! What gateways say to each other: two lengths, a message, and the payload that goes with it.

use std::time::Duration;

use az::Az;
use serde::{Deserialize, Serialize};
use softefa_device_model::platform::{Ack, Header, Overtaking, PacketId, SharedBytes};
use softefa_device_model::profile::MAX_PAYLOAD;
use softefa_fabric::ring::RingSlots;
use softefa_fabric::telemetry::waits::ProcessWaits;
use softefa_fabric::topology::CardSerial;
use softefa_os::shm::copy_out;

use super::buffer::Buffer;
use crate::registry::remote_hosts::HostState;
use crate::registry::reports::HostReport;

const LENGTHS: usize = 2 * size_of::<u32>();
/// A [`HostState`] with the most cards and rules needs far less than this.
const LONGEST: usize = 8 << 20;
/// This is enough for any message of the data path.
const USUAL: usize = 256;

/// Numbers the rings into one gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FlowId(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Packet {
    pub flow: FlowId,
    pub slots: RingSlots,
    pub number: u32,
    /// This card of the receiving host is the destination.
    pub card: CardSerial,
    pub header: [u64; size_of::<Header>() / 8],
    pub packet_id: Option<PacketId>,
    /// Fault rules have chosen this and the rest. The consumer of the last ring applies them.
    pub delay: Duration,
    pub is_repeated: bool,
    pub overtaking: Overtaking,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Packet(Packet),
    /// Carries the data of a read.
    Ack {
        flow: FlowId,
        number: u32,
        ack: Ack,
    },
    FlowEnded(FlowId),
    /// Comes first, and again after each change.
    HostState(HostState),
    /// Gives the last [`HostState`] a new revision, whose ACK shows that all before it has been answered.
    Revision(u64),
    /// Asks for a [`Message::Report`].
    Question,
    Report(HostReport),
    /// Gives the revision of a [`HostState`] that has taken effect.
    StateAck(u64),
    /// Gives the text of a rule that a user has cleared.
    Revoke(String),
    /// Says what the host's processes are waiting for. It comes twice a second.
    Waits(Vec<ProcessWaits>),
    Refused(String),
    Heartbeat,
    Goodbye,
}

pub(crate) struct Frame<'a> {
    pub message: Message,
    pub payload: &'a [u8],
    /// This is the length of the whole frame in the stream.
    pub length: usize,
}

#[derive(Debug)]
pub(crate) struct Malformed;

fn is_too_long(body: &impl Serialize) -> bool {
    postcard::experimental::serialized_size(body).is_ok_and(|size| size >= LONGEST)
}

impl Message {
    /// Leaves out the processes that do not fit in one message, which the other host would refuse.
    pub fn waits(mut processes: Vec<ProcessWaits>) -> Self {
        while is_too_long(&processes) {
            processes.truncate(processes.len() / 2);
        }
        Self::Waits(processes)
    }

    pub fn report(mut report: HostReport) -> Self {
        while is_too_long(&report) {
            report.shorten();
        }
        Self::Report(report)
    }

    pub fn write(&self, payload: &SharedBytes, to: &mut Buffer) {
        let mut room = USUAL;
        loop {
            let (lengths, rest) = to.space(LENGTHS + room + payload.len()).split_at_mut(LENGTHS);
            if let Ok(length) = postcard::to_slice(self, &mut rest[..room]).map(|bytes| bytes.len()) {
                lengths.copy_from_slice(
                    [length, payload.len()].map(|it| it.az::<u32>().to_le_bytes()).as_flattened(),
                );
                copy_out(payload, &mut rest[length..][..payload.len()]);
                return to.fill(LENGTHS + length + payload.len());
            }
            room *= 16;
        }
    }

    /// Returns the first frame in `bytes`, if it is whole.
    pub fn read(bytes: &[u8]) -> Result<Option<Frame<'_>>, Malformed> {
        let Some(([own, payload], _)) = bytes.as_chunks().0.split_first_chunk() else { return Ok(None) };
        let [own, payload] = [own, payload].map(|it| u32::from_le_bytes(*it) as usize);
        if own > LONGEST || payload > MAX_PAYLOAD {
            return Err(Malformed);
        }
        let Some(body) = bytes.get(LENGTHS..LENGTHS + own + payload) else { return Ok(None) };
        let message = postcard::from_bytes(&body[..own]).or(Err(Malformed))?;
        Ok(Some(Frame { message, payload: &body[own..], length: LENGTHS + body.len() }))
    }
}
