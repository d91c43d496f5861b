//! The objects that a process has, for `rdma resource`.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use softefa_device_model::{CqNumber, Key, PdNumber, QpNumber, QpState, Transport, UarNumber};
use zerocopy::FromBytes;

/// A process may have more, which are not listed.
const PLACES: usize = 1 << 16;
const PLACE_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Item {
    Context(UarNumber),
    Pd { number: PdNumber, uar: UarNumber },
    Cq { number: CqNumber, uar: UarNumber, depth: u32 },
    Qp { number: QpNumber, pd: PdNumber, cqs: [CqNumber; 2], transport: Transport, state: QpState, psn: u32 },
    Mr { key: Key, pd: PdNumber, length: u64 },
    Ah(PdNumber),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// A position on the node.
    pub card: usize,
    /// Tells processes apart, whose numbers for PDs and CQs are their own.
    pub owner: u32,
    pub pid: Option<u32>,
    pub item: Item,
}

/// What a place holds. The lowest free one is used first, so the first `Unused` is the end.
#[derive(Serialize, Deserialize)]
enum Place {
    Unused,
    Free,
    Taken(usize, Item),
}

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Inventory([[AtomicU8; PLACE_BYTES]; PLACES]);

impl Inventory {
    pub fn set(&self, place: usize, item: Option<(usize, Item)>) {
        let (mut buffer, value) =
            ([0; PLACE_BYTES], item.map_or(Place::Free, |(card, item)| Place::Taken(card, item)));
        let bytes = postcard::to_slice(&value, &mut buffer).expect("every item fits");
        // The tag goes last.
        for (to, &byte) in self.0.get(place).into_iter().flat_map(|place| place.iter().zip(&*bytes).rev()) {
            to.store(byte, Relaxed);
        }
    }

    pub fn items(&self) -> impl Iterator<Item = (usize, Item)> {
        let places =
            self.0.iter().map(|place| postcard::from_bytes(&place.each_ref().map(|byte| byte.load(Relaxed))));
        places.take_while(|place| !matches!(place, Ok(Place::Unused))).filter_map(|place| match place {
            Ok(Place::Taken(card, item)) => Some((card, item)),
            _ => None,
        })
    }
}
