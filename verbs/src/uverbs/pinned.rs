//! The program's memory that an object holds: a range of its address space, or of a dma-buf.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::SeekFrom;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use softefa_device_model::error::FindingKind;
use softefa_device_model::platform::{Address, Backing, Extent};
use softefa_device_model::profile::Feature;
use softefa_fabric::gpus::shim::{ProcessGpus, Unreachable};
use softefa_fabric::gpus::{Export, GpuFile, Purpose};
use softefa_fabric::telemetry::{CardOwner, FindingDetail, FindingKey};
use softefa_os::page::page_size;

use super::{Attribute, Call, Driver};
use crate::Error;
use crate::abi::ib_user_ioctl_verbs::{
    IB_UVERBS_BUFFER_TYPE_DMABUF, IB_UVERBS_BUFFER_TYPE_VA, ib_uverbs_buffer_desc,
};
use crate::abi::magic::DMA_BUF_MAGIC;
use crate::engine::Engine;
use crate::error::{BY_ADDRESS, NOT_FOR_RDMA, REAL_GPU, Step, require};
use crate::memory::gpu::{GpuBuffer, Lifetime};
use crate::memory::pinning::Pin;
use crate::memory::ranges::pages_around;
use crate::memory::{ProcessMemory, gpu, pinning};

#[derive(Clone, Copy)]
pub(super) struct Range {
    /// The range is in this dma-buf, or else in the program's address space.
    pub dmabuf: Option<i32>,
    pub start: u64,
    pub length: u64,
}

