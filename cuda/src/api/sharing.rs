//! Handing GPU memory to a card, or to another process of the node.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, IntoRawFd};

use az::WrappingAs;
use softefa_fabric::gpus::shim::Unreachable;
use softefa_fabric::gpus::{Export, Purpose};
use softefa_os::file_id::FileId;

use super::Out;
use super::virtual_memory::Handle;
use crate::abi::{
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, IpcMemHandle,
};
use crate::arena::PAGE;
use crate::context::Context;
use crate::memory::{self, Memory, Origin, range_of};
use crate::pages::Uses;
use crate::status::{Error, Result, require, require_or};
use crate::{device, export, stream};

impl Memory {
    /// A process that opens one handle twice gets one mapping.
    fn open(&mut self, handle: IpcMemHandle, context: Context) -> Result<u64> {
        let extent = range_of(handle.offset, handle.length.checked_next_multiple_of(PAGE).unwrap_or(0))?;
        let pages = self.pages.import(extent, Uses { rdma: true, sharing: false })?;
        for mapping in self.all().filter(|it| it.pages.extent == pages.extent) {
            if let Origin::Opened(_, count) = &mut mapping.origin {
                *count += 1;
                return Ok(mapping.range.start);
            }
        }
        self.map_anywhere(handle.length, pages, Origin::Opened(context, 1))
    }
}

api!(
    fn cuMemGetHandleForAddressRange(fd: Out<c_int>, address: u64, length: u64, kind: c_int) -> Result {
        require_or(device::node()?.model.gpudirect, Error::NotSupported)?;
        require(
            kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
                && (address | length).is_multiple_of(softefa_os::page::page_size()),
        )?;
        fd.set_with(|| match export::dmabuf(range_of(address, length)?) {
            Ok(file) => Ok(file.into_raw_fd()),
            Err(Unreachable::NotAllocated | Unreachable::NotForRdma) => Err(Error::InvalidValue),
            Err(Unreachable::OutOfResources) => Err(Error::OutOfMemory),
        })
    }

    #[aliases(cudaIpcGetMemHandle)]
    fn cuIpcGetMemHandle(handle: Out<IpcMemHandle>, address: u64) -> Result {
        let node = device::node()?.uuid(0);
        memory::with(|memory| {
            let mapping = memory.find(address)?;
            require(matches!(mapping.origin, Origin::Allocated(_)))?;
            let (offset, length) = (mapping.pages.extent.start, mapping.range.end - mapping.range.start);
            handle.set(IpcMemHandle { node, offset, length, ..IpcMemHandle::default() })
        })
    }

    #[aliases(cuIpcOpenMemHandle_v2, cudaIpcOpenMemHandle)]
    fn cuIpcOpenMemHandle(address: Out<u64>, handle: IpcMemHandle, _flags: c_uint) -> Result {
        let context = Context::current().or(Err(Error::InvalidContext))?;
        require_or(handle.node == device::node()?.uuid(0), Error::InvalidHandle)?;
        memory::with(|memory| {
            let is_own = |origin: &Origin| matches!(origin, Origin::Allocated(_));
            let has_made_it =
                memory.all().any(|it| it.pages.extent.start == handle.offset && is_own(&it.origin));
            require_or(!has_made_it, Error::InvalidContext)?;
            address.set_with(|| memory.open(handle, context))
        })
    }

    #[aliases(cudaIpcCloseMemHandle)]
    fn cuIpcCloseMemHandle(address: u64) -> Result {
        stream::finish_all()?;
        memory::with(|memory| {
            let Origin::Opened(_, count) = &mut memory.find(address)?.origin else {
                return Err(Error::InvalidValue);
            };
            if *count == 1 {
                return memory.unmap(address);
            }
            *count -= 1;
            Ok(())
        })
    }

    fn cuMemExportToShareableHandle(fd: Out<c_int>, handle: Handle, kind: c_int) -> Result {
        require_or(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, Error::NotSupported)?;
        memory::with(|memory| {
            let pages = memory.pages_of(handle)?;
            require(pages.uses.sharing)?;
            let purpose = Purpose::ShareableHandle { is_for_rdma: pages.uses.rdma };
            let export = Export { purpose, extents: vec![pages.extent.clone()] };
            fd.set_with(|| Ok(export.create(&pages.file)?.into_raw_fd()))
        })
    }

    fn cuMemImportFromShareableHandle(handle: Out<Handle>, fd: isize, kind: c_int) -> Result {
        require_or(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, Error::NotSupported)?;
        // The caller passes the descriptor as a pointer.
        let fd: c_int = fd.wrapping_as();
        require(fd >= 0)?;
        // SAFETY: it is borrowed for system calls, which fail cleanly if it is not open.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        let Some(Export { purpose: Purpose::ShareableHandle { is_for_rdma }, mut extents }) =
            Export::behind(file)
        else {
            return Err(Error::InvalidValue);
        };
        memory::with(|memory| {
            require(FileId::of(file)? == FileId::of(&*memory.pages.file)?)?;
            let extent = extents.pop().ok_or(Error::InvalidValue)?;
            let pages = memory.pages.import(extent, Uses { rdma: is_for_rdma, sharing: true })?;
            handle.set_with(|| Ok(memory.new_handle(pages)))
        })
    }
);
