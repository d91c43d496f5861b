//! The objects that a process has, for `rdma resource`.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{CqNumber, Key, PdNumber, QpNumber, QpState, Transport, UarNumber};
use zerocopy::FromBytes;

/// A process may have more objects than this, but the rest are not listed.
const MAX_ENTRIES: usize = 1 << 16;
const ENTRY_BYTES: usize = 32;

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
    /// This is the card's position on its node.
    pub card: usize,
    /// Tells processes apart, since each numbers its own PDs and CQs.
    pub owner: u32,
    pub pid: Option<u32>,
    pub item: ResEntry,
}

/// The content of one entry. The lowest free entry is used first, so the first `Unused` ends the table.
#[derive(Serialize, Deserialize)]
enum Stored {
    Unused,
    Free,
    Taken(usize, ResEntry),
}

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct ResTrack([[AtomicU8; ENTRY_BYTES]; MAX_ENTRIES]);

impl ResTrack {
    pub fn set(&self, index: usize, item: Option<(usize, ResEntry)>) {
        let Some(entry) = self.0.get(index) else { return };
        let value = item.map_or(Stored::Free, |(card, item)| Stored::Taken(card, item));
        let mut buffer = [0; ENTRY_BYTES];
        let bytes = postcard::to_slice(&value, &mut buffer).expect("every item fits");
        // The tag is stored last, because the hub may be reading.
        for (to, &byte) in entry.iter().zip(&*bytes).rev() {
            to.store(byte, Relaxed);
        }
    }

    pub fn items(&self) -> impl Iterator<Item = (usize, ResEntry)> {
        let entries =
            self.0.iter().map(|entry| postcard::from_bytes(&entry.each_ref().map(|byte| byte.load(Relaxed))));
        entries.take_while(|entry| !matches!(entry, Ok(Stored::Unused))).filter_map(|entry| match entry {
            Ok(Stored::Taken(card, item)) => Some((card, item)),
            _ => None,
        })
    }
}
