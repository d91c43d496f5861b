//! MSI-X vectors, each an eventfd from QEMU.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;

use az::Az;
use softefa_device_model::pci::VECTORS;

pub struct Interrupts {
    triggers: [Option<File>; VECTORS as usize],
    /// This has a bit for each vector that was signalled while it had no eventfd.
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

    pub fn clear_pending(&self) {
        self.pending.set(0);
    }

    /// Gives `count` vectors their eventfds. Those for which `triggers` is too short lose theirs.
    pub fn assign(&mut self, first: u32, count: u32, triggers: Vec<File>) {
        let mut triggers = triggers.into_iter();
        for trigger in self.triggers.iter_mut().skip(first as usize).take(count as usize) {
            *trigger = triggers.next();
        }
        let pending = self.pending.take();
        for vector in (0..VECTORS.az::<u8>()).filter(|vector| pending & 1 << vector != 0) {
            self.signal(vector);
        }
    }
}
