//! Chooses which rings to look at, so that idle peers cost a busy one nothing.
//!
//! A port *watches* the rings that had work lately: it reads their next slots at every step. Before it stops
//! watching a ring, it writes the number of a bit into the ring. From then on the peer sets that bit in the
//! port's [`ReadyMap`] whenever it has published something, and the port watches the ring again.

use std::ops::{Index, IndexMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use az::Az;
use slab::Slab;
use softefa_os::atomic::Word;
use zerocopy::FromBytes;

/// With its top word, a map fills one cache line.
pub(super) const WORDS: usize = 15;
const BITS: usize = WORDS * u32::BITS as usize;
/// While no more rings than this are watched, each may be idle for [`PATIENCE`] looks.
const FEW: usize = 8;
const PATIENCE: u32 = 1 << 12;

/// Has a bit for each ring that needs a look. Rings share bits if there are more than bits.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct ReadyMap<W = AtomicU32> {
    /// This has a bit for each of `words`.
    pub(super) top: W,
    pub(super) words: [W; WORDS],
}

fn set_bits(mut word: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = word.trailing_zeros();
        word &= word.checked_sub(1)?;
        Some(bit as usize)
    })
}

impl<W: Word> ReadyMap<W> {
    #[inline(never)]
    fn mark(&self, bit: usize) {
        let word = bit / u32::BITS as usize;
        self.words[word].set_bits(1 << (bit % u32::BITS as usize), Release);
        self.top.set_bits(1 << word, Release);
        self.top.fence(SeqCst);
    }

    fn take(&self) -> impl Iterator<Item = usize> {
        let words = set_bits(self.top.swap(0, Acquire)).filter(|&word| word < WORDS);
        words.flat_map(|word| {
            set_bits(self.words[word].swap(0, Acquire)).map(move |bit| word * u32::BITS as usize + bit)
        })
    }
}

/// Shows that a full fence has followed all that the caller has published.
pub struct Fenced(pub(super) ());

/// Is zero while one end watches a ring. Otherwise it is one more than the bit that the other end must set.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Watch<W>(pub(super) W);

impl<W: Word> Watch<W> {
    /// Draws the watcher's attention to what the caller has published. The fence pairs with that of
    /// [`Watch::stop`]: either the watcher's last look sees the work, or this sees the bit.
    #[inline]
    pub(super) fn announce(&self, ready: &ReadyMap<W>) -> Fenced {
        self.0.fence(SeqCst);
        if let Some(bit) = self.0.load(Relaxed).checked_sub(1) {
            ready.mark(bit as usize % BITS);
        }
        Fenced(())
    }

    fn stop(&self, ring: usize) {
        self.0.store((ring % BITS + 1).az(), Relaxed);
        self.0.fence(SeqCst);
    }

    fn resume(&self) {
        self.0.store(0, Relaxed);
    }
}

/// One end of a ring.
pub(crate) trait Watched {
    type Word: Word;

    fn watch(&self) -> &Watch<Self::Word>;
}

/// What a look at a ring has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    /// Something in it will fall due, and no peer will announce that.
    Timed,
    Worked,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Watched,
    /// The peer has been asked for marks, and one more look is due.
    Leaving,
    Unwatched,
}

struct Entry<T> {
    ring: T,
    state: State,
    idle_looks: u32,
}

/// A port's rings of one direction. Each keeps its index for as long as it lasts.
pub(crate) struct Watchlist<T> {
    entries: Slab<Entry<T>>,
    watched: Vec<usize>,
    pub(super) patience: u32,
    swept: usize,
}

impl<T> Default for Watchlist<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), watched: Vec::new(), patience: PATIENCE, swept: 0 }
    }
}

