//! The three forms in which a driver lists an MR's pages.

use std::sync::Arc;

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

/// Says where an MR's bytes are.
#[derive(Clone, Debug)]
pub enum Layout {
    Extents(Vec<Extent>),
    Pages(Pages),
}

/// Holds one address for each page, so the card's limit on pages bounds the memory that all lists take.
#[derive(Clone, Debug)]
pub struct Pages {
    span: PageSpan,
    addresses: Arc<Vec<u64>>,
}

impl Pages {
    pub(crate) fn length(&self) -> u64 {
        self.span.length
    }

    /// Returns the bytes from `offset` into the MR to the end of their page.
    pub(crate) fn rest_of_page(&self, offset: u64) -> Extent {
        let (position, size) = (self.span.offset + offset, self.span.page_size);
        let page = self.addresses[(position / size).az::<usize>()];
        Extent { start: Address::host(page + position % size), length: size - position % size }
    }
}

/// An MR's bytes, before it is known where they are.
#[derive(Clone, Copy, Debug)]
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

    /// Copies the list, which the driver frees when its command completes.
    pub fn layout(self, memory: &impl Memory, list: PageList) -> Result<Layout, PageListError> {
        let mut addresses = Vec::new();
        list.for_each(memory, self.pages, |page| {
            addresses.push(page);
            if page.is_multiple_of(self.page_size) { Ok(()) } else { Err(PageListError::Misaligned(page)) }
        })?;
        if addresses.is_sorted_by(|page, next| page.checked_add(self.page_size) == Some(*next)) {
            let start = Address::host(addresses[0] + self.offset);
            return Ok(Layout::Extents(vec![Extent { start, length: self.length }]));
        }
        addresses.shrink_to_fit();
        Ok(Layout::Pages(Pages { span: self, addresses: addresses.into() }))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_lies_in_its_page() {
        let span = PageSpan::new(0x1f00, 0x1200, 12).unwrap();
        let pages = Pages { span, addresses: vec![0x9000, 0x9000, 0x4000].into() };
        for (offset, start, length) in [(0, 0x9f00, 0x100), (0x100, 0x9000, 0x1000), (0x11ff, 0x40ff, 0xf01)]
        {
            let rest = pages.rest_of_page(offset);
            assert_eq!((rest.start, rest.length), (Address::host(start), length));
        }
    }
}
