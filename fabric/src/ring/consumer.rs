//! The end of a ring that executes packets, or forwards them to another host.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use az::SaturatingAs;
use softefa_device_model::abi::Operation;
use softefa_device_model::platform::{FaultAction, Header, Overtaking};
use softefa_os::atomic::Word;
use softefa_os::clock::now;
use softefa_os::shm::{Others, Shared};
use zerocopy::FromZeros;

use super::slot::{Label, RxPacket, Slot, TAKEN};
use super::{Fenced, ReadyMap, Ring, RingSlots, Watch, Watched};

/// The two copies of a doubled write land this far apart, which gives a program time to act on the first.
const COPY_GAP_NS: u64 = 50_000;

/// A packet that a fault rule delays. The order of the fields makes the earliest sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Held {
    due: u64,
    number: u32,
    label: Label,
    /// The packet falls due early once so many more have overtaken it, unless this is zero.
    overtakers_left: u8,
}

impl Held {
    fn until(due: u64, number: u32, label: Label) -> Reverse<Self> {
        Reverse(Self { due, number, label, overtakers_left: 0 })
    }
}

pub struct Consumer<R = Shared<Ring>> {
    ring: R,
    slots: RingSlots,
    received: u32,
    /// This holds one ring's worth at most.
    held: BinaryHeap<Reverse<Held>>,
    is_closed: bool,
}

impl Consumer {
    pub fn open(fd: impl AsFd, slots: RingSlots) -> io::Result<Self> {
        Ok(Self::over(Shared::map(fd, Others::Write)?, slots))
    }
}

