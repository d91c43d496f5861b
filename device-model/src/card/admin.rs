//! The admin commands, as typed calls. A driver checks more than this before it sends one.

use std::time::Duration;

use super::Card;
use crate::abi::io::{Cqe, NARROW_WQE, WIDE_WQE};
use crate::abi::{Access, AhNumber, CqNumber, Gid, Key, PdNumber, QpNumber, QpState, UarNumber};
use crate::error::{
    AdminError, PageListError, WcError, missing, require, require_object, require_support, require_unused,
};
use crate::objects::{
    CompletionQueue, CqConfig, Mr, MrConfig, QpAttributes, QpChange, QpConfig, QueuePair, QueueType,
    RnrRetry, WorkQueue,
};
use crate::platform::{Memory, Platform, ResourceAllocator};
use crate::profile::Resource;

/// The id of the interconnect through which the card reaches a GPU's memory.
const PEER_INTERCONNECT: u8 = 1;

/// Takes an MR, its pages and a key that is `usable`, or else takes nothing.
pub(crate) fn claim_mr(
    allocator: &mut impl ResourceAllocator,
    pages: u64,
    usable: impl Fn(Key) -> bool,
) -> Result<Key, AdminError> {
    allocator.take(Resource::Mr, 1)?;
    let claimed = allocator.take(Resource::Page, pages).and_then(|()| {
        let mut passed_over = Vec::new();
        let key = loop {
            match allocator.claim_key() {
                Ok(key) if !usable(key) => passed_over.push(key),
                key => break key,
            }
        };
        for key in passed_over {
            allocator.release_key(key);
        }
        key.inspect_err(|_| allocator.give_back(Resource::Page, pages))
    });
    claimed.inspect_err(|_| allocator.give_back(Resource::Mr, 1))
}

impl Card {
    /// Destroys every object, without completions.
    pub fn reset(&mut self, allocator: &mut impl ResourceAllocator) {
        for &qp in self.qps.keys() {
            allocator.release_qp(qp);
        }
        for key in self.fast_mrs.keys().chain(self.mrs.by_key.keys().copied()).collect::<Vec<_>>() {
            // A fast MR that has pages is listed twice.
            let _ = self.remove_mr(allocator, key);
        }
        let held = [
            (Resource::Uar, self.uars.len()),
            (Resource::Pd, self.pds.len()),
            (Resource::Cq, self.cqs.len()),
            (Resource::Ah, self.address_handles.count()),
            (Resource::EventCounter, self.event_counters.count()),
        ];
        for (resource, amount) in held {
            allocator.give_back(resource, amount as u64);
        }
        // The requester stays, so that a late ACK finds its `TxContext` stale.
        let mut requester = std::mem::take(&mut self.requester);
        requester.cancel(|_| true);
        *self = Self { requester, checker: self.checker.take(), ..Self::new(self.gid, self.profile.clone()) };
    }

    pub fn alloc_uar(&mut self, allocator: &mut impl ResourceAllocator) -> Result<UarNumber, AdminError> {
        let free = self.numbering.uars.next_free(u32::MAX);
        let uar = UarNumber(free.ok_or(AdminError::Exhausted(Resource::Uar))?);
        allocator.take(Resource::Uar, 1)?;
        self.numbering.uars.take(uar.0);
        self.uars.insert(uar);
        Ok(uar)
    }

    pub fn dealloc_uar(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        uar: UarNumber,
    ) -> Result<(), AdminError> {
        let in_use = self.cqs.values().any(|cq| cq.config.uar == uar)
            || self.qps.values().any(|qp| qp.config.uar == uar)
            || self.event_counters.any_in(uar);
        require_unused(in_use, uar)?;
        require_object(self.uars.remove(&uar), uar)?;
        self.numbering.uars.give_back(uar.0);
        allocator.give_back(Resource::Uar, 1);
        Ok(())
    }

    pub fn alloc_pd(&mut self, allocator: &mut impl ResourceAllocator) -> Result<PdNumber, AdminError> {
        let free = self.numbering.pds.next_free(self.profile.max_pd);
        let pd = PdNumber(free.ok_or(AdminError::Exhausted(Resource::Pd))?);
        allocator.take(Resource::Pd, 1)?;
        self.numbering.pds.take(pd.0);
        self.pds.insert(pd);
        Ok(pd)
    }

    pub fn dealloc_pd(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        pd: PdNumber,
    ) -> Result<(), AdminError> {
        let in_use = self.qps.values().any(|qp| qp.config.pd == pd)
            || self.mrs.by_key.values().any(|mr| mr.pd == pd)
            || self.fast_mrs.any_in(pd)
            || self.address_handles.any_in(pd);
        require_unused(in_use, pd)?;
        require_object(self.pds.remove(&pd), pd)?;
        self.numbering.pds.give_back(pd.0);
        allocator.give_back(Resource::Pd, 1);
        Ok(())
    }

