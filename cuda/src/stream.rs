//! The order of work on streams.
//!
//! Under `--check`, an asynchronous transfer stays queued until something that CUDA orders after it needs it.
//! So a buffer that is sent too early has its old bytes every time, and not only when the GPU is busy.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softefa_os::sync::locked;

use crate::context::Context;
use crate::shim;
use crate::status::Result;
use crate::transfer::Transfer;

/// A program may wait for a transfer by polling its target, so none stays queued for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub static IS_CHECKED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The legacy default stream waits for the blocking streams of its context, and they wait for it.
    Legacy,
    PerThread(libc::pthread_t),
    Blocking(usize),
    NonBlocking(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub context: Context,
    pub kind: Kind,
}

impl Stream {
    fn waits_for(self, other: Self) -> bool {
        let kinds = [self.kind, other.kind];
        let is_blocked =
            kinds.contains(&Kind::Legacy) && !kinds.iter().any(|it| matches!(it, Kind::NonBlocking(_)));
        self == other || self.context == other.context && is_blocked
    }
}

/// A point in the order of work. It gives for each stream the number of its last transfer before that point.
#[derive(Clone, Default)]
pub struct Point(BTreeMap<Stream, u64>);

impl Point {
    fn join(&mut self, other: &Self) {
        for (&stream, &number) in &other.0 {
            self.0.entry(stream).and_modify(|own| *own = number.max(*own)).or_insert(number);
        }
    }

    fn follows(&self, number: u64, queued: &Queued) -> bool {
        self.0.get(&queued.stream).is_some_and(|&last| number <= last)
    }
}

struct Queued {
    stream: Stream,
    transfer: Transfer,
    due: Instant,
}

struct Queue {
    /// The numbers rise in the order of the calls, which is one in which the transfers may run.
    transfers: BTreeMap<u64, Queued>,
    last_number: u64,
    /// The next work on each stream comes after this point.
    ends: BTreeMap<Stream, Point>,
    has_timer: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { transfers: BTreeMap::new(), last_number: 0, ends: BTreeMap::new(), has_timer: false });

impl Queue {
    fn end_of(&self, stream: Stream) -> Point {
        let mut end = Point::default();
        self.ends
            .iter()
            .filter(|(other, _)| stream.waits_for(**other))
            .for_each(|(_, point)| end.join(point));
        end
    }

    fn run(&mut self, is_due: impl Fn(u64, &Queued) -> bool) -> Result {
        let due: Vec<_> = self
            .transfers
            .iter()
            .filter(|(number, it)| is_due(**number, it))
            .map(|(&number, _)| number)
            .collect();
        for (number, queued) in due.iter().filter_map(|number| self.transfers.remove_entry(number)) {
            // A program that polls the target may send it as soon as it has changed.
            shim::get()?.dequeued(number);
            queued.transfer.run()?;
        }
        if self.transfers.is_empty() {
            self.ends.clear();
        }
        Ok(())
    }
}

fn run_overdue_transfers() {
    loop {
        let mut queue = locked(&QUEUE);
        let now = Instant::now();
        let _ = queue.run(|_, queued| queued.due <= now);
        let Some((_, &Queued { due, .. })) = queue.transfers.first_key_value() else {
            return queue.has_timer = false;
        };
        drop(queue);
        std::thread::sleep(due - now);
    }
}

/// Returns the point that work would have if it were put on the stream now.
pub fn mark(stream: Stream) -> Point {
    locked(&QUEUE).end_of(stream)
}

pub fn wait_for(stream: Stream, point: &Point) {
    let mut queue = locked(&QUEUE);
    let mut end = queue.end_of(stream);
    end.join(point);
    if !queue.transfers.is_empty() {
        queue.ends.insert(stream, end);
    }
}

pub fn has_passed(point: &Point) -> bool {
    !locked(&QUEUE).transfers.iter().any(|(&number, queued)| point.follows(number, queued))
}

pub fn finish_before(point: &Point) -> Result {
    locked(&QUEUE).run(|number, queued| point.follows(number, queued))
}

pub fn finish(stream: Stream) -> Result {
    finish_before(&mark(stream))
}

/// Finishes the work of one context, and of no other unless that waits for it.
pub fn finish_context(context: Context) -> Result {
    let mut end = Point::default();
    locked(&QUEUE)
        .ends
        .iter()
        .filter(|(stream, _)| stream.context == context)
        .for_each(|(_, it)| end.join(it));
    finish_before(&end)
}

pub fn finish_all() -> Result {
    crate::device::initialized()?;
    locked(&QUEUE).run(|_, _| true)
}

pub fn run_now(stream: Stream, transfer: Transfer) -> Result {
    finish(stream)?;
    transfer.run_at_once()
}

pub fn submit(stream: Stream, mut transfer: Transfer) -> Result {
    if !IS_CHECKED.load(Relaxed) || !transfer.can_wait() {
        return run_now(stream, transfer);
    }
    transfer.stage();
    let queue = &mut *locked(&QUEUE);
    if !queue.has_timer {
        std::thread::Builder::new().name("softefa-streams".into()).spawn(run_overdue_transfers)?;
        queue.has_timer = true;
    }
    queue.last_number += 1;
    let mut end = queue.end_of(stream);
    end.0.insert(stream, queue.last_number);
    queue.ends.insert(stream, end);
    shim::get()?.queued(queue.last_number, &transfer.ranges());
    queue
        .transfers
        .insert(queue.last_number, Queued { stream, transfer, due: Instant::now() + LONGEST_WAIT });
    Ok(())
}
