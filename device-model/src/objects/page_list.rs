//! The three forms in which a driver lists an MR's pages.

use az::Az;
use zerocopy::IntoBytes;

use crate::abi::admin::{Chunk, CtrlBuffInfo, PAGES_PER_LIST_PAGE};
use crate::error::PageListError;
use crate::platform::{Address, DmaFault, Extent, Memory, read_value, shared_bytes};
use crate::profile::Profile;

const ADDRESS_SIZE: u64 = size_of::<u64>() as u64;

pub(crate) enum PageList<'a> {
    Inline(&'a [u64]),
    Direct {
        at: u64,
        room: u64,
    },
    /// The list is a chain of chunks, which point to pages of addresses. Drivers disagree on the length of a
    /// full last chunk, so only the number of pages counts.
    Chained {
        first_chunk: u64,
    },
}

/// An MR's bytes, before it is known where they are.
#[derive(Clone, Copy)]
pub(crate) struct PageSpan {
    page_size: u64,
    /// The MR starts this far into its first page.
    offset: u64,
    length: u64,
    pub pages: u64,
}

impl PageSpan {
    pub fn new(iova: u64, length: u64, page_shift: u8) -> Result<Self, PageListError> {
        let page_size = 1u64.checked_shl(page_shift.into()).filter(|size| size & Profile::PAGE_SIZES != 0);
        let page_size = page_size.ok_or(PageListError::PageSize(page_shift))?;
        let last =
            length.checked_sub(1).and_then(|rest| iova.checked_add(rest)).ok_or(PageListError::Range)?;
        Ok(Self {
            page_size,
            offset: iova % page_size,
            length,
            pages: last / page_size - iova / page_size + 1,
        })
    }

    /// Copies the list, which the driver frees when its command completes. Adjacent pages are merged.
    pub fn extents(mut self, memory: &impl Memory, list: PageList) -> Result<Vec<Extent>, PageListError> {
        let mut extents = Vec::<Extent>::new();
        list.for_each(memory, self.pages, |page| {
            if !page.is_multiple_of(self.page_size) {
                return Err(PageListError::Misaligned(page));
            }
            let start = Address::host(page + self.offset);
            let length = self.length.min(self.page_size - self.offset);
            self.offset = 0;
            self.length -= length;
            match extents.last_mut() {
                Some(last) if last.start.plus(last.length) == start => last.length += length,
                _ => extents.push(Extent { start, length }),
            }
            Ok(())
        })?;
        Ok(extents)
    }
}

impl PageList<'_> {
    fn for_each(
        self,
        memory: &impl Memory,
        needed: u64,
        mut take: impl FnMut(u64) -> Result<(), PageListError>,
    ) -> Result<(), PageListError> {
        let require_room =
            |room| if needed > room { Err(PageListError::TooShort { needed, room }) } else { Ok(()) };
        let mut batches = (0..needed).step_by(PAGES_PER_LIST_PAGE).map(|done| (done, needed - done));
        let mut take_batch = |at: u64, left: u64| {
            let mut buffer = [0u64; PAGES_PER_LIST_PAGE];
            let pages = &mut buffer[..PAGES_PER_LIST_PAGE.min(left.az())];
            memory.read(Address::host(at), shared_bytes(pages.as_mut_bytes())).map_err(unmapped(at))?;
            pages.iter().try_for_each(|&page| take(page))
        };
        match self {
            Self::Inline(pages) => {
                require_room(pages.len() as u64)?;
                pages[..needed.az::<usize>()].iter().try_for_each(|&page| take(page))
            }
            Self::Direct { at, room } => {
                require_room(room)?;
                batches.try_for_each(|(done, left)| take_batch(at.wrapping_add(done * ADDRESS_SIZE), left))
            }
            Self::Chained { first_chunk: mut chunk } => {
                for (index, (_, left)) in batches.enumerate() {
                    let within = (index % Chunk::POINTERS) as u64;
                    if within == 0 && index > 0 {
                        let link = Address::host(chunk).plus(std::mem::offset_of!(Chunk, next) as u64);
                        chunk = read_value::<CtrlBuffInfo>(memory, link).map_err(unmapped(chunk))?.address;
                    }
                    let pointer = read_value(memory, Address::host(chunk).plus(within * ADDRESS_SIZE));
                    take_batch(pointer.map_err(unmapped(chunk))?, left)?;
                }
                Ok(())
            }
        }
    }
}

fn unmapped(address: u64) -> impl Fn(DmaFault) -> PageListError {
    move |DmaFault| PageListError::Unmapped(address)
}
