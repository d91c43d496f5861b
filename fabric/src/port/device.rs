//! Hands what a port receives to the card that it is for.

use softefa_device_model::card::Device;
use softefa_device_model::platform::{Ack, SharedBytes, TxContext};

use crate::ring::RxPacket;

/// The cards behind a port. A card is named by its position on the node.
pub(super) trait Cards {
    fn count(&self) -> usize;
    fn respond(&mut self, card: usize, packet: &RxPacket);
    fn on_ack(&mut self, card: usize, context: TxContext, ack: Ack, slot: &SharedBytes);
}

/// The pair is the devices and a function that returns the platform of each.
impl<P, D: Device<P>, F: Fn(usize) -> P> Cards for (&mut [D], F) {
    fn count(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn respond(&mut self, card: usize, packet: &RxPacket) {
        let (devices, platform_of) = self;
        let RxPacket { header, packet_id, .. } = packet;
        devices[card]
            .respond(&platform_of(card), header, *packet_id, packet.payload(), |ack| packet.ack(ack));
    }

    #[inline(always)]
    fn on_ack(&mut self, card: usize, context: TxContext, ack: Ack, slot: &SharedBytes) {
        let (devices, platform_of) = self;
        devices[card].on_ack(&platform_of(card), context, ack, slot);
    }
}
