//! Chooses between cached and streaming stores for a ring's large packets, by timing both.
//!
//! Cached stores are nearly twice as fast between cores that share a cache, and half as fast between others.
//! A scheduler or a hypervisor may move either end at any time, so the slower kind is tried again regularly.

use softefa_device_model::platform::Stores;

/// A shorter packet is never streamed, and costs no look at the clock.
const LARGE: u32 = 4096;
/// A trial lasts for this many bytes. That is several laps of a ring, since the first lap after a change is slow.
const TRIAL_BYTES: u32 = 3 << 20;
/// The faster kind gets this many trials before the other gets one.
const LONGEST_RUN: u32 = 24;

#[derive(Default)]
pub(super) struct StoreTrials {
    stores: Stores,
    /// The trial has sent this many bytes so far, in that many nanoseconds. Only the time for which large
    /// packets are in flight counts.
    bytes: u32,
    busy: u64,
    busy_since: Option<u64>,
    /// The latest trial of the other kind took this long.
    rival: u64,
    /// This many trials in a row have used the present kind.
    run: u32,
}

impl StoreTrials {
    /// Counts a packet that is about to be sent, and returns the stores for it.
    #[inline]
    pub fn stores_for(&mut self, length: u32, now: impl Fn() -> u64) -> Stores {
        if length < LARGE { Stores::Cached } else { self.count(length, now) }
    }

    #[inline(never)]
    fn count(&mut self, length: u32, now: impl Fn() -> u64) -> Stores {
        if self.bytes >= TRIAL_BYTES {
            self.pause(&now);
            let took = std::mem::take(&mut self.busy);
            (self.bytes, self.run) = (0, self.run + 1);
            if took > self.rival || self.run == LONGEST_RUN {
                (self.rival, self.run) = (took, 0);
                self.stores = if self.stores == Stores::Cached { Stores::Streaming } else { Stores::Cached };
            }
        }
        self.busy_since.get_or_insert_with(now);
        self.bytes += length;
        self.stores
    }

    /// Notes that no packet is in flight.
    #[inline]
    pub fn pause(&mut self, now: impl Fn() -> u64) {
        if let Some(since) = self.busy_since {
            (self.busy, self.busy_since) = (self.busy + (now() - since), None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 1 GiB in bursts with long pauses, and returns the percentage that was streamed.
    fn streamed(trials: &mut StoreTrials, clock: &mut u64, [cached, streaming]: [u64; 2]) -> u32 {
        const PACKETS: u32 = 1 << 17;
        let mut count = 0;
        for packet in 0..PACKETS {
            let is_streamed = trials.stores_for(8192, || *clock) == Stores::Streaming;
            count += u32::from(is_streamed);
            *clock += if is_streamed { streaming } else { cached };
            if packet % 1000 == 0 {
                trials.pause(|| *clock);
                *clock += 1 << 30;
            }
        }
        count * 100 / PACKETS
    }

    #[test]
    fn the_faster_stores_are_used_and_a_change_is_followed() {
        let (trials, clock) = (&mut StoreTrials::default(), &mut 0);
        assert!(streamed(trials, clock, [400, 600]) < 10);
        assert!(streamed(trials, clock, [1400, 600]) > 90);
        assert!(streamed(trials, clock, [400, 600]) < 15);
    }

    #[test]
    fn a_small_packet_reads_no_clock() {
        let mut trials = StoreTrials::default();
        assert_eq!(trials.stores_for(LARGE - 1, || unreachable!()), Stores::Cached);
        trials.pause(|| unreachable!());
    }
}