    pub fn register_mr(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        command: &MrConfig,
    ) -> Result<Key, AdminError> {
        let access = command.access;
        let has = self.profile.capabilities;
        require_object(self.pds.contains(&command.pd), command.pd)?;
        require_support(access.contains(Access::REMOTE_READ), has.rdma_read, "RDMA read")?;
        require_support(access.contains(Access::REMOTE_WRITE), has.rdma_write, "RDMA write")?;
        let mr = Mr::new(command).ok_or(PageListError::Range)?;
        let key = claim_mr(allocator, mr.pages, |key| !self.fast_mrs.covers(key))?;
        self.mrs.by_key.insert(key, mr);
        Ok(key)
    }

    /// Returns the interconnect through which the card reaches an MR. The host's memory is on none.
    pub fn interconnect(&self, memory: &impl Memory, key: Key) -> Option<u8> {
        self.mrs.by_key.get(&key).filter(|mr| memory.is_peer(mr.start())).map(|_| PEER_INTERCONNECT)
    }

    /// Succeeds with operations in flight. A packet that has yet to be read finds the key gone.
    pub fn deregister_mr(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        key: Key,
    ) -> Result<(), AdminError> {
        self.remove_mr(allocator, key)?;
        self.mrs.retire(platform, key);
        if self.checker.is_some() {
            self.warn_if_mr_is_needed(platform, allocator, key);
        }
        Ok(())
    }

    fn remove_mr(&mut self, allocator: &mut impl ResourceAllocator, key: Key) -> Result<(), AdminError> {
        let (claimed, pages) = match self.remove_fast_mr(key) {
            Some(claim) => claim,
            None => (key, self.mrs.by_key.swap_remove(&key).ok_or_else(|| missing(key))?.pages),
        };
        allocator.release_key(claimed);
        allocator.give_back(Resource::Page, pages);
        allocator.give_back(Resource::Mr, 1);
        Ok(())
    }

    /// Creates or shares an AH. A PD has one AH for each destination, however often it asks.
    pub fn create_ah(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        pd: PdNumber,
        card: Gid,
    ) -> Result<AhNumber, AdminError> {
        require_object(self.pds.contains(&pd), pd)?;
        if !allocator.card_exists(card) {
            return Err(AdminError::UnknownDestination(card));
        }
        if let Some(ah) = self.address_handles.share(pd, card) {
            return Ok(ah);
        }
        let free = self.numbering.ahs.next_free(self.profile.max_ah);
        let ah = AhNumber(free.ok_or(AdminError::Exhausted(Resource::Ah))?);
        allocator.take(Resource::Ah, 1)?;
        self.numbering.ahs.take(ah.0);
        self.address_handles.insert(ah, pd, card);
        let delay = Duration::from_micros(self.profile.ah_delay_us.into());
        self.address_handles.learn_later(ah, platform.now(), delay);
        Ok(ah)
    }

    pub fn destroy_ah(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        pd: PdNumber,
        ah: AhNumber,
    ) -> Result<(), AdminError> {
        if self.address_handles.release(pd, ah).ok_or_else(|| missing(ah))? == 0 {
            self.numbering.ahs.give_back(ah.0);
            allocator.give_back(Resource::Ah, 1);
            if self.checker.is_some() {
                self.warn_if_ah_is_needed(platform, allocator, ah);
            }
            for request in self.requester.cancel(|request| request.ah() == ah) {
                self.fail_wqe(platform, request.wqe_info, WcError::AhDestroyed(ah));
            }
        }
        Ok(())
    }

    pub fn create_cq(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        command: CqConfig,
    ) -> Result<CqNumber, AdminError> {
        let CqConfig { uar, depth, entry_size, source_gid, .. } = command;
        require_object(self.uars.contains(&uar), uar)?;
        require_support(
            command.long_request_ids,
            self.profile.capabilities.long_request_ids,
            "64-bit request ids",
        )?;
        require(depth.is_power_of_two() && depth <= self.profile.max_cq_depth, "CQ depth", depth)?;
        require(command.sub_cqs == self.profile.sub_cqs, "number of sub-CQs", command.sub_cqs.into())?;
        require(
            entry_size == Cqe::WIDE || entry_size == Cqe::NARROW && !source_gid,
            "CQ entry size",
            entry_size,
        )?;

        let free = self.numbering.cqs.next_free(self.profile.max_cq);
        let number = CqNumber(free.ok_or(AdminError::Exhausted(Resource::Cq))?);
        let mut cq = CompletionQueue::new(platform, number, command)?;
        if self.checker.is_some() {
            cq.enable_checks();
        }
        allocator.take(Resource::Cq, 1)?;
        self.numbering.cqs.take(number.0);
        self.cqs.insert(number, cq);
        self.reads_cq_doorbells |= command.interrupts || self.checker.is_some();
        Ok(number)
    }

    pub fn destroy_cq(
        &mut self,
        allocator: &mut impl ResourceAllocator,
        cq: CqNumber,
    ) -> Result<(), AdminError> {
        require_unused(
            self.qps.values().any(|qp| [qp.config.send_cq, qp.config.receive_cq].contains(&cq)),
            cq,
        )?;
        let destroyed = self.cqs.swap_remove(&cq).ok_or_else(|| missing(cq))?;
        self.armed_cqs -= usize::from(destroyed.is_armed());
        self.numbering.cqs.give_back(cq.0);
        allocator.give_back(Resource::Cq, 1);
        Ok(())
    }