impl<T: Watched> Watchlist<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn insert(&mut self, ring: T) -> usize {
        let index = self.entries.insert(Entry { ring, state: State::Watched, idle_looks: 0 });
        self.watched.push(index);
        index
    }

    pub fn remove_if(&mut self, has_ended: impl Fn(&T) -> bool) -> Vec<T> {
        let ended = self.entries.iter().filter(|(_, it)| has_ended(&it.ring)).map(|(index, _)| index);
        let ended: Vec<_> = ended.collect();
        let rings = ended.into_iter().map(|index| self.entries.remove(index).ring).collect();
        self.watched.retain(|&index| self.entries.contains(index));
        rings
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.entries.get_mut(index).map(|it| &mut it.ring)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, it)| &mut it.ring)
    }

    pub fn watched(&self) -> impl Iterator<Item = &T> {
        self.watched.iter().map(|&index| &self[index])
    }

    /// Calls `visit` with each ring that may have work, and says whether any had.
    #[inline]
    pub fn look(&mut self, ready: &ReadyMap<T::Word>, mut visit: impl FnMut(&mut T) -> Activity) -> bool {
        if ready.top.load(Relaxed) != 0 {
            self.watch_marked(ready);
        }
        let (mut any, mut position) = (false, 0);
        while let Some(&index) = self.watched.get(position) {
            let entry = &mut self.entries[index];
            let activity = visit(&mut entry.ring);
            any |= activity == Activity::Worked;
            entry.idle_looks = if activity == Activity::Idle { entry.idle_looks + 1 } else { 0 };
            let patience = if self.watched.len() <= FEW { self.patience } else { 1 };
            let is_settled = entry.state == State::Watched && entry.idle_looks < patience;
            position += usize::from(is_settled || self.reconsider(position));
        }
        any
    }

    /// Moves a ring towards the end of its watch, or back. Says whether it is still at `position`.
    #[cold]
    fn reconsider(&mut self, position: usize) -> bool {
        let index = self.watched[position];
        let Entry { ring, state, idle_looks } = &mut self.entries[index];
        *state = match *state {
            State::Watched => {
                ring.watch().stop(index);
                State::Leaving
            }
            _ if *idle_looks == 0 => {
                ring.watch().resume();
                State::Watched
            }
            _ => {
                self.watched.swap_remove(position);
                State::Unwatched
            }
        };
        *state != State::Unwatched
    }

    #[inline(never)]
    fn watch_marked(&mut self, ready: &ReadyMap<T::Word>) {
        for bit in ready.take() {
            (bit..self.entries.capacity()).step_by(BITS).for_each(|index| self.look_again(index));
        }
    }

    fn look_again(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(index).filter(|it| it.state == State::Unwatched) {
            (entry.state, entry.idle_looks) = (State::Leaving, 0);
            self.watched.push(index);
        }
    }

    /// Adds one ring to the next look, each in its turn. Any process can write to a map, and so could
    /// otherwise lose a mark for good.
    pub fn sweep(&mut self) {
        self.swept = (self.swept + 1).checked_rem(self.entries.capacity()).unwrap_or(0);
        self.look_again(self.swept);
    }
}

impl<T> Index<usize> for Watchlist<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.entries[index].ring
    }
}

impl<T> IndexMut<usize> for Watchlist<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.entries[index].ring
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    struct Peer(Watch<AtomicU32>, usize);

    impl Watched for Peer {
        type Word = AtomicU32;

        fn watch(&self) -> &Watch<AtomicU32> {
            &self.0
        }
    }

    fn visited(list: &mut Watchlist<Peer>, ready: &ReadyMap) -> Vec<usize> {
        let mut visited = Vec::new();
        list.look(ready, |peer| {
            visited.push(peer.1);
            Activity::Idle
        });
        visited
    }

    fn idle_peers(count: usize, ready: &ReadyMap) -> Watchlist<Peer> {
        let mut list = Watchlist::default();
        (0..count).for_each(|number| _ = list.insert(Peer(Watch::new_zeroed(), number)));
        assert!((0..PATIENCE + 2).any(|_| visited(&mut list, ready).is_empty()));
        list
    }

    #[test]
    fn an_idle_ring_is_looked_at_only_once_it_is_marked() {
        let ready = ReadyMap::new_zeroed();
        let mut list = idle_peers(BITS + 100, &ready);
        list[200].0.announce(&ready);
        assert_eq!(visited(&mut list, &ready), [200]);
        list[BITS + 7].0.announce(&ready);
        assert_eq!(visited(&mut list, &ready), [7, BITS + 7]);
    }

    #[test]
    fn sweeps_find_a_ring_whose_mark_was_lost() {
        let ready = ReadyMap::new_zeroed();
        let mut list = idle_peers(20, &ready);
        (0..list.entries.capacity()).for_each(|_| list.sweep());
        assert_eq!(visited(&mut list, &ready).len(), 20);
    }
}
