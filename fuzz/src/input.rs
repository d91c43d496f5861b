//! A fuzzer's bytes, as choices that are mostly valid.
//!
//! Random bytes thus get past the first checks, even with no coverage to guide them. Once the bytes
//! run out, every choice is the first one, so an empty input builds a correct request.

use arbitrary::{Arbitrary, Unstructured};
use az::Az;
use zerocopy::{FromBytes, IntoBytes};

pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn bytes(&mut self, at_most: usize) -> &'a [u8] {
        self.0.bytes(at_most.min(self.0.len())).unwrap_or_default()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.choose_index(limit).unwrap_or(0)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly one of `likely`. Otherwise it is near one, near a power of two, or anything.
    pub fn number<T: Copy + Into<u64> + FromBytes>(&mut self, likely: &[T]) -> T {
        let choice = usize::from(self.any::<u8>());
        let plain: u64 = likely[choice % likely.len()].into();
        let number = match choice {
            ..236 => plain,
            236..246 => plain.wrapping_add_signed(self.any::<i8>().into()),
            246..252 => {
                let power = 1u64.checked_shl(self.below(8 * size_of::<T>() + 1).az()).unwrap_or(0);
                power.wrapping_add_signed(self.pick(&[0, -1, 1, -4096]))
            }
            _ => self.any(),
        };
        T::read_from_prefix(&number.to_le_bytes()).expect("it fits in 64 bits").0
    }

    /// One of `samples`, in which a part is sometimes changed or replaced.
    pub fn variant_of(&mut self, samples: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = samples[self.below(samples.len())].clone();
        if self.one_in(8) {
            let (start, length) = (self.below(bytes.len()), self.below(16));
            bytes.splice(start..=start, self.bytes(length).iter().copied());
        }
        self.damage(&mut bytes[..]);
        bytes
    }

    /// Sometimes changes a few bytes.
    pub fn damage(&mut self, value: &mut (impl FromBytes + IntoBytes + ?Sized)) {
        let bytes = value.as_mut_bytes();
        if !bytes.is_empty() && self.one_in(8) {
            for _ in 0..=self.below(4) {
                bytes[self.below(bytes.len())] = self.any();
            }
        }
    }
}
