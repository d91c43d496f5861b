//! MSI-X vectors, each an eventfd from QEMU.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;

use softefa_device_model::pci::VECTORS;

pub struct Interrupts {
    triggers: [Option<File>; VECTORS as usize],
    /// The vectors, as bits, that were signalled while they had no eventfd.
    pending: Cell<u64>,
}

impl Default for Interrupts {
    fn default() -> Self {
        Self { triggers: std::array::from_fn(|_| None), pending: Cell::new(0) }
    }
}

impl Interrupts {
    pub fn signal(&self, vector: u8) {
        match self.triggers[usize::from(vector)].as_ref() {
            Some(mut trigger) => drop(trigger.write(&1u64.to_ne_bytes())),
            None => self.pending.set(self.pending.get() | 1 << vector),
        }
    }

    pub fn pending(&self) -> u64 {
        self.pending.get()
    }

    pub fn forget_pending(&self) {
        self.pending.set(0);
    }

    /// Those of the vectors for which `triggers` is too short lose their eventfd.
    pub fn assign(&mut self, first: u32, count: u32, triggers: Vec<File>) {
        let mut triggers = triggers.into_iter();
        self.triggers
            .iter_mut()
            .skip(first as usize)
            .take(count as usize)
            .for_each(|it| *it = triggers.next());
        let pending = self.pending.take();
        (0..VECTORS as u8).filter(|vector| pending & 1 << vector != 0).for_each(|vector| self.signal(vector));
    }
}
