//! A large table that takes no address space until it is first written.
//!
//! A static one would count against `ulimit -v` and `mlockall` in programs that never touch a card.

#![allow(unsafe_code, reason = "turns a mapping into a reference")]

use std::io;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use zerocopy::FromZeros;

use crate::shm::blame_mlockall;

/// It takes no lock, so signal handlers and forked children may use it.
pub struct LazyTable<T>(AtomicPtr<T>, PhantomData<T>);

impl<T: FromZeros + Sync> LazyTable<T> {
    #[allow(clippy::new_without_default, reason = "it is only of use in a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null, or that of a mapping which lasts for ever and started as zeros.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Only the pages that are written take memory.
    pub fn get_or_map(&self) -> io::Result<&T> {
        if self.get().is_none() {
            let (rights, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
            // SAFETY: the kernel chooses the address. The mapping is undone only if nobody has seen it.
            unsafe {
                let table = mmap_anonymous(null_mut(), size_of::<T>(), rights, flags);
                let table = table.map_err(|errno| blame_mlockall(errno.into()))?;
                if self.0.compare_exchange(null_mut(), table.cast(), AcqRel, Acquire).is_err() {
                    munmap(table, size_of::<T>())?;
                }
            }
        }
        Ok(self.get().expect("it has been mapped"))
    }
}
