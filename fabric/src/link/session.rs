//! What one host's messages mean.

use super::LinkError;
use super::buffer::Buffer;
use super::connection::Outbox;
use super::message::{Frame, Message};
use super::relay::Relay;
use crate::hub::Common;
use crate::topology::HostId;

pub(super) enum Standing {
    AwaitsRoster,
    Linked,
    /// The connection stays until the other host has read why.
    Refused(String),
}

pub(super) struct Session {
    pub address: String,
    pub standing: Standing,
    /// The revision of this host's roster that the other has.
    pub noted: u64,
}

impl Session {
    pub fn new(address: String) -> Self {
        Self { address, standing: Standing::AwaitsRoster, noted: 0 }
    }

    pub fn is_linked(&self) -> bool {
        matches!(self.standing, Standing::Linked)
    }

    /// Acts on the whole messages in `inbox`.
    pub fn read(
        &mut self,
        host: HostId,
        inbox: &mut Buffer,
        outbox: &mut Outbox,
        relay: &mut Relay,
        hub: &Common,
    ) -> Result<(), LinkError> {
        while let Some(Frame { message, payload, length }) =
            Message::read(inbox.data()).or(Err(LinkError::Corrupt))?
        {
            self.act_on(host, (message, payload), outbox, relay, hub)?;
            inbox.consume(length);
        }
        Ok(())
    }

    fn act_on(
        &mut self,
        host: HostId,
        (message, payload): (Message, &[u8]),
        outbox: &mut Outbox,
        relay: &mut Relay,
        hub: &Common,
    ) -> Result<(), LinkError> {
        match (message, &self.standing) {
            (Message::Refusal(reason), _) => return Err(LinkError::Refused(reason)),
            (Message::Farewell, _) => return Err(LinkError::Stopped),
            (Message::Heartbeat, _) | (_, Standing::Refused(_)) => {}
            (Message::Roster(roster), _) => {
                let revision = roster.revision;
                let adopted = hub.registry().adopt(host, &self.address, roster).map_err(|it| it.to_string());
                outbox
                    .post(&adopted.clone().map_or_else(Message::Refusal, |()| Message::Noted(revision)), &[]);
                self.standing = adopted.map_or_else(Standing::Refused, |()| Standing::Linked);
                hub.gateway.wake();
            }
            (_, Standing::AwaitsRoster) => return Err(LinkError::Corrupt),
            (Message::Packet(packet), _) => {
                if let answer @ Err(_) = relay.take_packet(host, &packet, payload) {
                    outbox.post(&Message::Answer { flow: packet.flow, number: packet.number, answer }, &[]);
                }
            }
            (Message::Answer { flow, number, answer }, _) => {
                relay.take_answer(host, flow, number, answer, payload)
            }
            (Message::FlowEnded(flow), _) => relay.end_mirrors(host, |it| it == flow),
            (Message::Noted(revision), _) => {
                self.noted = revision;
                hub.gateway.wake();
            }
            (Message::Repeal(text), _) => {
                hub.registry().repeal(&text);
                hub.gateway.wake();
            }
        }
        Ok(())
    }
}
