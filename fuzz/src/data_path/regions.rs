//! The regions that a card has been given, and so the memory that each key may open.

use std::ops::Range;

use softefa_device_model::abi::io::TxBufDesc;
use softefa_device_model::abi::{Access, Key, PdNumber};
use softefa_device_model::objects::MrConfig;

use crate::bench::{self, DATA, Node};
use crate::input::Input;

struct Region {
    key: Key,
    iova: u64,
    extents: Vec<Range<u64>>,
    /// This is `None` if the MR is deregistered, or in another PD than the queue pair.
    access: Option<Access>,
}

impl Region {
    fn size(&self) -> u64 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }
}

pub struct Regions {
    all: Vec<Region>,
    foreign_pd: PdNumber,
}

impl Regions {
    pub fn new(node: &mut Node) -> Self {
        node.supply.surplus = 64;
        let mut regions = Self { all: Vec::new(), foreign_pd: node.card.alloc_pd(&mut node.supply).unwrap() };
        regions.add_all_data(node.key);
        regions
    }

    pub fn add_all_data(&mut self, key: Key) {
        self.all.push(Region { key, iova: DATA.start, extents: vec![DATA], access: Some(Access::all()) });
    }

    pub fn register(&mut self, node: &mut Node, input: &mut Input) {
        let pd = if input.one_in(4) { self.foreign_pd } else { node.config.pd };
        let access = Access::from_bits_truncate(!input.any::<u8>());
        let iova = input.number(&[DATA.start, 0, u64::MAX - 0x3ff]);
        let extents: Vec<_> = (0..=input.below(3))
            .map(|_| {
                let start = DATA.start + input.below(0x1c00) as u64;
                start..start + input.pick(&[0x400, 0x101, 1, 0])
            })
            .collect();
        let command = MrConfig { iova, ..bench::region(pd, extents.clone(), access) };
        if let Ok(key) = node.card.register_mr(&mut node.supply, &command) {
            self.all.push(Region { key, iova, extents, access: (pd == node.config.pd).then_some(access) });
        }
    }

    pub fn deregister(&mut self, node: &mut Node, input: &mut Input) {
        let region = input.below(self.all.len());
        let Region { key, access, .. } = &mut self.all[region];
        if node.card.deregister_mr(&node.machine, &mut node.supply, *key).is_ok() {
            *access = None;
        }
    }

    /// Returns a buffer, which is mostly at one end of an MR.
    pub fn buffer(&self, input: &mut Input, length: u32) -> TxBufDesc {
        let region = &self.all[input.below(self.all.len())];
        let room = region.size().wrapping_sub(length.into());
        let address = region.iova.wrapping_add(input.number(&[0, room, room / 2]));
        TxBufDesc {
            length: length.into(),
            key: input.number(&[region.key.0]).into(),
            address: address.into(),
        }
    }

    /// Returns where `part` of a buffer lies. It lies nowhere unless its key opens the whole buffer.
    pub fn locate(&self, buffer: &TxBufDesc, part: Range<u64>, access: Access) -> Vec<Range<u64>> {
        let length = u64::from(buffer.length.get());
        let opened = self.all.iter().find_map(|region| {
            let offset = buffer.address.get().checked_sub(region.iova)?;
            let opens = region.key.0 == buffer.key.get()
                && region.access?.contains(access)
                && offset.checked_add(length)? <= region.size();
            opens.then_some((region, offset))
        });
        let Some((region, offset)) = opened else { return Vec::new() };
        let mut passed = 0;
        let overlap = |extent: &Range<u64>| {
            let place =
                |at: u64| (extent.start + (offset + at.min(length)).saturating_sub(passed)).min(extent.end);
            let overlap = place(part.start)..place(part.end);
            passed += extent.end - extent.start;
            overlap
        };
        region.extents.iter().map(overlap).collect()
    }
}
