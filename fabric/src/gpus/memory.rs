//! The memory of a node's GPUs: one sparse file, which all the node's processes share.
//!
//! A reference to some of it is a shared lock on those bytes, which belongs to an open file description. So
//! the kernel counts the references, whether they are processes, exported descriptors or a card's mappings,
//! and a process that is killed gives its memory back.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use az::Az;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags};
use softefa_device_model::profile::Instance;

const NAME: &str = "softefa-gpus";
const REGION_SIZE: u64 = 1 << 42;
const END: u64 = (Instance::MAX_GPUS as u64 + 2) * REGION_SIZE;
/// Whoever allocates or frees has an exclusive lock on this byte.
const GUARD: Range<u64> = END..END + 1;

/// A part of the file, from which one kind of memory is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// This is the GPU at that position on the node.
    Gpu(usize),
    /// CUDA can allocate host memory as it does a GPU's.
    Host,
    /// This holds the description of each [`Export`](super::Export).
    Exports,
}

impl Region {
    pub fn containing(offset: u64) -> Self {
        match offset / REGION_SIZE {
            0 => Self::Host,
            1 => Self::Exports,
            number => Self::Gpu((number - 2).az()),
        }
    }

    fn range(self) -> Range<u64> {
        let number = match self {
            Self::Host => 0,
            Self::Exports => 1,
            Self::Gpu(position) => 2 + position as u64,
        };
        number * REGION_SIZE..(number + 1) * REGION_SIZE
    }
}

/// One open file description. Its locks do not nest, and it does not see them itself.
pub struct GpuFile(OwnedFd);

fn lock(kind: i32, range: &Range<u64>) -> libc::flock {
    let (l_start, l_len) = (range.start.cast_signed(), (range.end - range.start).cast_signed());
    libc::flock { l_type: kind.az(), l_whence: libc::SEEK_SET.az(), l_start, l_len, l_pid: 0 }
}

