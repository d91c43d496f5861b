//! What one host's messages mean.

use softefa_fabric::topology::HostId;

use super::LinkError;
use super::buffer::Buffer;
use super::connection::Outbox;
use super::message::{Frame, Message};
use super::relay::Relay;
use crate::state::HubState;

pub(crate) enum LinkState {
    AwaitsState,
    Linked,
    /// The connection stays until the other host has read why.
    Refused(String),
}

pub(crate) struct LinkSession {
    pub address: String,
    pub state: LinkState,
    /// The other host has this revision of our state.
    pub acked_revision: u64,
}

impl LinkSession {
    pub fn new(address: String) -> Self {
        Self { address, state: LinkState::AwaitsState, acked_revision: 0 }
    }

    pub fn is_linked(&self) -> bool {
        matches!(self.state, LinkState::Linked)
    }

    /// Acts on the whole messages in `inbox`.
    pub fn read(
        &mut self,
        host: HostId,
        inbox: &mut Buffer,
        outbox: &mut Outbox,
        relay: &mut Relay,
        hub: &HubState,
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
        hub: &HubState,
    ) -> Result<(), LinkError> {
        match (message, &self.state) {
            (Message::Refused(reason), _) => return Err(LinkError::Refused(reason)),
            (Message::Goodbye, _) => return Err(LinkError::Stopped),
            (Message::Heartbeat, _) | (_, LinkState::Refused(_)) => {}
            (Message::HostState(host_state), _) => {
                let revision = host_state.revision;
                let imported =
                    hub.registry().import(host, &self.address, host_state).map_err(|it| it.to_string());
                outbox.post(
                    &imported.clone().map_or_else(Message::Refused, |()| Message::StateAck(revision)),
                    &[],
                );
                self.state = imported.map_or_else(LinkState::Refused, |()| LinkState::Linked);
                hub.gateway.wake();
            }
            (_, LinkState::AwaitsState) => return Err(LinkError::Corrupt),
            (Message::Packet(packet), _) => {
                if let ack @ Err(_) = relay.take_packet(host, &packet, payload) {
                    outbox.post(&Message::Ack { flow: packet.flow, number: packet.number, ack }, &[]);
                }
            }
            (Message::Ack { flow, number, ack }, _) => relay.take_ack(host, flow, number, ack, payload),
            (Message::FlowEnded(flow), _) => relay.end_mirrors(host, |it| it == flow),
            (Message::Revision(revision), _) => outbox.post(&Message::StateAck(revision), &[]),
            (Message::Question, _) => outbox.post(&Message::report(hub.registry().report_for(host)), &[]),
            (Message::Report(report), _) => hub.registry().take_report(host, report),
            (Message::StateAck(revision), _) => {
                self.acked_revision = revision;
                hub.gateway.wake();
            }
            (Message::Waits(waits), _) => hub.registry().remote_hosts.set_waits(host, waits),
            (Message::Revoke(text), _) => {
                hub.registry().revoke(&text);
                hub.gateway.wake();
            }
        }
        Ok(())
    }
}
