//! Handing GPU memory to a card, or to another process of the node.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use softefa_fabric::gpus::DmaBuf;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::api::Out;
use crate::context::Context;
use crate::device::{self, Device};
use crate::memory::{self, Pages};
use crate::status::{Error, Result, require};
use crate::virtual_memory::Handle;

const DMA_BUF: c_int = 1;
const DESCRIPTOR: c_int = 1;

/// A `CUipcMemHandle`: where another process finds the pages.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TxContext {
    /// Of the node's first GPU. Memory does not cross between nodes.
    node: [u8; 16],
    pid: u32,
    fd: c_int,
    inode: u64,
    offset: u64,
    pages_length: u64,
    length: u64,
    /// Out of range for the host's memory.
    device: u64,
}

impl TxContext {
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
        let (node, path) = (device::node()?, format!("/proc/{}/fd/{}", self.pid, self.fd));
        let is_the_one =
            self.node == node.uuid(0) && rustix::fs::stat(&path).is_ok_and(|it| it.st_ino == self.inode);
        let file = is_the_one
            .then(|| rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok())
            .flatten();
        let device = Some(Device(self.device as usize)).filter(|it| it.0 < node.addresses.len());
        Ok(Arc::new(Pages {
            file: file.ok_or(Error::InvalidHandle)?.into(),
            offset: self.offset,
            length: self.pages_length,
            device,
            is_imported: true,
        }))
    }
}

api! {
    fn [cuMemGetHandleForAddressRange](fd: Out<c_int>, address: u64, length: u64, kind: c_int) {
        device::node()?.model.gpudirect.then_some(()).ok_or(Error::NotSupported)?;
        require(kind == DMA_BUF && length > 0 && (address | length).is_multiple_of(4096))?;
        // The last page of an allocation may be partly beyond it.
        memory::with(|memory| memory.find_range(address, length - 4095).map(drop))?;
        fd.set_with(|| Ok(DmaBuf { address, length }.export()?.into_raw_fd()))
    }
    fn [cuIpcGetMemHandle, cudaIpcGetMemHandle](ticket: Out<TxContext>, address: u64) {
        let mapping = memory::with(|memory| memory.find(address).cloned())?;
        require(mapping.context != Context::NONE && !mapping.pages.is_imported)?;
        ticket.set(TxContext::of(&mapping.pages, mapping.length)?)
    }
    fn [cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2, cudaIpcOpenMemHandle](address: Out<u64>, ticket: TxContext, _flags: c_uint) {
        let context = Context::current().ok().filter(|_| ticket.pid != std::process::id()).ok_or(Error::InvalidContext)?;
        address.set_with(|| memory::with(|memory| memory.map_anywhere(ticket.length, ticket.open()?, context)))
    }
    fn [cuIpcCloseMemHandle, cudaIpcCloseMemHandle](address: u64) {
        memory::with(|memory| memory.free(address, true))
    }
    fn [cuMemExportToShareableHandle](fd: Out<c_int>, handle: Handle, kind: c_int) {
        (kind == DESCRIPTOR).then_some(()).ok_or(Error::NotSupported)?;
        let pages = memory::with(|memory| memory.pages_of(handle))?;
        let file = rustix::fs::memfd_create("softefa-gpu-handle", MemfdFlags::CLOEXEC)?;
        rustix::io::write(&file, TxContext::of(&pages, pages.length)?.as_bytes())?;
        fd.set_with(|| Ok(file.into_raw_fd()))
    }
    fn [cuMemImportFromShareableHandle](handle: Out<Handle>, fd: isize, kind: c_int) {
        (kind == DESCRIPTOR).then_some(()).ok_or(Error::NotSupported)?;
        require(fd as c_int >= 0)?;
        // SAFETY: it is borrowed for one system call, which fails cleanly if it is not open.
        let (file, mut ticket) = (unsafe { BorrowedFd::borrow_raw(fd as c_int) }, TxContext::new_zeroed());
        require(rustix::io::pread(file, ticket.as_mut_bytes(), 0) == Ok(size_of::<TxContext>()))?;
        handle.set_with(|| memory::with(|memory| Ok(memory.hand_out(ticket.open()?))))
    }
}
