//! The objects that a process has, for `rdma resource`.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{CqNumber, Key, PdNumber, QpNumber, QpState, Transport, UarNumber};
use zerocopy::FromBytes;

/// A process may have more, which are not listed.
const SLOTS: usize = 1 << 16;
const SLOT_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ResEntry {
    Context(UarNumber),
    Pd { number: PdNumber, uar: UarNumber },
    Cq { number: CqNumber, uar: UarNumber, depth: u32 },
    Qp { number: QpNumber, pd: PdNumber, cqs: [CqNumber; 2], transport: Transport, state: QpState, psn: u32 },
    Mr { key: Key, pd: PdNumber, length: u64 },
    Ah(PdNumber),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ResRow {
    /// A position on the node.
    pub card: usize,
    /// Tells processes apart, whose numbers for PDs and CQs are their own.
    pub owner: u32,
    pub pid: Option<u32>,
    pub item: ResEntry,
}

/// What a place holds. The lowest free one is used first, so the first `Unused` is the end.
#[derive(Serialize, Deserialize)]
enum Slot {
    Unused,
    Free,
    Taken(usize, ResEntry),
}

#[derive(FromBytes)]
#[repr(C)]
pub struct ResTrack([[AtomicU8; SLOT_BYTES]; SLOTS]);

impl ResTrack {
    pub fn set(&self, slot: usize, item: Option<(usize, ResEntry)>) {
        let (mut buffer, value) =
            ([0; SLOT_BYTES], item.map_or(Slot::Free, |(card, item)| Slot::Taken(card, item)));
        let bytes = postcard::to_slice(&value, &mut buffer).expect("every item fits");
        // The tag goes last.
        for (to, &byte) in self.0.get(slot).into_iter().flat_map(|slot| slot.iter().zip(&*bytes).rev()) {
            to.store(byte, Relaxed);
        }
    }

    pub fn items(&self) -> impl Iterator<Item = (usize, ResEntry)> {
        let slots =
            self.0.iter().map(|slot| postcard::from_bytes(&slot.each_ref().map(|byte| byte.load(Relaxed))));
        slots.take_while(|slot| !matches!(slot, Ok(Slot::Unused))).filter_map(|slot| match slot {
            Ok(Slot::Taken(card, item)) => Some((card, item)),
            _ => None,
        })
    }
}
