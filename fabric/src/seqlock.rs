//! A value that one process publishes in shared memory, and that others read without making it wait.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, fence};

use az::Az;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::FromBytes;

/// Holds an encoded value of up to `SIZE` bytes. The version is odd during a write.
#[derive(FromBytes)]
#[repr(C)]
pub struct SeqLock<const SIZE: usize> {
    version: AtomicU32,
    length: AtomicU32,
    bytes: [AtomicU8; SIZE],
}

impl<const SIZE: usize> SeqLock<SIZE> {
    /// Returns zero until the first write.
    #[inline]
    pub fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }

    /// Publishes the value, and says whether it fitted.
    pub fn write(&self, value: &impl Serialize) -> bool {
        let Some(bytes) = postcard::to_stdvec(value).ok().filter(|bytes| bytes.len() <= SIZE) else {
            return false;
        };
        self.version.fetch_add(1, Relaxed);
        fence(Release);
        self.length.store(bytes.len().az(), Relaxed);
        self.bytes.iter().zip(bytes).for_each(|(to, byte)| to.store(byte, Relaxed));
        self.version.fetch_add(1, Release);
        true
    }

    /// Returns the version and the value, or `None` during a write or if the bytes are not a `T`.
    pub(crate) fn read<T: DeserializeOwned>(&self) -> Option<(u32, T)> {
        let version = Some(self.version.load(Acquire)).filter(|version| version % 2 == 0)?;
        let length = self.length.load(Relaxed) as usize;
        let bytes: Vec<_> = self.bytes.iter().take(length).map(|byte| byte.load(Relaxed)).collect();
        fence(Acquire);
        if self.version() != version {
            return None;
        }
        Some((version, postcard::from_bytes(&bytes).ok()?))
    }
}
