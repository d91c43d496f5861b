//! What the fabric delivers packets and ACKs to.

use super::{Card, is_silent};
use crate::error::Nak;
use crate::platform::{Ack, Header, Observer, PacketId, Platform, SharedBytes, TxContext};

/// A card, with or without a PCI front end. `P` is the machine that it is plugged into.
pub trait Device<P> {
    /// Executes a packet. `slot` holds its payload, or takes the data of a read.
    ///
    /// `ack` is called before any receive completion is written, so a program that exits on seeing its
    /// last message has acknowledged it. It is not called for a [`Header::FIRST_COPY`].
    fn respond(
        &mut self,
        platform: &P,
        header: &Header,
        packet_id: Option<PacketId>,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    );

    /// Handles the ACK or NAK of a packet that this card sent. `slot` holds the data of a read.
    fn on_ack(&mut self, platform: &P, context: TxContext, ack: Ack, slot: &SharedBytes);
}

impl<P: Platform> Device<P> for Card {
    #[inline(always)]
    fn respond(
        &mut self,
        platform: &P,
        header: &Header,
        packet_id: Option<PacketId>,
        slot: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        if is_silent(platform) {
            return if header.flags & Header::FIRST_COPY == 0 {
                ack(Err(Nak::SILENT))
            };
        }
        let ack = |answer| {
            platform.observer().acknowledged(header, answer);
            ack(answer);
        };
        match packet_id {
            Some(packet_id) => self.respond_tracked(platform, packet_id, header, slot, ack),
            None => self.execute_packet(platform, header, slot, ack),
        }
    }

    #[inline(always)]
    fn on_ack(&mut self, platform: &P, context: TxContext, ack: Ack, slot: &SharedBytes) {
        // The packet is sent again if the card wakes.
        let ack = if is_silent(platform) { Err(Nak::Lost) } else { ack };
        self.handle_ack(platform, context, ack, slot);
    }
}
