//! Counts of a queue pair's events, which the card keeps in software's memory.

use rustc_hash::FxHashMap;

use super::Card;
use crate::abi::{CounterNumber, QpEvents, QpNumber, QpState, UarNumber};
use crate::error::{AdminError, Violation, missing, require_object, require_support, require_unused};
use crate::objects::AttachedCounter;
use crate::platform::{Address, Memory, Observer, Platform, ResourceAllocator};
use crate::profile::{Profile, Resource};

#[derive(Clone, Copy, Debug)]
pub enum CounterChange {
    Set(u64),
    Add(u64),
}

struct EventCounter {
    uar: UarNumber,
    at: Address,
    /// The card never reads its own count back.
    value: u64,
}

#[derive(Default)]
pub(crate) struct EventCounters {
    by_number: FxHashMap<CounterNumber, EventCounter>,
}

impl EventCounters {
    pub fn count(&self) -> usize {
        self.by_number.len()
    }

    pub fn any_in(&self, uar: UarNumber) -> bool {
        self.by_number.values().any(|counter| counter.uar == uar)
    }
}

impl Card {
    pub fn create_counter(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        uar: UarNumber,
        at: Address,
    ) -> Result<CounterNumber, AdminError> {
        require_support(true, self.profile.capabilities.event_counters, "event counters")?;
        require_object(self.uars.contains(&uar), uar)?;
        let free = self.numbering.counters.next_free(self.profile.max_event_counters);
        let number = CounterNumber(free.ok_or(AdminError::Exhausted(Resource::EventCounter))?);
        platform.memory().store_count(at, 0)?;
        allocator.take(Resource::EventCounter, 1)?;
        self.numbering.counters.take(number.0);
        self.event_counters.by_number.insert(number, EventCounter { uar, at, value: 0 });
        Ok(number)
    }

    pub fn destroy_counter(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        counter: CounterNumber,
    ) -> Result<(), AdminError> {
        let mut attached = self.qps.values().flat_map(|qp| &qp.event_counters);
        require_unused(attached.any(|it| it.counter == counter), counter)?;
        require_object(self.event_counters.by_number.remove(&counter).is_some(), counter)?;
        self.numbering.counters.give_back(counter.0);
        allocator.give_back(Resource::EventCounter, 1);
        Ok(())
    }

    pub fn change_counter(
        &mut self,
        platform: &impl Platform,
        number: CounterNumber,
        change: CounterChange,
    ) -> Result<(), AdminError> {
        let counter = self.event_counters.by_number.get_mut(&number).ok_or_else(|| missing(number))?;
        counter.value = match change {
            CounterChange::Set(value) => value,
            CounterChange::Add(amount) => counter.value.wrapping_add(amount),
        } & Profile::MAX_COUNT;
        if platform.memory().store_count(counter.at, counter.value).is_err() {
            platform
                .observer()
                .warn(Violation::Unmapped { what: "an event counter", address: counter.at.offset });
        }
        Ok(())
    }

    /// Attaches a counter for `events`, which may be empty. Destroying the QP detaches its counters.
    pub fn attach_counter(
        &mut self,
        counter: CounterNumber,
        number: QpNumber,
        events: QpEvents,
    ) -> Result<(), AdminError> {
        require_object(self.event_counters.by_number.contains_key(&counter), counter)?;
        let qp = self.qps.get_mut(&number).ok_or_else(|| missing(number))?;
        if !matches!(qp.state, QpState::Reset | QpState::Init) {
            return Err(AdminError::WrongState(qp.state));
        }
        if qp.event_counters.iter().any(|it| it.events.intersects(events)) {
            return Err(AdminError::Conflict("one of the events has a counter already"));
        }
        match qp.event_counters.iter_mut().find(|it| it.counter == counter) {
            Some(attached) => attached.events |= events,
            None => qp.event_counters.push(AttachedCounter { counter, events }),
        }
        Ok(())
    }

    pub fn detach_counter(
        &mut self,
        counter: CounterNumber,
        qp: QpNumber,
        events: QpEvents,
    ) -> Result<(), AdminError> {
        let attached = &mut self.qps.get_mut(&qp).ok_or_else(|| missing(qp))?.event_counters;
        let index = attached.iter().position(|it| it.counter == counter && it.events.contains(events));
        let index = index.ok_or(AdminError::Conflict("the counter is not attached for those events"))?;
        attached[index].events -= events;
        if attached[index].events.is_empty() {
            attached.swap_remove(index);
        }
        Ok(())
    }

    /// Counts an event. This comes before the event's CQE or ACK, so whoever sees those sees the count.
    #[inline(always)]
    pub(crate) fn count_event(&mut self, platform: &impl Platform, qp: QpNumber, event: QpEvents) {
        if !self.event_counters.by_number.is_empty() {
            self.add_to_counter(platform, qp, event);
        }
    }

    #[inline(never)]
    fn add_to_counter(&mut self, platform: &impl Platform, qp: QpNumber, event: QpEvents) {
        if let Some(&AttachedCounter { counter, .. }) =
            self.qps[&qp].event_counters.iter().find(|it| it.events.contains(event))
        {
            let _ = self.change_counter(platform, counter, CounterChange::Add(1));
        }
    }
}