    pub fn create_qp(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        command: QpConfig,
    ) -> Result<QpNumber, AdminError> {
        let QpConfig { uar, pd, send_ring: send, receive_ring: receive, .. } = command;
        let profile = &self.profile;
        require_object(self.uars.contains(&uar), uar)?;
        require_object(self.pds.contains(&pd), pd)?;
        for cq in [command.send_cq, command.receive_cq] {
            require_object(self.cqs.contains_key(&cq), cq)?;
        }
        if command.long_request_ids && !self.cqs[&command.send_cq].config.long_request_ids {
            return Err(AdminError::Conflict(
                "the queue pair has 64-bit request ids, and its send CQ has not",
            ));
        }
        let has_unsolicited = profile.capabilities.unsolicited_write_recv;
        require_support(command.unsolicited_write_recv, has_unsolicited, "unsolicited write-receive")?;
        require([NARROW_WQE, WIDE_WQE].contains(&send.entry_size), "WQE size", send.entry_size)?;
        let has_wide_wqes = profile.max_inline_wide > profile.max_inline;
        require_support(send.entry_size == WIDE_WQE, has_wide_wqes, "128-byte WQEs")?;
        let level = command.service_level;
        require(level <= profile.max_service_level, "service level", level.into())?;
        let fits = |ring: WorkQueue, limit| {
            ring.entries == 0 || ring.entries.is_power_of_two() && ring.entries <= limit
        };
        let max_send = profile.max_sq_depth.min(profile.max_llq_size / send.entry_size);
        let is_too_short = (1..profile.least_sq_depth().into()).contains(&send.entries);
        require(fits(send, max_send) && !is_too_short, "send queue depth", send.entries)?;
        require(fits(receive, profile.max_rq_depth), "receive queue depth", receive.entries)?;

        let qp = QueuePair::new(platform.memory(), command, platform.now())?;
        let number = allocator.claim_qp()?;
        self.qps.insert(number, qp);
        Ok(number)
    }

    /// Returns the sub-CQs on which the send queue and the receive queue of a QP complete.
    pub fn sub_cqs_of(&self, qp: QpNumber) -> [u16; 2] {
        let QpConfig { send_cq, receive_cq, .. } = self.qps[&qp].config;
        [(send_cq, QueueType::Send), (receive_cq, QueueType::Receive)]
            .map(|(cq, queue)| self.cqs[&cq].config.sub_cq_of(qp, queue))
    }

    pub fn modify_qp(
        &mut self,
        platform: &impl Platform,
        number: QpNumber,
        command: QpChange,
    ) -> Result<(), AdminError> {
        let qp = self.qps.get_mut(&number).ok_or_else(|| missing(number))?;
        if let Some(to) = command.state.filter(|&to| !qp.state.may_become(to)) {
            return Err(AdminError::Transition { from: qp.state, to });
        }
        if let Some(count) = command.rnr_retry {
            require_support(true, self.profile.capabilities.rnr_retry, "RNR retry")?;
            require(count <= RnrRetry::ENDLESS.0, "RNR retry count", count.into())?;
            qp.rnr_retry = RnrRetry(count);
        }
        qp.qkey = command.qkey.unwrap_or(qp.qkey);
        qp.sq_psn = command.sq_psn.unwrap_or(qp.sq_psn);
        match command.state {
            Some(QpState::Reset) => {
                let fresh = QueuePair::new(platform.memory(), qp.config, qp.created_at)?;
                qp.event_counters = std::mem::replace(qp, fresh).event_counters;
                self.requester.cancel(|request| request.wqe_info.qp == number);
            }
            Some(QpState::Err) => self.enter_error_state(platform, number),
            Some(state) => qp.state = state,
            None => {}
        }
        Ok(())
    }

    pub fn query_qp(&self, number: QpNumber) -> Result<QpAttributes, AdminError> {
        let qp = self.qps.get(&number).ok_or_else(|| missing(number))?;
        Ok(QpAttributes {
            state: qp.state,
            qkey: qp.qkey,
            sq_psn: qp.sq_psn,
            rnr_retry: qp.rnr_retry.0,
            sq_draining: qp.state == QpState::Sqd && qp.outstanding > 0,
        })
    }

    /// Flushes the outstanding requests, so the send CQ may hold CQEs of a QP that is gone.
    pub fn destroy_qp(
        &mut self,
        platform: &impl Platform,
        allocator: &mut impl ResourceAllocator,
        qp: QpNumber,
    ) -> Result<(), AdminError> {
        require_object(self.has_qp(qp), qp)?;
        for request in self.requester.cancel(|request| request.wqe_info.qp == qp) {
            self.fail_wqe(platform, request.wqe_info, WcError::QpDestroyed);
        }
        self.qps.swap_remove(&qp);
        allocator.release_qp(qp);
        Ok(())
    }
}
