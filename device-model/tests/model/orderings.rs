//! loom runs a real card against a program that has only libefa's barriers, in every order that a weak memory allows.
//!
//! The bench holds the bytes. The model only says who touches what, and loom fails any two accesses that nothing
//! has put in order.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, fence};
use loom::thread;
use softefa_device_model::abi::Operation;
use softefa_device_model::abi::io::TxMetaDesc;
use softefa_device_model::platform::{LOAD_ORDER, STORE_ORDER};

use crate::bench::*;

/// The card looks at the start of a WQE ahead of its doorbell on purpose, to explain mistakes.
const REST_OF_WQE: Range<u64> = SEND_RING + size_of::<TxMetaDesc>() as u64..SEND_RING + 128;
const RECEIVES: Range<u64> = RECEIVE_RING..CQ_RING;
/// The first word of a CQE has its phase.
const REST_OF_CQE: Range<u64> = CQ_RING + 4..CQ_RING + 32;
const WORDS: [u64; 3] = [SEND_DOORBELL, RECEIVE_DOORBELL, CQ_RING];
const STACK: usize = 1 << 18;

struct Model {
    areas: [(Range<u64>, UnsafeCell<()>); 4],
    words: [AtomicU32; 3],
    /// The card loads and stores words with these.
    orders: [Ordering; 2],
}

// SAFETY: the cells hold nothing.
#[allow(unsafe_code, reason = "shares loom's cells between threads")]
unsafe impl Sync for Model {}

impl Model {
    fn cells(&self, start: u64, length: usize) -> impl Iterator<Item = &UnsafeCell<()>> {
        let end = start + length as u64;
        self.areas.iter().filter(move |(area, _)| start < area.end && area.start < end).map(|it| &it.1)
    }

    fn word(&self, at: u64) -> Option<&AtomicU32> {
        Some(&self.words[WORDS.iter().position(|&it| it == at)?])
    }

    /// Posts a request, polls once, and says whether it had completed.
    fn run_program(&self, doorbell: u64) -> bool {
        let descriptor = if doorbell == SEND_DOORBELL { REST_OF_WQE } else { RECEIVES };
        let fill = || [DATA.start, descriptor.start].map(|at| self.write(at, 1));
        fill();
        // This is libefa's `udma_to_device_barrier`, or its `mmio_flush_writes`.
        fence(Release);
        self.word(doorbell).unwrap().store(1, Relaxed);
        thread::yield_now();
        let has_completed = self.word(CQ_RING).unwrap().load(Relaxed) != 0;
        if has_completed {
            // This is its `udma_from_device_barrier`. The buffer and the descriptor are then the program's again.
            fence(Acquire);
            self.read(REST_OF_CQE.start, 1);
            fill();
        }
        has_completed
    }
}

impl MemoryModel for Model {
    fn read(&self, start: u64, length: usize) {
        self.cells(start, length).for_each(|cell| cell.with(|_| ()));
    }

    fn write(&self, start: u64, length: usize) {
        self.cells(start, length).for_each(|cell| cell.with_mut(|_| ()));
    }

    fn load(&self, at: u64) -> Option<u32> {
        Some(self.word(at)?.load(self.orders[0]))
    }

    fn store(&self, at: u64, value: u32) -> bool {
        self.word(at).inspect(|word| word.store(value, self.orders[1])).is_some()
    }
}

/// `None` is a receive.
fn race(operation: Option<Operation>, orders: [Ordering; 2]) {
    let completions = Arc::new(std::sync::atomic::AtomicU32::new(0));
    let counted = completions.clone();
    let run = move || {
        let (mut own, mut peer) = pair();
        let areas = [DATA, REST_OF_WQE, RECEIVES, REST_OF_CQE].map(|area| (area, UnsafeCell::new(())));
        let model = Arc::new(Model { areas, words: WORDS.map(|_| AtomicU32::new(0)), orders });
        peer.post_receive(100);
        match operation {
            Some(operation) => own.post(own.request(operation, 100)),
            None => (own.post_receive(100), peer.send(100)).0,
        }
        own.machine.model = Some(model.clone());
        let doorbell = if operation.is_some() { SEND_DOORBELL } else { RECEIVE_DOORBELL };
        let program = thread::spawn(move || model.run_program(doorbell));
        thread::yield_now();
        if operation.is_some() {
            own.deliver(&mut peer, 0)
        } else {
            peer.deliver(&mut own, 0)
        };
        counted.fetch_add(program.join().unwrap().into(), Relaxed);
    };
    loom::model(move || thread::Builder::new().stack_size(STACK).spawn(run.clone()).unwrap().join().unwrap());
    assert!(completions.load(Relaxed) > 0, "the program never saw its completion");
}

#[test]
fn descriptors_come_before_their_doorbell_and_data_before_its_completion() {
    for operation in [None, Some(Operation::Send), Some(Operation::Read), Some(Operation::Write)] {
        race(operation, [LOAD_ORDER, STORE_ORDER]);
    }
}

/// This and the next show that the model can fail.
#[test]
#[should_panic(expected = "Causality violation")]
fn a_plain_load_of_the_doorbell_is_too_weak() {
    race(Some(Operation::Send), [Relaxed, STORE_ORDER]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_plain_store_of_the_phase_is_too_weak() {
    race(None, [LOAD_ORDER, Relaxed]);
}