fn path_of(file: BorrowedFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// Returns what is left of `whole` without the sorted `parts`.
fn gaps(whole: Range<u64>, parts: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let starts = [whole.start].into_iter().chain(parts.iter().map(|it| it.end));
    let ends = parts.iter().map(|it| it.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
}

fn total(parts: &[Range<u64>]) -> u64 {
    parts.iter().map(|it| it.end - it.start).sum()
}

impl GpuFile {
    pub fn create() -> io::Result<Self> {
        let file = rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?;
        softefa_os::shm::set_file_size(&file, END)?;
        Ok(Self(file))
    }

    /// Makes another description of the same file, without locks.
    pub fn reopen(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path_of(file.as_fd()), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn is_behind(file: BorrowedFd) -> bool {
        let target = rustix::fs::readlink(path_of(file), Vec::new());
        target.is_ok_and(|it| it.to_bytes() == format!("/memfd:{NAME} (deleted)").as_bytes())
    }

    /// Takes a reference to memory that has one already.
    pub fn hold(&self, range: &Range<u64>) -> io::Result<()> {
        self.set_lock(F_RDLCK, range)
    }

    /// Takes a reference to memory, unless it has been freed. Returns whether it did.
    pub fn hold_if_allocated(&self, range: &Range<u64>) -> io::Result<bool> {
        let guard = self.guarded()?;
        let is_allocated = total(&guard.held(range.clone())?) == range.end - range.start;
        if is_allocated { self.hold(range).map(|()| true) } else { Ok(false) }
    }

    /// Returns zeroed memory and holds it, or `None` if the region would have more than `capacity` in use.
    pub fn allocate(&self, region: Region, length: u64, capacity: u64) -> io::Result<Option<Range<u64>>> {
        let guard = self.guarded()?;
        let held = guard.held(region.range())?;
        let gap = gaps(region.range(), &held).find(|gap| gap.end - gap.start >= length);
        let Some(gap) = gap.filter(|_| total(&held) + length <= capacity) else { return Ok(None) };
        let range = gap.start..gap.start + length;
        guard.discard(range.clone())?;
        self.hold(&range).map(|()| Some(range))
    }

    pub fn release(&self, range: &Range<u64>) -> io::Result<()> {
        self.set_lock(F_UNLCK, range)?;
        self.guarded()?.discard_unheld(range.clone())
    }

    /// Gives the host the pages back whose last reference has gone without [`GpuFile::release`]. It never
    /// waits.
    pub fn sweep(&self) -> io::Result<()> {
        let guard = Guard(Self::reopen(self)?);
        guard.set_lock(F_WRLCK, &GUARD)?;
        guard.discard_unheld(0..END)
    }

    pub fn bytes_in_use(&self, region: Region) -> io::Result<u64> {
        Ok(total(&Self::reopen(self)?.held(region.range())?))
    }

    /// Returns a description that has the [`GUARD`], and sees the locks of this one.
    fn guarded(&self) -> io::Result<Guard> {
        let guard = Self::reopen(self)?;
        loop {
            match fcntl(&guard, FcntlArg::F_OFD_SETLKW(&lock(F_WRLCK, &GUARD))) {
                Err(nix::Error::EINTR) => {}
                result => return Ok(result.map(|_| Guard(guard))?),
            }
        }
    }

    fn set_lock(&self, kind: i32, range: &Range<u64>) -> io::Result<()> {
        Ok(fcntl(self, FcntlArg::F_OFD_SETLK(&lock(kind, range))).map(drop)?)
    }

    /// Lists in order the parts of a range that other descriptions hold.
    fn held(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let (mut held, mut unsearched) = (Vec::new(), vec![range]);
        while let Some(range) = unsearched.pop() {
            let mut found = lock(F_WRLCK, &range);
            fcntl(self, FcntlArg::F_OFD_GETLK(&mut found))?;
            if i32::from(found.l_type) != F_UNLCK {
                let (start, length) = (found.l_start.cast_unsigned(), found.l_len.cast_unsigned());
                held.push(start.max(range.start)..(start + length).min(range.end));
                unsearched.extend(gaps(range, &held[held.len() - 1..]));
            }
        }
        held.sort_by_key(|it| it.start);
        Ok(held)
    }

    fn discard(&self, Range { start, end }: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(self, flags, start, end - start))?)
    }

    fn discard_unheld(&self, range: Range<u64>) -> io::Result<()> {
        gaps(range.clone(), &self.held(range)?).try_for_each(|gap| self.discard(gap))
    }
}

/// This unlocks before it closes, because a child that another thread has just forked shares the description.
struct Guard(GpuFile);

impl std::ops::Deref for Guard {
    type Target = GpuFile;

    fn deref(&self) -> &GpuFile {
        &self.0
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.set_lock(F_UNLCK, &GUARD);
    }
}

impl AsFd for GpuFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<GpuFile> for OwnedFd {
    fn from(file: GpuFile) -> Self {
        file.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: Region = Region::Gpu(3);
    const PAGE: u64 = softefa_os::page::LARGEST_PAGE;

    #[test]
    fn descriptions_share_the_capacity_and_never_overlap() {
        let first = GpuFile::create().unwrap();
        let second = GpuFile::reopen(&first).unwrap();
        let [a, b, c] =
            [&first, &second, &first].map(|it| it.allocate(GPU, PAGE, 3 * PAGE).unwrap().unwrap());
        assert!(a.end <= b.start && b.end <= c.start && Region::containing(c.start) == GPU);
        assert_eq!(second.allocate(GPU, PAGE, 3 * PAGE).unwrap(), None);
        drop(second);
        assert_eq!(first.allocate(GPU, PAGE, 3 * PAGE).unwrap(), Some(b));
    }

    #[test]
    fn the_last_reference_frees_the_pages() {
        let owner = GpuFile::create().unwrap();
        let other = GpuFile::reopen(&owner).unwrap();
        let blocks = || rustix::fs::fstat(&owner).unwrap().st_blocks;
        let range = owner.allocate(GPU, PAGE, PAGE).unwrap().unwrap();
        rustix::io::pwrite(&owner, b"x", range.start).unwrap();
        assert!(other.hold_if_allocated(&range).unwrap());
        owner.release(&range).unwrap();
        owner.sweep().unwrap();
        assert!(blocks() > 0 && owner.bytes_in_use(GPU).unwrap() == PAGE);
        drop(other);
        owner.sweep().unwrap();
        assert!(blocks() == 0 && !owner.hold_if_allocated(&range).unwrap());
    }
}
