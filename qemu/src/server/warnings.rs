//! Tells the user of a driver's violations, without letting a guest flood the terminal.

use std::cell::RefCell;
use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;
use softefa_device_model::error::Violation;
use softefa_os::stderr::say;

const SHOWN_OF_EACH_KIND: u64 = 20;

pub struct Warnings {
    card: String,
    counts: RefCell<FxHashMap<Discriminant<Violation>, u64>>,
}

impl Warnings {
    pub fn new(card: String) -> Self {
        Self { card, counts: RefCell::default() }
    }

    pub fn warn(&self, violation: &Violation, remark: &str) {
        let mut counts = self.counts.borrow_mut();
        let count = counts.entry(discriminant(violation)).or_default();
        *count += 1;
        match *count {
            ..SHOWN_OF_EACH_KIND => say(format_args!("{}: warning: {violation}{remark}", self.card)),
            SHOWN_OF_EACH_KIND => {
                say(format_args!("{}: more warnings of that kind go to SOFTEFA_LOG=info", self.card))
            }
            _ => {}
        }
    }

    pub fn total(&self) -> u64 {
        self.counts.borrow().values().sum()
    }
}
