//! Handing GPU memory to a card, or to another process of the node.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use az::{SaturatingAs, WrappingAs};
use rustix::fs::{MemfdFlags, Mode, OFlags};
use softefa_fabric::gpus::DmaBuf;
use zerocopy::{FromZeros, IntoBytes};

use super::Out;
use super::virtual_memory::Handle;
use crate::abi::{
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, IpcMemHandle,
};
use crate::arena::HOST_PAGE;
use crate::context::Context;
use crate::device::{self, Device};
use crate::memory::{self, Pages};
use crate::status::{Error, Result, require, require_or};

impl IpcMemHandle {
    fn of(pages: &Pages, length: u64) -> Result<Self> {
        Ok(Self {
            node: device::node()?.uuid(0),
            pid: std::process::id(),
            fd: pages.file.as_raw_fd(),
            inode: rustix::fs::fstat(&*pages.file)?.st_ino,
            offset: pages.offset,
            pages_length: pages.length,
            length,
            device: pages.device.map_or(u64::MAX, |device| device.0 as u64),
        })
    }

    fn open(self) -> Result<Arc<Pages>> {
        let node = device::node()?;
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        // The exporter may have ended, and another process may have its PID.
        let is_same_file =
            self.node == node.uuid(0) && rustix::fs::stat(&path).is_ok_and(|it| it.st_ino == self.inode);
        require_or(is_same_file, Error::InvalidHandle)?;
        let file = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let device = Some(Device(self.device.saturating_as())).filter(|it| it.0 < node.addresses.len());
        Ok(Arc::new(Pages {
            file: file.or(Err(Error::InvalidHandle))?.into(),
            offset: self.offset,
            length: self.pages_length,
            device,
            usage: None,
        }))
    }
}

api!(
    fn cuMemGetHandleForAddressRange(fd: Out<c_int>, address: u64, length: u64, kind: c_int) -> Result {
        require_or(device::node()?.model.gpudirect, Error::NotSupported)?;
        require(
            kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
                && length > 0
                && (address | length).is_multiple_of(HOST_PAGE),
        )?;
        // The last page of an allocation may be partly beyond it.
        memory::with(|memory| memory.find_range(address, length - (HOST_PAGE - 1)).map(drop))?;
        fd.set_with(|| Ok(DmaBuf { address, length }.export()?.into_raw_fd()))
    }

    #[aliases(cudaIpcGetMemHandle)]
    fn cuIpcGetMemHandle(ipc_handle: Out<IpcMemHandle>, address: u64) -> Result {
        let mapping = memory::with(|memory| memory.find(address).cloned())?;
        require(mapping.context != Context::NONE && !mapping.pages.is_imported())?;
        ipc_handle.set(IpcMemHandle::of(&mapping.pages, mapping.length)?)
    }

    #[aliases(cuIpcOpenMemHandle_v2, cudaIpcOpenMemHandle)]
    fn cuIpcOpenMemHandle(address: Out<u64>, ipc_handle: IpcMemHandle, _flags: c_uint) -> Result {
        let context = Context::current().or(Err(Error::InvalidContext))?;
        require_or(ipc_handle.pid != std::process::id(), Error::InvalidContext)?;
        address.set_with(|| {
            memory::with(|memory| memory.map_anywhere(ipc_handle.length, ipc_handle.open()?, context))
        })
    }

    #[aliases(cudaIpcCloseMemHandle)]
    fn cuIpcCloseMemHandle(address: u64) -> Result {
        memory::with(|memory| memory.free(address, true))
    }

    fn cuMemExportToShareableHandle(fd: Out<c_int>, handle: Handle, kind: c_int) -> Result {
        require_or(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, Error::NotSupported)?;
        let pages = memory::with(|memory| memory.pages_of(handle))?;
        let file = rustix::fs::memfd_create("softefa-gpu-handle", MemfdFlags::CLOEXEC)?;
        rustix::io::write(&file, IpcMemHandle::of(&pages, pages.length)?.as_bytes())?;
        fd.set_with(|| Ok(file.into_raw_fd()))
    }

    fn cuMemImportFromShareableHandle(handle: Out<Handle>, fd: isize, kind: c_int) -> Result {
        require_or(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, Error::NotSupported)?;
        // The caller passes the descriptor as a pointer.
        let fd: c_int = fd.wrapping_as();
        require(fd >= 0)?;
        // SAFETY: it is borrowed for one system call, which fails cleanly if it is not open.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        let mut ipc_handle = IpcMemHandle::new_zeroed();
        require(rustix::io::pread(file, ipc_handle.as_mut_bytes(), 0) == Ok(size_of::<IpcMemHandle>()))?;
        handle.set_with(|| memory::with(|memory| Ok(memory.new_handle(ipc_handle.open()?))))
    }
);
