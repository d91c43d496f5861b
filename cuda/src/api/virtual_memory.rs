//! The calls with which a program reserves addresses and maps memory by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{In, Out};
use crate::abi::*;
use crate::arena::LARGE_PAGE;
use crate::device::{self, Device};
use crate::memory::{self, Mapping, Memory, Origin, range_of};
use crate::pages::{Pages, Uses};
use crate::status::{Error, Result, require, require_or};
use crate::stream;

/// A `CUmemGenericAllocationHandle`, which is only compared and never dereferenced.
pub type Handle = *const Pages;

impl Memory {
    pub fn pages_of(&self, handle: Handle) -> Result<Arc<Pages>> {
        self.handles.iter().find(|it| Arc::as_ptr(it) == handle).cloned().ok_or(Error::InvalidValue)
    }

    pub fn new_handle(&mut self, pages: Arc<Pages>) -> Handle {
        let handle = Arc::as_ptr(&pages);
        self.handles.push(pages);
        handle
    }

    /// Returns the program's own mappings that make up exactly this range.
    fn whole_mappings(&mut self, address: u64, length: u64) -> Result<Vec<&mut Mapping>> {
        let range = range_of(address, length)?;
        let all = self.covering(&range)?;
        require(all[0].context().is_none() && (all[0].range.start..all[all.len() - 1].range.end) == range)?;
        Ok(all)
    }
}

fn require_whole_pages(length: u64) -> Result {
    require(length > 0 && length.is_multiple_of(LARGE_PAGE))
}

/// Returns `None` for the host, and for any of its NUMA nodes.
fn device_at(location: &MemLocation) -> Result<Option<Device>> {
    require(location.r#type >= CU_MEM_LOCATION_TYPE_DEVICE)?;
    (location.r#type == CU_MEM_LOCATION_TYPE_DEVICE).then(|| Device::of(location.id)).transpose()
}

api!(
    fn cuMemGetAllocationGranularity(granularity: Out<u64>) -> Result {
        granularity.set(LARGE_PAGE)
    }

    fn cuMemAddressReserve(address: Out<u64>, length: u64, alignment: u64, _hint: u64, flags: u64) -> Result {
        require(flags == 0 && (alignment == 0 || alignment.is_power_of_two()))
            .and(require_whole_pages(length))?;
        address.set_with(|| memory::with(|memory| memory.arena.reserve(length, alignment.max(LARGE_PAGE))))
    }

    fn cuMemAddressFree(address: u64, length: u64) -> Result {
        let range = range_of(address, length)?;
        memory::with(|memory| {
            let is_in_use = memory.all().any(|it| range.contains(&it.range.start));
            require(!is_in_use && memory.arena.reservation_with(address) == Some(range))?;
            memory.arena.release(address);
            Ok(())
        })
    }

    fn cuMemCreate(
        handle: Out<Handle>,
        length: u64,
        properties: In<MemAllocationProp>,
        flags: u64,
    ) -> Result {
        let MemAllocationProp { r#type, location, requested_handle_types, alloc_flags, .. } =
            properties.get(0)?;
        require(r#type == CU_MEM_ALLOCATION_TYPE_PINNED && flags == 0).and(require_whole_pages(length))?;
        require_or(
            requested_handle_types & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == 0,
            Error::NotSupported,
        )?;
        let device = device_at(&location)?;
        let rdma = device.is_none() || alloc_flags.gpu_direct_rdma_capable != 0;
        let uses = Uses { rdma, sharing: requested_handle_types != 0 };
        device::initialized()?;
        memory::with(|memory| {
            handle.set_with(|| {
                memory.pages.allocate(device, length, uses).map(|pages| memory.new_handle(pages))
            })
        })
    }

    fn cuMemRelease(handle: Handle) -> Result {
        memory::with(|memory| {
            let index = memory.handles.iter().position(|it| Arc::as_ptr(it) == handle);
            memory.handles.swap_remove(index.ok_or(Error::InvalidValue)?);
            Ok(())
        })
    }

    fn cuMemMap(address: u64, length: u64, offset: u64, handle: Handle, flags: u64) -> Result {
        require(offset == 0 && flags == 0 && address.is_multiple_of(LARGE_PAGE))
            .and(require_whole_pages(length))?;
        let range = range_of(address, length)?;
        memory::with(|memory| memory.map(range, memory.pages_of(handle)?, Origin::Mapped(BTreeMap::new())))
    }

    fn cuMemUnmap(address: u64, length: u64) -> Result {
        stream::finish_all()?;
        memory::with(|memory| {
            let starts: Vec<_> =
                memory.whole_mappings(address, length)?.iter().map(|it| it.range.start).collect();
            starts.into_iter().try_for_each(|start| memory.unmap(start))
        })
    }

    fn cuMemSetAccess(address: u64, length: u64, grants: In<MemAccessDesc>, count: usize) -> Result {
        let grant = |index| {
            let MemAccessDesc { location, flags } = grants.get(index)?;
            require([0, CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE].contains(&flags))?;
            Ok((device_at(&location)?, flags))
        };
        let grants = (0..count).map(grant).collect::<Result<Vec<_>>>()?;
        require(count > 0)?;
        memory::with(|memory| {
            for mapping in memory.whole_mappings(address, length)? {
                if let Origin::Mapped(rights) = &mut mapping.origin {
                    rights.extend(grants.iter().copied());
                }
            }
            Ok(())
        })
    }

    fn cuMemGetAccess(flags: Out<u64>, location: In<MemLocation>, address: u64) -> Result {
        let device = device_at(&location.get(0)?)?;
        memory::with(|memory| flags.set(memory.find(address)?.access(device).cast_unsigned().into()))
    }

    fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: u64) -> Result {
        memory::with(|memory| {
            let mapping = memory.find(address)?;
            require(mapping.context().is_none())?;
            let pages = mapping.pages.clone();
            handle.set_with(|| Ok(memory.new_handle(pages)))
        })
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<MemAllocationProp>, handle: Handle) -> Result {
        let (device, uses) = memory::with(|memory| memory.pages_of(handle).map(|it| (it.device(), it.uses)))?;
        let location = match device {
            Some(device) => MemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device.ordinal()? },
            None => MemLocation { r#type: CU_MEM_LOCATION_TYPE_HOST, id: 0 },
        };
        properties.set(MemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requested_handle_types: if uses.sharing { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { 0 },
            location,
            alloc_flags: AllocFlags { gpu_direct_rdma_capable: uses.rdma.into(), ..AllocFlags::default() },
            ..Default::default()
        })
    }
);
