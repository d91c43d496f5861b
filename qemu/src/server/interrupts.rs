//! MSI-X vectors, each an eventfd from QEMU.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::time::Instant;

use az::Az;
use softefa_device_model::pci::VECTORS;
use softefa_device_model::platform::Mishap;

const REPEAT_DELAY: std::time::Duration = std::time::Duration::from_millis(1);

pub struct Interrupts {
    triggers: [Option<File>; VECTORS as usize],
    /// This has a bit for each vector that was signalled while it had no eventfd.
    pending: Cell<u64>,
    /// A fault rule holds each of these back until its time.
    late: RefCell<Vec<(Instant, u8)>>,
    /// A fault rule has struck one since this was last cleared.
    pub was_disturbed: Cell<bool>,
}

impl Default for Interrupts {
    fn default() -> Self {
        Self {
            triggers: std::array::from_fn(|_| None),
            pending: Cell::new(0),
            late: RefCell::default(),
            was_disturbed: Cell::new(false),
        }
    }
}

impl Interrupts {
    pub fn signal_with(&self, mishap: Option<Mishap>, vector: u8) {
        self.was_disturbed.update(|it| it || mishap.is_some());
        match mishap {
            None => self.signal(vector),
            Some(Mishap::Lost) => {}
            Some(Mishap::Malformed) => self.signal(u8::from(vector == 0)),
            Some(Mishap::Late(delay)) => self.late.borrow_mut().push((Instant::now() + delay, vector)),
            // Two at once would merge.
            Some(Mishap::Repeated) => {
                self.signal(vector);
                self.late.borrow_mut().push((Instant::now() + REPEAT_DELAY, vector));
            }
        }
    }

    pub fn signal_late_ones(&self) {
        self.late
            .borrow_mut()
            .extract_if(.., |(due, _)| *due <= Instant::now())
            .for_each(|(_, vector)| self.signal(vector));
    }

    fn signal(&self, vector: u8) {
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
        self.late.take();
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
