//! What a real card does only now and then, or only between certain cards.

use std::sync::atomic::Ordering::Relaxed;

use az::Az;

use super::Card;
use super::responder::remote_range;
use crate::abi::{Access, Operation};
use crate::error::{Nak, Violation};
use crate::objects::View;
use crate::platform::{Header, Observer, Platform, SharedBytes, shared_bytes};

/// A payload is compared with memory in parts of this many bytes.
const PART: usize = 1024;

impl Card {
    /// Judges a packet between a P4d and another type of card.
    #[cold]
    pub(super) fn admit_other_generation(
        &self,
        platform: &impl Platform,
        header: &Header,
        operation: Operation,
    ) -> Result<(), Nak> {
        let is_from_p4d = header.has(Header::FROM_P4D);
        if is_from_p4d && operation == Operation::Read {
            return Err(Nak::ReadByP4d);
        }
        if self.checker.is_some() {
            platform.observer().warn(Violation::MixedGenerations { qp: header.dest_qp, is_from_p4d });
        }
        Ok(())
    }

    /// Returns the target's memory and the payload of a write that may land twice.
    fn doubled_write<'a>(
        &self,
        header: &Header,
        slot: &'a SharedBytes,
    ) -> Option<(View<'_>, &'a SharedBytes)> {
        let may_land_twice = !self.profile.capabilities.ordered_blocks && !header.has(Header::ACK_ONLY);
        let pd = self.pd_for_write(header, slot).filter(|_| may_land_twice)?;
        let view = self.mrs.view(pd, Access::REMOTE_WRITE).between(self.gid, header.source);
        Some((view, &slot[..header.packet_length.az()]))
    }

    /// Places the first copy of a write. Its request is still outstanding, since only the second gets an ACK.
    #[cold]
    pub(super) fn land_first_copy(&self, platform: &impl Platform, header: &Header, slot: &SharedBytes) {
        if let Some((view, payload)) = self.doubled_write(header, slot) {
            // The second copy will meet the same error, and report it.
            let _ = view.scatter(platform.memory(), &remote_range(header), header.packet_offset, payload);
        }
    }

    /// Reports it if the second copy of a write is about to undo a change to the first.
    #[cold]
    pub(super) fn inspect_second_copy(&self, platform: &impl Platform, header: &Header, slot: &SharedBytes) {
        let Some((view, payload)) = self.doubled_write(header, slot) else { return };
        let changed =
            (header.packet_offset..).step_by(PART).zip(payload.chunks(PART)).find_map(|(start, part)| {
                let now = &mut [0; PART][..part.len()];
                view.peek(platform.memory(), &remote_range(header), start, shared_bytes(now)).ok()?;
                let within = now.iter().zip(part).position(|(&now, sent)| now != sent.load(Relaxed))?;
                Some(header.remote_address + u64::from(start) + within as u64)
            });
        if let Some(address) = changed {
            platform.observer().warn(Violation::LandedTwice {
                qp: header.dest_qp,
                address,
                key: header.rkey,
            });
        }
    }
}
