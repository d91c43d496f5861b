//! Chooses the numbers of new objects.

use az::Az;

/// Hands out numbers in rotation, so that a stale one stays invalid for as long as possible.
#[derive(Default)]
pub(crate) struct Rotation(u16);

impl Rotation {
    pub fn next_free(&mut self, limit: u32, in_use: impl Fn(u16) -> bool) -> Option<u16> {
        let limit = limit.min(u16::MAX.into());
        let number =
            (0..limit).map(|i| ((u32::from(self.0) + i) % limit).az::<u16>()).find(|&n| !in_use(n))?;
        self.0 = number + 1;
        Some(number)
    }
}
