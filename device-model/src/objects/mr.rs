//! Registered memory. Every byte that the card moves for a request passes the checks here.

use std::collections::VecDeque;
use std::time::Duration;

use az::Az;

use super::config::MrConfig;
use super::page_list::Layout;
use super::table::Table;
use crate::abi::{Access, Gid, Key, PdNumber};
use crate::error::AccessError;
use crate::platform::{Address, Direction, DmaFault, Extent, Memory, MrUse, Platform, SharedBytes, Stores};

/// A range of an MR, as a request names it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sge {
    pub key: Key,
    pub address: u64,
    pub length: u32,
}

impl Sge {
    /// No descriptor has room for this key, so it differs from an empty buffer that software has named.
    pub const UNUSED: Self = Self { key: Key(u32::MAX), address: 0, length: 0 };

    /// Returns the first address that both ranges have.
    pub fn overlap(self, other: Self) -> Option<u64> {
        let start = self.address.max(other.address);
        let covers = |sge: Self| start - sge.address < sge.length.into();
        (self.key == other.key && covers(self) && covers(other)).then_some(start)
    }
}

pub(crate) fn total_length(list: &[Sge]) -> u64 {
    list.iter().map(|sge| u64::from(sge.length)).sum()
}

pub(crate) struct Mr {
    pub pd: PdNumber,
    pub pages: u64,
    iova: u64,
    size: u64,
    access: Access,
    layout: Layout,
    /// This is the start of an MR that has one extent.
    contiguous: Option<Address>,
}

impl Mr {
    /// Returns `None` if the MR is empty or wraps around the address space.
    pub fn new(config: &MrConfig) -> Option<Self> {
        let (size, contiguous) = match &config.layout {
            Layout::Extents(extents) => (
                extents.iter().try_fold(0, |size, extent| extent.length.checked_add(size))?,
                (extents.len() == 1).then(|| extents[0].start),
            ),
            Layout::Pages(pages) => (pages.length(), None),
        };
        let last = config.iova.checked_add(size.checked_sub(1)?)?;
        let page = |address: u64| address.checked_shr(config.page_shift.into());
        let pages = (page(last)? - page(config.iova)?).checked_add(1)?;
        Some(Self {
            pd: config.pd,
            pages,
            iova: config.iova,
            size,
            access: config.access,
            layout: config.layout.clone(),
            contiguous,
        })
    }

    pub fn start(&self) -> Address {
        self.run_at(0).start
    }

    /// Returns the memory that the MR names, with neighbouring pages joined.
    pub fn extents(&self) -> Vec<Extent> {
        let (mut extents, mut offset) = (Vec::<Extent>::new(), 0);
        while offset < self.size {
            let Extent { start, length } = self.run_at(offset);
            let length = length.min(self.size - offset);
            match extents.last_mut().filter(|last| last.start.plus(last.length) == start) {
                Some(last) => last.length += length,
                None => extents.push(Extent { start, length }),
            }
            offset += length;
        }
        extents
    }

    /// Returns contiguous memory that starts `offset` bytes into the MR.
    fn run_at(&self, mut offset: u64) -> Extent {
        match &self.layout {
            Layout::Pages(pages) => pages.rest_of_page(offset),
            Layout::Extents(extents) => {
                for &Extent { start, length } in extents {
                    if offset < length {
                        return Extent { start: start.plus(offset), length: length - offset };
                    }
                    offset -= length;
                }
                unreachable!("the offset has been checked")
            }
        }
    }

    /// Calls `copy` with each contiguous part of `bytes`, which lie at `address`.
    fn for_each_run(
        &self,
        address: u64,
        mut bytes: &SharedBytes,
        copy: impl Fn(Address, &SharedBytes) -> Result<(), DmaFault>,
    ) -> Result<(), DmaFault> {
        let mut offset = address - self.iova;
        while !bytes.is_empty() {
            let Extent { start, length } = self.run_at(offset);
            let (run, rest) = bytes.split_at(length.min(bytes.len() as u64).az());
            copy(start, run)?;
            offset += run.len() as u64;
            bytes = rest;
        }
        Ok(())
    }
}

/// Says whether the bytes of each aligned block become visible in order.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockOrder(pub bool);

impl BlockOrder {
    pub const BLOCK: u64 = 128;
}

#[derive(Default)]
pub(crate) struct MrTable {
    pub by_key: Table<Key, Mr>,
    pub order: BlockOrder,
    /// These keys were deregistered last. Each has its time, and the newest is first.
    retired: VecDeque<(Key, Duration)>,
}

/// The registered memory that one protection domain may reach with certain rights.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    mrs: &'a MrTable,
    pd: PdNumber,
    access: Access,
    is_loopback: bool,
}

impl MrTable {
    pub fn new(order: BlockOrder) -> Self {
        Self { order, ..Self::default() }
    }

    pub fn retire(&mut self, platform: &impl Platform, key: Key) {
        self.retired.truncate(Key::REMEMBERED - 1);
        self.retired.push_front((key, platform.now()));
    }

    /// Tells a key that was good from one that never was.
    #[cold]
    pub fn explain(&self, platform: &impl Platform, error: &mut AccessError) {
        let AccessError::UnknownKey(key) = *error else { return };
        *error = match self.retired.iter().find(|(retired, _)| *retired == key) {
            Some(&(_, at)) => AccessError::Deregistered { key, ago: platform.now() - at },
            None => platform.explain_key(key).unwrap_or(*error),
        };
    }

