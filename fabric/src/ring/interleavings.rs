//! loom runs the protocols between processes through every interleaving and reordering that the memory model allows.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::thread;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, Header};
use zerocopy::FromZeros;

use super::offers::OfferQueue;
use super::slot::Slot;
use super::waker::{Urgency, WakeOn, Waker};
use super::{
    Activity, Consumer, Fenced, MAX_SLOTS, Producer, ReadyMap, Ring, RingSlots, Watch, Watched, Watchlist,
};
use crate::topology::CardId;

type Memory = Arc<Ring<AtomicU32>>;
const STACK: usize = 1 << 19;

fn spawn<T: 'static + Send>(work: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(STACK).spawn(work).unwrap()
}

fn model(slots: u32, test: fn(Producer<u32, Memory>, Consumer<Memory>)) {
    let with_ring = move || {
        let slot = |_| {
            let Slot::<u32> { label, header, payload, due, packet_id, overtaking, .. } =
                FromZeros::new_zeroed();
            Slot { mark: AtomicU32::new(0), label, header, payload, due, packet_id, overtaking }
        };
        let slot_array: Box<[_; MAX_SLOTS]> =
            (0..MAX_SLOTS).map(slot).collect::<Vec<_>>().try_into().ok().unwrap();
        let [consumer_watch, producer_watch] = [(); 2].map(|()| Watch(AtomicU32::new(0)));
        let ring = Arc::new(Ring { consumer_watch, producer_watch, slots: *slot_array });
        test(Producer::over(ring.clone(), RingSlots(slots)), Consumer::over(ring, RingSlots(slots)));
    };
    loom::model(move || spawn(with_ring).join().unwrap());
}

fn send(producer: &mut Producer<u32, Memory>, context: u32) {
    producer.send(CardId(0), &Header::default(), context, None);
}

fn acks(producer: &mut Producer<u32, Memory>, end: Option<Nak>) -> Vec<Ack> {
    let mut acks = Vec::new();
    producer.take_acks(&end, |_, ack, _| acks.push(ack));
    acks
}

/// Stands for a slot's payload. loom fails any two uses of it that the ring has not put in order.
struct Payload(UnsafeCell<()>);

// SAFETY: it holds nothing.
#[allow(unsafe_code, reason = "shares loom's cell between threads")]
unsafe impl Sync for Payload {}

impl Payload {
    fn touch(&self) {
        self.0.with_mut(|_| ());
    }
}

#[test]
fn a_slot_has_one_owner_at_a_time_and_each_packet_one_ack() {
    const PACKETS: u32 = 3;
    model(2, |mut producer, mut consumer| {
        let payloads = Arc::new([(); 2].map(|()| Payload(UnsafeCell::new(()))));
        let its_payloads = payloads.clone();
        let responder = spawn(move || {
            let mut served = Vec::new();
            for _ in 0..2 {
                consumer.serve(false, |packet| {
                    its_payloads[packet.number as usize % 2].touch();
                    served.push(packet.number);
                    packet.ack(Ok(()));
                });
            }
            served
        });
        let mut sent = 0;
        let mut acked = Vec::new();
        for _ in 0..2 {
            while sent < PACKETS && producer.next_payload().is_some() {
                payloads[sent as usize % 2].touch();
                send(&mut producer, sent);
                sent += 1;
            }
            producer.take_acks(&None, |context, _, _| {
                payloads[context as usize % 2].touch();
                acked.push(context);
            });
        }
        let served = responder.join().unwrap();
        producer.take_acks(&None, |context, _, _| acked.push(context));
        assert!(served.iter().copied().eq(0..u32::try_from(served.len()).unwrap()));
        assert_eq!(acked, served);
    });
}

/// `prepare` is what the sleeper does before its last look for work.
fn race_to_sleep(
    mut producer: Producer<u32, Memory>,
    mut consumer: Consumer<Memory>,
    urgency: Urgency,
    prepare: fn(&Waker<AtomicU32>),
) {
    let waker = Arc::new(Waker::over(AtomicU32::new(0)));
    let its_waker = waker.clone();
    let sleeper = spawn(move || {
        prepare(&its_waker);
        consumer.serve(false, |packet| packet.ack(Ok(())))
    });
    send(&mut producer, 0);
    let must_wake = waker.claim_sleeper(waker.fence(), urgency);
    assert!(sleeper.join().unwrap() || must_wake, "a packet waits for a sleeper");
}

#[test]
fn no_wake_up_is_lost() {
    model(1, |from, to| {
        race_to_sleep(from, to, Urgency::Ordinary, |waker| waker.prepare_to_wait(WakeOn::Any))
    });
    model(1, |from, to| {
        race_to_sleep(from, to, Urgency::Stalled, |waker| waker.prepare_to_wait(WakeOn::Stall))
    });
    model(1, |from, to| {
        race_to_sleep(from, to, Urgency::Ordinary, |waker| {
            waker.prepare_to_wait(WakeOn::Stall);
            waker.wake_on_any();
        })
    });
}