impl Range {
    pub fn described_by(call: &Call, attribute: &Attribute) -> Result<Self, Error> {
        let ib_uverbs_buffer_desc { r#type: kind, fd, flags, addr: start, length, .. } =
            call.input(attribute)?.ok_or(Error::Unsupported("such extension of a buffer"))?;
        require(
            call.length(attribute) == size_of::<ib_uverbs_buffer_desc>(),
            "size of description",
            call.length(attribute) as u64,
        )?;
        require(flags == 0, "set of buffer flags", flags)?;
        let dmabuf = match kind {
            IB_UVERBS_BUFFER_TYPE_DMABUF => Some(fd),
            IB_UVERBS_BUFFER_TYPE_VA => None,
            _ => return Err(Error::Invalid { what: "kind of buffer", value: kind.into() }),
        };
        Ok(Self { dmabuf, start, length })
    }

    pub fn pin(self, Driver { engine, context, .. }: &mut Driver, writable: bool) -> Result<Pinned, Error> {
        let Self { dmabuf, start, length } = self;
        let bad_length = || Error::Invalid { what: "length of memory", value: length };
        let end = start.checked_add(length).ok_or_else(bad_length)?;
        let file = dmabuf.map(|fd| duplicate(fd.into(), "open")).transpose()?;
        if let Some(pinned) = self.pin_on_gpu(&mut engine.platform.memory, file.as_ref())? {
            return Ok(pinned);
        }
        let base_page = page_size();
        let mut page_size = base_page;
        let start = match file {
            None if length == 0
                || length / base_page > u32::MAX.into()
                || end.checked_add(base_page).is_none() =>
            {
                return Err(bad_length());
            }
            None => {
                let locked = engine.platform.process.locked_bytes.load(Relaxed) + whole_pages(start, length);
                if engine.port.allocator(context.card).enforces_memlock() {
                    check_memlock(locked)?;
                } else if engine.port.is_checked()
                    && let Err(error) = check_memlock(locked)
                {
                    let detail = || FindingDetail {
                        message: error.to_string(),
                        card: context.card,
                        ..FindingDetail::default()
                    };
                    engine.platform.diagnostics.record(
                        FindingKey::of(FindingKind::AboveMemlock),
                        false,
                        detail,
                    );
                }
                let checks_files = engine.port.cards()[context.card].system.has(Feature::FilePinCheck);
                let pin = match (writable, checks_files) {
                    (false, _) => Pin::Read,
                    (true, false) => Pin::Write,
                    (true, true) => Pin::WriteOffDisk,
                };
                page_size = engine.unlocked(|| pinning::check(start..end, pin))?;
                engine.platform.process.locked_bytes.store(locked, Relaxed);
                Address::host(start)
            }
            // The card's own mapping holds the pages, whatever the program unmaps or closes.
            Some(file) => {
                require(length > 0 && end <= size_of_dmabuf(&file)?, "end of range in the dma-buf", end)?;
                let buffer = engine.platform.memory.map(&file, start, length, writable)?;
                Address { backing: Backing::Buffer(buffer), offset: 0 }
            }
        };
        Ok(Pinned { extent: Extent { start, length }, page_size })
    }

    /// Returns `None` if the range is not a GPU's memory.
    fn pin_on_gpu(
        self,
        memory: &mut ProcessMemory,
        dmabuf: Option<&OwnedFd>,
    ) -> Result<Option<Pinned>, Error> {
        let Self { start, length, .. } = self;
        let by_address;
        let (file, start, lifetime) = match (dmabuf, gpu::gpus_with(start)) {
            (Some(file), _) if GpuFile::is_behind(file.as_fd()) => (file, start, Lifetime::Holds),
            (Some(file), _) if is_from_nvidias_driver(file) => {
                return Err(Error::Unpinnable { address: start, needed: REAL_GPU });
            }
            (None, Some(gpus)) => {
                by_address = export_by_address(gpus, start, length)?;
                (&by_address, start % page_size(), Lifetime::Revocable)
            }
            _ => return Ok(None),
        };
        let export = Export::behind(file.as_fd()).filter(|it| matches!(it.purpose, Purpose::DmaBuf { .. }));
        let mistake = "the descriptor is a shareable handle, or a dma-buf that lseek has moved";
        let export = export.ok_or(Error::Misuse(mistake))?;
        require(
            length > 0 && start + length <= export.length(),
            "end of range in the dma-buf",
            start + length,
        )?;
        let buffer = GpuBuffer::map(file.as_fd(), &export, pages_around(start..start + length), lifetime);
        let backing = Backing::Buffer(memory.add_gpu_buffer(buffer.step("map GPU memory for the card")?));
        let extent = Extent { start: Address { backing, offset: start % page_size() }, length };
        Ok(Some(Pinned { extent, page_size: gpu::GPU_PAGE_SIZE }))
    }

    /// Pins a buffer to which the card writes, and which must have at least `size` bytes.
    pub fn pin_at_least(self, driver: &mut Driver, size: u64) -> Result<Pinned, Error> {
        let pinned = self.pin(driver, true)?;
        require(self.length >= size, "length of buffer", self.length)
            .inspect_err(|_| pinned.release(&mut driver.engine))?;
        Ok(pinned)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pinned {
    pub extent: Extent,
    /// This is the size of the smallest page in the range.
    pub page_size: u64,
}

impl Pinned {
    pub fn release(self, engine: &mut Engine) {
        let Extent { start, length } = self.extent;
        match start.backing {
            Backing::Buffer(buffer) => engine.platform.memory.unmap(buffer),

            Backing::Host => {
                _ = engine.platform.process.locked_bytes.fetch_sub(whole_pages(start.offset, length), Relaxed)
            }
        }
    }
}

/// Does what `nvidia_p2p_get_pages` does for efa.ko.
fn export_by_address(gpus: &ProcessGpus, address: u64, length: u64) -> Result<OwnedFd, Error> {
    let refusal = |needed| Error::Unpinnable { address, needed };
    if !gpus.gpudirect {
        return Err(refusal("for cards, since this instance type has no GPUDirect"));
    }
    if gpus.dmabuf_only {
        return Err(refusal(BY_ADDRESS));
    }
    let end = (address + length).min(gpus.addresses.end + 1);
    (gpus.export)(pages_around(address..end)).map_err(|why| match why {
        Unreachable::NotAllocated => refusal("on a GPU, or not all of it"),
        Unreachable::NotForRdma => refusal(NOT_FOR_RDMA),
        Unreachable::OutOfResources => {
            Error::System { step: "pin GPU memory", cause: rustix::io::Errno::NOMEM.into() }
        }
    })
}

/// Some of NVIDIA's drivers let the CPU map a dma-buf, but no emulated card is on a real GPU's bus.
fn is_from_nvidias_driver(file: &OwnedFd) -> bool {
    let info = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()));
    info.is_ok_and(|text| text.contains("exp_name:\tnv_dmabuf"))
}

/// Returns the size in bytes of the pages that a range touches.
fn whole_pages(start: u64, length: u64) -> u64 {
    (start % page_size() + length).next_multiple_of(page_size())
}

/// As in the kernel, a page counts once for each registration.
fn check_memlock(wanted: u64) -> Result<(), Error> {
    let is_exempt = || {
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
    };
    match getrlimit(Resource::Memlock).current.filter(|&limit| wanted > limit && !is_exempt()) {
        Some(0) => Err(Error::NoLockedMemory),
        Some(limit) => Err(Error::Memlock { wanted, limit }),
        None => Ok(()),
    }
}

fn size_of_dmabuf(file: &OwnedFd) -> Result<u64, Error> {
    if rustix::fs::fstatfs(file).is_ok_and(|stat| stat.f_type == DMA_BUF_MAGIC) {
        rustix::fs::seek(file, SeekFrom::End(0)).step("size the dma-buf")
    } else if rustix::fs::fcntl_get_seals(file).is_ok() {
        Ok(rustix::fs::fstat(file).step("size the memfd")?.st_size as u64)
    } else {
        Err(Error::Misuse("the descriptor is neither a dma-buf nor a memfd"))
    }
}

/// Duplicates a descriptor that the program names, and could close at any moment.
#[allow(unsafe_code, reason = "the number comes from the program")]
pub(super) fn duplicate(fd: i64, wanted: &'static str) -> Result<OwnedFd, Error> {
    let raw = i32::try_from(fd).map_err(|_| Error::Invalid { what: "descriptor", value: fd as u64 })?;
    if raw < 0 {
        return Err(Error::BadDescriptor { fd, wanted });
    }
    // SAFETY: it is borrowed for one system call, which fails cleanly if it is not open.
    match rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(raw) }, 0) {
        Err(rustix::io::Errno::BADF) => Err(Error::BadDescriptor { fd, wanted }),
        result => result.step("duplicate the program's descriptor"),
    }
}