    pub fn view(&self, pd: PdNumber, access: Access) -> View<'_> {
        View { mrs: self, pd, access, is_loopback: false }
    }
}

impl View<'_> {
    /// Says which two cards the bytes travel between.
    pub fn between(self, own: Gid, peer: Gid) -> Self {
        Self { is_loopback: own == peer, ..self }
    }

    #[inline(always)]
    fn note_use(&self, memory: &impl Memory, key: Key, at: Address, length: usize, direction: Direction) {
        let is_remote = self.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        memory.note_use(MrUse { key, at, length, direction, is_loopback: self.is_loopback, is_remote });
    }

    #[inline(always)]
    fn mr(&self, Sge { key, address, length }: Sge) -> Result<&Mr, AccessError> {
        let mr = self.mrs.by_key.get(&key).ok_or(AccessError::UnknownKey(key))?;
        if mr.pd != self.pd {
            return Err(AccessError::ForeignKey(key));
        }
        if !mr.access.contains(self.access) {
            return Err(AccessError::Forbidden(key));
        }
        let end = address.checked_sub(mr.iova).and_then(|offset| offset.checked_add(length.into()));
        if end.is_none_or(|end| end > mr.size) {
            return Err(AccessError::OutOfBounds { key, address, length, iova: mr.iova, size: mr.size });
        }
        Ok(mr)
    }

    /// Checks one buffer, even if it is empty.
    #[inline(always)]
    pub fn check(self, sge: Sge) -> Result<(), AccessError> {
        self.mr(sge).map(drop)
    }

    /// Checks the buffers that are `in_use`.
    #[inline(always)]
    pub fn check_each(self, list: &[Sge], in_use: impl Fn(Sge) -> bool) -> Result<(), AccessError> {
        for &sge in list {
            if in_use(sge) {
                self.check(sge)?;
            }
        }
        Ok(())
    }

    /// Fills `into` from `list`, starting `skip` bytes into the list.
    #[inline(always)]
    pub fn gather(
        self,
        memory: &impl Memory,
        list: &[Sge],
        skip: u32,
        (into, stores): (&SharedBytes, Stores),
    ) -> Result<(), AccessError> {
        self.transfer(
            list,
            skip,
            into,
            #[inline(always)]
            move |key, at, run| {
                match stores {
                    Stores::Cached => memory.read(at, run)?,
                    Stores::Streaming => memory.stream(at, run)?,
                }
                self.note_use(memory, key, at, run.len(), Direction::FromMemory);
                Ok(())
            },
        )
    }

    /// Reads as [`View::gather`] does, but for the checker, so it does not count as a use of the memory.
    pub fn peek(
        &self,
        memory: &impl Memory,
        list: &[Sge],
        skip: u32,
        into: &SharedBytes,
    ) -> Result<(), AccessError> {
        self.transfer(list, skip, into, |_, at, run| memory.read(at, run))
    }

    /// Spreads `from` over `list`, starting `skip` bytes into the list.
    #[inline(always)]
    pub fn scatter(
        self,
        memory: &impl Memory,
        list: &[Sge],
        skip: u32,
        from: &SharedBytes,
    ) -> Result<(), AccessError> {
        self.transfer(
            list,
            skip,
            from,
            #[inline(always)]
            move |key, at, run| {
                if let BlockOrder(true) = self.mrs.order {
                    memory.write_in_order(at, run)?;
                } else {
                    memory.write(at, run)?;
                }
                self.note_use(memory, key, at, run.len(), Direction::ToMemory);
                Ok(())
            },
        )
    }

    #[inline(always)]
    fn transfer(
        self,
        list: &[Sge],
        skip: u32,
        bytes: &SharedBytes,
        copy: impl Fn(Key, Address, &SharedBytes) -> Result<(), DmaFault>,
    ) -> Result<(), AccessError> {
        // Most packets lie within the first buffer, and in a process every MR is one extent.
        if let [sge, ..] = *list
            && !bytes.is_empty()
            && skip as usize + bytes.len() <= sge.length as usize
            && let Ok(&Mr { contiguous: Some(start), iova, .. }) = self.mr(sge)
        {
            let address = sge.address + u64::from(skip);
            return copy(sge.key, start.plus(address - iova), bytes)
                .map_err(|DmaFault| AccessError::Unmapped { key: sge.key, address });
        }
        self.transfer_in_runs(list, skip, bytes, copy)
    }

    #[cold]
    #[inline(never)]
    fn transfer_in_runs(
        self,
        list: &[Sge],
        mut skip: u32,
        mut bytes: &SharedBytes,
        copy: impl Fn(Key, Address, &SharedBytes) -> Result<(), DmaFault>,
    ) -> Result<(), AccessError> {
        for &sge in list {
            let within = skip.min(sge.length);
            skip -= within;
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min((sge.length - within) as usize));
            if !part.is_empty() {
                let mr = self.mr(sge)?;
                let address = sge.address + u64::from(within);
                mr.for_each_run(address, part, |at, run| copy(sge.key, at, run))
                    .map_err(|DmaFault| AccessError::Unmapped { key: sge.key, address })?;
            }
        }
        Ok(())
    }
}
