//! Regions for kernel verbs: allocated empty, then given pages and emptied again by WQEs.

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::Card;
use super::admin::claim_mr;
use crate::abi::io::{FastRegister, TxWqe};
use crate::abi::{Access, Key, PdNumber};
use crate::error::{AccessError, AdminError, PageListError, WcError, WqeError, require, require_object};
use crate::objects::{Mr, MrConfig, PageList, PageSpan, WqeInfo, check_control_bits};
use crate::platform::{Memory, ResourceAllocator};

/// Above this bit a key holds a generation, which the driver chooses.
const GENERATION_SHIFT: u32 = 20;
/// The list is read on the data path, so it must be short.
const MAX_PAGES: u32 = 4096;

fn stem(key: Key) -> u32 {
    key.0 % (1 << GENERATION_SHIFT)
}

struct FastMr {
    pd: PdNumber,
    claimed: Key,
    max_pages: u64,
    /// The key under which it is among the card's regions.
    registered: Option<Key>,
}

#[derive(Default)]
pub(crate) struct FastMrTable(FxHashMap<u32, FastMr>);

impl FastMrTable {
    /// Whether `key` is some generation of a fast region's.
    pub fn covers(&self, key: Key) -> bool {
        self.0.contains_key(&stem(key))
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.values().map(|region| region.claimed)
    }

    pub fn any_in(&self, pd: PdNumber) -> bool {
        self.0.values().any(|region| region.pd == pd)
    }
}

impl Card {
    pub fn alloc_mr(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        pd: PdNumber,
        max_pages: u32,
    ) -> Result<Key, AdminError> {
        require_object(self.pds.contains(&pd), pd)?;
        require((1..=MAX_PAGES).contains(&max_pages), "number of pages", max_pages)?;
        let claimed = claim_mr(allocator, max_pages.into(), |key| {
            let mut generations = (stem(key)..1 << Key::BITS).step_by(1 << GENERATION_SHIFT).map(Key);
            !self.fast_mrs.covers(key) && !generations.any(|key| self.mrs.by_key.contains_key(&key))
        })?;
        let region = FastMr { pd, claimed, max_pages: max_pages.into(), registered: None };
        self.fast_mrs.0.insert(stem(claimed), region);
        Ok(claimed)
    }

    /// Gives the key and the pages that it had claimed.
    pub(crate) fn remove_fast_mr(&mut self, key: Key) -> Option<(Key, u64)> {
        let region = self.fast_mrs.0.remove(&stem(key))?;
        region.registered.map(|key| self.mrs.by_key.remove(&key));
        Some((region.claimed, region.max_pages))
    }

    /// Takes effect when it is fetched, so later requests see it and earlier ones are not waited for.
    pub(crate) fn change_fast_mr(
        &mut self,
        memory: &impl Memory,
        wqe_info: WqeInfo,
        wqe: &TxWqe,
    ) -> Result<(), WcError> {
        check_control_bits(&wqe.meta)?;
        let (request, _) =
            FastRegister::read_from_prefix(wqe.data.as_bytes()).expect("a WQE has room for it");
        let (key, pd) = (Key::from_descriptor(request.key.get()), self.qps[&wqe_info.qp].config.pd);
        let fast = self.fast_mrs.0.get_mut(&stem(key)).ok_or(AccessError::UnknownKey(key))?;
        if fast.pd != pd {
            return Err(AccessError::ForeignKey(key).into());
        }
        match (wqe_info.opcode, fast.registered) {
            (FastRegister::OPCODE, Some(old)) => return Err(AccessError::StillRegistered(old).into()),
            (FastRegister::OPCODE, None) => {
                self.mrs.by_key.insert(key, fast.read_pages(memory, &request).map_err(WqeError::from)?);
                fast.registered = Some(key);
            }
            (_, Some(current)) if current != key => return Err(AccessError::UnknownKey(key).into()),
            _ => drop(fast.registered.take().map(|key| self.mrs.by_key.remove(&key))),
        }
        Ok(())
    }
}

impl FastMr {
    fn read_pages(&self, memory: &impl Memory, request: &FastRegister) -> Result<Mr, PageListError> {
        let (iova, page_shift, at) =
            (request.iova.get(), request.flags & FastRegister::PAGE_SHIFT, request.pages.get());
        let list = match request.flags & FastRegister::HAS_LIST {
            0 => PageList::Inline(&[at]),
            _ => PageList::Direct { at, room: self.max_pages },
        };
        let extents = PageSpan::new(iova, request.length.get(), page_shift)?.extents(memory, list)?;
        let access = Access::from_bits_truncate(request.permissions);
        Mr::new(&MrConfig { pd: self.pd, iova, extents, page_shift, access }).ok_or(PageListError::Range)
    }
}
