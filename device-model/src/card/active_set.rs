//! Which of many doorbells to look at, so that idle ones cost a busy one nothing.

const WARM: usize = 4;
/// Looks between two visits to a cold one.
const PERIOD: usize = 4;
/// Looks for which one stays warm.
const MEMORY: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// Those that were in use lately, and now and then one of the others.
    Active,
    All,
}

#[derive(Default)]
pub struct ActiveSet {
    /// Each index with the look at which it had work.
    warm: Vec<(usize, usize)>,
    looks: usize,
}

impl ActiveSet {
    /// Calls `visit` with indexes below `count`. Says whether it found work at any.
    #[inline]
    pub fn look(&mut self, scan: Scan, count: usize, mut visit: impl FnMut(usize) -> bool) -> bool {
        if count <= 1 {
            return count == 1 && visit(0);
        }
        self.looks = self.looks.wrapping_add(1);
        let (looks, mut any) = (self.looks, false);
        self.warm.retain_mut(|(index, last)| {
            if *index < count && visit(*index) {
                (*last, any) = (looks, true);
            }
            looks.wrapping_sub(*last) < MEMORY
        });
        let cold = match scan {
            Scan::All => 0..count,
            Scan::Active if looks.is_multiple_of(PERIOD) => {
                looks / PERIOD % count..looks / PERIOD % count + 1
            }
            Scan::Active => return any,
        };
        for index in cold.filter(|&index| visit(index)) {
            self.note(index);
            any = true;
        }
        any
    }

    /// It has had work. When many have, the others are found by a look at all.
    pub fn note(&mut self, index: usize) {
        if self.warm.iter().all(|&(it, _)| it != index) {
            if self.warm.len() == WARM {
                self.warm.sort_unstable_by_key(|&(_, last)| self.looks.wrapping_sub(last));
                self.warm.pop();
            }
            self.warm.push((index, self.looks));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cold_index_is_found_in_time_and_then_at_every_look() {
        let (mut active_set, mut visits) = (ActiveSet::default(), 0);
        let mut look = || active_set.look(Scan::Active, 250, |index| (visits += 1, index == 199).1);
        assert!((0..250 * PERIOD).any(|_| look()));
        assert!((0..1000).all(|_| look()));
        assert!(visits < 1500);
    }
}
