//! Fast MRs, which kernel verbs allocate empty, and which WQEs then fill and empty again.

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::Card;
use super::admin::claim_mr;
use crate::abi::io::{FAST_REG, FastMrRegReq, TxWqe};
use crate::abi::{Access, Key, PdNumber};
use crate::error::{AccessError, AdminError, PageListError, WcError, WqeError, require, require_object};
use crate::objects::{Mr, MrConfig, PageList, PageSpan, WqeInfo, check_control_bits};
use crate::platform::{Memory, ResourceAllocator};

/// Above this bit a key holds a generation, which the driver chooses.
const GENERATION_SHIFT: u32 = 20;
/// The list is read on the data path, so it must be short.
const MAX_PAGES: u32 = 4096;

pub(crate) fn key_index(key: Key) -> u32 {
    key.0 % (1 << GENERATION_SHIFT)
}

struct FastMr {
    pd: PdNumber,
    claimed: Key,
    max_pages: u64,
    /// While the MR has pages, the card's table of MRs has it under this key.
    registered: Option<Key>,
}

#[derive(Default)]
pub(crate) struct FastMrTable(FxHashMap<u32, FastMr>);

impl FastMrTable {
    /// Returns whether `key` is some generation of a fast MR's key.
    pub fn covers(&self, key: Key) -> bool {
        self.0.contains_key(&key_index(key))
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.values().map(|mr| mr.claimed)
    }

    pub fn any_in(&self, pd: PdNumber) -> bool {
        self.0.values().any(|mr| mr.pd == pd)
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
            let mut generations = (key_index(key)..1 << Key::BITS).step_by(1 << GENERATION_SHIFT).map(Key);
            !self.fast_mrs.covers(key) && !generations.any(|key| self.mrs.by_key.contains_key(&key))
        })?;
        let mr = FastMr { pd, claimed, max_pages: max_pages.into(), registered: None };
        self.fast_mrs.0.insert(key_index(claimed), mr);
        Ok(claimed)
    }

    /// Removes a fast MR, and returns the key and the number of pages that it had claimed.
    pub(crate) fn remove_fast_mr(&mut self, key: Key) -> Option<(Key, u64)> {
        let mr = self.fast_mrs.0.remove(&key_index(key))?;
        if let Some(key) = mr.registered {
            self.mrs.by_key.swap_remove(&key);
        }
        Some((mr.claimed, mr.max_pages))
    }

    /// Executes a `FAST_REG` or `FAST_INV` as soon as it is fetched, so later requests see the change and
    /// earlier ones are not waited for.
    pub(crate) fn change_fast_mr(
        &mut self,
        memory: &impl Memory,
        wqe_info: WqeInfo,
        wqe: &TxWqe,
    ) -> Result<(), WcError> {
        check_control_bits(&wqe.meta)?;
        let (request, _) =
            FastMrRegReq::read_from_prefix(wqe.data.as_bytes()).expect("a WQE has room for it");
        let key = Key::from_descriptor(request.lkey.get());
        let pd = self.qps[&wqe_info.qp].config.pd;
        let fast = self.fast_mrs.0.get_mut(&key_index(key)).ok_or(AccessError::UnknownKey(key))?;
        if fast.pd != pd {
            return Err(AccessError::ForeignKey(key).into());
        }
        match (wqe_info.opcode, fast.registered) {
            (FAST_REG, Some(old)) => return Err(AccessError::StillRegistered(old).into()),
            (FAST_REG, None) => {
                self.mrs.by_key.insert(key, fast.read_pages(memory, &request).map_err(WqeError::from)?);
                fast.registered = Some(key);
            }
            (_, Some(current)) if current != key => return Err(AccessError::UnknownKey(key).into()),
            (_, Some(_)) => {
                self.mrs.by_key.swap_remove(&key);
                fast.registered = None;
            }
            (_, None) => {}
        }
        Ok(())
    }
}

impl FastMr {
    fn read_pages(&self, memory: &impl Memory, request: &FastMrRegReq) -> Result<Mr, PageListError> {
        let iova = request.iova.get();
        let page_shift = request.flags & FastMrRegReq::PHYS_PAGE_SIZE_SHIFT;
        let at = request.pbl.get();
        let list = if request.flags & FastMrRegReq::DIRECT_PBL == 0 {
            PageList::Inline(&[at])
        } else {
            PageList::Direct { at, room: self.max_pages }
        };
        let layout = PageSpan::new(iova, request.mr_length.get(), page_shift)?.layout(memory, list)?;
        let access = Access::from_bits_truncate(request.permissions);
        Mr::new(&MrConfig { pd: self.pd, iova, layout, page_shift, access }).ok_or(PageListError::Range)
    }
}