/// Shows that the model can fail.
#[test]
#[should_panic(expected = "a packet waits for a sleeper")]
fn an_ordinary_kick_does_not_wake_a_thread_that_waits_for_a_stall() {
    model(1, |from, to| {
        race_to_sleep(from, to, Urgency::Ordinary, |waker| waker.prepare_to_wait(WakeOn::Stall))
    });
}

#[test]
fn a_requester_that_falls_asleep_misses_no_ack() {
    model(1, |mut producer, mut consumer| {
        let waker = Arc::new(Waker::over(AtomicU32::new(0)));
        let its_waker = waker.clone();
        send(&mut producer, 0);
        let responder = spawn(move || {
            assert!(consumer.serve(false, |packet| packet.ack(Ok(()))));
            its_waker.claim_sleeper(its_waker.fence(), Urgency::Ordinary)
        });
        waker.prepare_to_wait(WakeOn::Any);
        let has_ack = !acks(&mut producer, None).is_empty();
        assert!(responder.join().unwrap() || has_ack);
    });
}

fn ready_map() -> Arc<ReadyMap<AtomicU32>> {
    Arc::new(ReadyMap { top: AtomicU32::new(0), words: std::array::from_fn(|_| AtomicU32::new(0)) })
}

/// Lets `ring` go idle and its watcher fall asleep, while `publish` gives it work and announces
/// that. `serve` says whether it found the work.
fn race_to_stop_watching<T: Watched<Word = AtomicU32> + Send + 'static>(
    ring: T,
    serve: fn(&mut T) -> bool,
    publish: impl FnOnce(&ReadyMap<AtomicU32>) -> Fenced,
) {
    let (ready, waker) = (ready_map(), Arc::new(Waker::over(AtomicU32::new(0))));
    let look = move |list: &mut Watchlist<T>, ready: &ReadyMap<_>| {
        list.look(ready, |ring| if serve(ring) { Activity::Worked } else { Activity::Idle })
    };
    let watcher = spawn({
        let (ready, waker) = (ready.clone(), waker.clone());
        move || {
            let mut list = Watchlist::default();
            list.patience = 1;
            list.insert(ring);
            let found_early = look(&mut list, &ready) | look(&mut list, &ready);
            waker.prepare_to_wait(WakeOn::Any);
            (found_early | look(&mut list, &ready), list)
        }
    });
    let must_wake = waker.claim_sleeper(publish(&ready), Urgency::Ordinary);
    let (was_found, mut list) = watcher.join().unwrap();
    assert!(was_found || must_wake && look(&mut list, &ready), "work waits in a ring that nobody watches");
}

fn serve_all(consumer: &mut Consumer<Memory>) -> bool {
    consumer.serve(false, |packet| packet.ack(Ok(())))
}

#[test]
fn no_packet_is_missed_in_a_ring_that_goes_idle() {
    model(1, |mut producer, consumer| {
        race_to_stop_watching(consumer, serve_all, |ready| {
            send(&mut producer, 0);
            producer.announce(ready)
        });
    });
}

#[test]
fn no_ack_is_missed_in_a_ring_that_goes_idle() {
    model(1, |mut producer, mut consumer| {
        send(&mut producer, 0);
        race_to_stop_watching(
            producer,
            |producer| !acks(producer, None).is_empty(),
            |ready| {
                assert!(serve_all(&mut consumer));
                consumer.announce(ready)
            },
        );
    });
}

/// Shows that the model can fail.
#[test]
#[should_panic(expected = "work waits in a ring that nobody watches")]
fn a_packet_that_is_not_announced_is_missed() {
    model(1, |mut producer, consumer| {
        race_to_stop_watching(consumer, serve_all, |_| {
            send(&mut producer, 0);
            Waker::over(AtomicU32::new(0)).fence()
        });
    });
}

#[test]
fn a_queue_of_offers_admits_no_more_than_its_room_and_then_frees_it() {
    const PROCESSES_WITH_ROOM_FOR_ONE: u32 = 1000;
    loom::model(|| {
        let queue = Arc::new(OfferQueue(AtomicU32::new(0)));
        let its_queue = queue.clone();
        let rival = thread::spawn(move || its_queue.join(PROCESSES_WITH_ROOM_FOR_ONE));
        assert!(queue.join(PROCESSES_WITH_ROOM_FOR_ONE) != rival.join().unwrap());
        queue.leave();
        assert!(queue.join(PROCESSES_WITH_ROOM_FOR_ONE));
    });
}
