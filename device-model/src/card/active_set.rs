//! Chooses which of many doorbells to read, so that idle ones cost a busy one nothing.

const MAX_ACTIVE: usize = 4;
/// One scan in this many also visits an idle index.
const IDLE_SCAN_PERIOD: usize = 4;
/// An index stays active for this many scans after it last had work.
const ACTIVE_SCANS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// Visits the indexes that had work lately, and now and then one of the others.
    Active,
    All,
}

#[derive(Default)]
pub struct ActiveSet {
    /// These indexes had work lately.
    active: Vec<Entry>,
    scans: usize,
}

struct Entry {
    index: usize,
    /// The scan at which it last had work.
    last: usize,
}

impl ActiveSet {
    /// Works like [`ActiveSet::look`], for a set that is a field of what `visit` needs.
    #[inline]
    pub fn look_within<T>(
        owner: &mut T,
        field: impl Fn(&mut T) -> &mut Self,
        scan: Scan,
        count: usize,
        mut visit: impl FnMut(&mut T, usize) -> bool,
    ) -> bool {
        if count <= 1 {
            return count == 1 && visit(owner, 0);
        }
        let mut set = std::mem::take(field(owner));
        let any = set.look(scan, count, |index| visit(owner, index));
        *field(owner) = set;
        any
    }

    /// Calls `visit` with indexes below `count`, and returns whether it found work at any.
    #[inline(never)]
    fn look(&mut self, scan: Scan, count: usize, mut visit: impl FnMut(usize) -> bool) -> bool {
        self.scans = self.scans.wrapping_add(1);
        let scans = self.scans;
        let mut any = false;
        self.active.retain_mut(|Entry { index, last }| {
            if *index < count && visit(*index) {
                *last = scans;
                any = true;
            }
            scans.wrapping_sub(*last) < ACTIVE_SCANS
        });
        let others = match scan {
            Scan::All => 0..count,
            Scan::Active if scans.is_multiple_of(IDLE_SCAN_PERIOD) => {
                let next = scans / IDLE_SCAN_PERIOD % count;
                next..next + 1
            }
            Scan::Active => return any,
        };
        for index in others.filter(|&index| visit(index)) {
            self.note(index);
            any = true;
        }
        any
    }

    /// Records that `index` has had work. When many have, the rest are found by [`Scan::All`].
    fn note(&mut self, index: usize) {
        if self.active.iter().all(|entry| entry.index != index) {
            if self.active.len() == MAX_ACTIVE {
                self.active.sort_unstable_by_key(|entry| self.scans.wrapping_sub(entry.last));
                self.active.pop();
            }
            self.active.push(Entry { index, last: self.scans });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_index_is_found_in_time_and_then_at_every_scan() {
        let mut active_set = ActiveSet::default();
        let mut visits = 0;
        let mut look = || {
            active_set.look(Scan::Active, 250, |index| {
                visits += 1;
                index == 199
            })
        };
        assert!((0..250 * IDLE_SCAN_PERIOD).any(|_| look()));
        assert!((0..1000).all(|_| look()));
        assert!(visits < 1500);
    }
}