impl<W: Word + 'static, R: Deref<Target = Ring<W>>> Consumer<R> {
    pub(super) fn over(ring: R, slots: RingSlots) -> Self {
        Self { ring, slots, received: 0, held: BinaryHeap::new(), is_closed: false }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Makes sure that the producer, whose map is `ready`, will look at the ACKs.
    #[inline]
    pub fn announce(&self, ready: &ReadyMap<W>) -> Fenced {
        self.ring.producer_watch.announce(ready)
    }

    /// Returns the [time](now) at which the first packet that a rule delays falls due.
    pub(crate) fn next_due(&self) -> Option<u64> {
        self.held.peek().map(|Reverse(held)| held.due)
    }

    fn slot(&self, number: u32) -> &Slot<W> {
        &self.ring.slots[self.slots.index(number)]
    }

    /// Says whether a packet has arrived, or is being held.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        let slot = self.slot(self.received);
        // Fetches the start of the payload beside the mark, and not after it.
        std::hint::black_box(slot.payload[0].load(Relaxed));
        slot.label(self.received).is_some() || !self.held.is_empty()
    }

    /// Serves one ring's worth at most, so that a fast sender cannot keep the caller here.
    #[inline(always)]
    pub(crate) fn serve(&mut self, producer_is_gone: bool, mut serve: impl FnMut(&RxPacket)) -> bool {
        let mut any = false;
        for _ in self.held.len()..self.slots.0 as usize {
            let number = self.received;
            let slot = self.slot(number);
            match slot.label(number) {
                None => break,
                Some(Label::CLOSED) => self.is_closed = true,
                Some(label) if label.has(Label::HAS_TRAILER) => {
                    self.held.push(Held::until(slot.due.load(Relaxed), number, label))
                }
                Some(label) => serve(&slot.rx_packet(number, label)),
            }
            self.received = number.wrapping_add(1);
            any = true;
        }
        any | (!self.held.is_empty() && self.serve_held(producer_is_gone, &mut serve))
    }

    /// Counts a packet that has fallen due as overtaking the others, and says whether it must now wait itself.
    fn reorder(&mut self, due: u64, number: u32, label: Label) -> bool {
        let Overtaking { is_first_attempt, packets, longest_wait } = self.slot(number).overtaking();
        if is_first_attempt && self.held.iter().any(|Reverse(it)| it.overtakers_left > 0) {
            let mut all = std::mem::take(&mut self.held).into_vec();
            for Reverse(held) in all.iter_mut().filter(|Reverse(it)| it.overtakers_left > 0) {
                held.overtakers_left -= 1;
                if held.overtakers_left == 0 {
                    held.due = due;
                }
            }
            self.held = all.into();
        }
        if packets > 0 {
            let due = due.saturating_add(longest_wait.as_nanos().saturating_as());
            let label = Label(label.0 | Label::HAS_WAITED);
            self.held.push(Reverse(Held { due, number, label, overtakers_left: packets }));
        }
        packets > 0
    }

    #[inline(never)]
    fn serve_held(&mut self, producer_is_gone: bool, serve: &mut dyn FnMut(&RxPacket)) -> bool {
        let mut any = false;
        while let Some(&Reverse(Held { due, number, label, .. })) = self.held.peek()
            && (producer_is_gone || due <= now())
        {
            self.held.pop();
            if !label.has(Label::HAS_WAITED) && self.reorder(due, number, label) {
                continue;
            }
            let slot = &self.ring.slots[self.slots.index(number)];
            let rx_packet = slot.rx_packet(number, label);
            slot.due.store(TAKEN, Relaxed);
            fence(Release);
            let with_flag = |flag| Header { flags: rx_packet.header.flags | flag, ..rx_packet.header };
            let is_write =
                rx_packet.header.operation() == Some(Operation::Write) && rx_packet.packet_id.is_some();
            if label.has(Label::HAS_LANDED) {
                serve(&RxPacket { header: with_flag(Header::SECOND_COPY), ..rx_packet });
            } else if label.has(Label::IS_REPEATED) && is_write {
                // The ACK waits for the second copy, so nothing lands after the request has completed.
                serve(&RxPacket { header: with_flag(Header::FIRST_COPY), ..rx_packet });
                let label = Label(label.0 | Label::HAS_LANDED | Label::HAS_WAITED);
                self.held.push(Held::until(now() + COPY_GAP_NS, number, label));
            } else {
                serve(&rx_packet);
                if label.has(Label::IS_REPEATED) {
                    // The packet's own slot is its sender's again by now.
                    let (mark, payload) = (&AtomicU32::new(0), &FromZeros::new_zeroed());
                    serve(&RxPacket { header: with_flag(Header::ACK_ONLY), mark, payload, ..rx_packet });
                }
            }
            any = true;
        }
        any
    }
}

impl<W: Word + 'static, R: Deref<Target = Ring<W>>> Watched for Consumer<R> {
    type Word = W;

    fn watch(&self) -> &Watch<W> {
        &self.ring.consumer_watch
    }
}

/// The gateway uses these. It takes each packet at once, even a delayed one, and acknowledges it later.
impl Consumer {
    /// Returns the next packet, with the faults that have yet to be applied to it.
    pub fn peek(&self) -> Option<(RxPacket<'_>, FaultAction)> {
        let slot = self.slot(self.received);
        let label = slot.label(self.received)?;
        let trailer = label.has(Label::HAS_TRAILER).then(|| (slot.due.load(Relaxed), slot.overtaking()));
        let (due, overtaking) = trailer.unwrap_or_default();
        let delay = Duration::from_nanos(due.saturating_sub(now()));
        let is_repeated = label.has(Label::IS_REPEATED);
        let faults = FaultAction { delay, is_repeated, overtaking, ..Default::default() };
        Some((slot.rx_packet(self.received, label), faults))
    }

    pub fn advance(&mut self) {
        self.received = self.received.wrapping_add(1);
    }

    /// Returns a packet that was passed earlier. Only its payload and [`RxPacket::ack`] are still valid.
    pub fn revisit(&self, number: u32) -> RxPacket<'_> {
        self.slot(number).rx_packet(number, Label(0))
    }
}
