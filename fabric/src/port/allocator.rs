//! A process's claims on a card that it shares with others.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Gid, Key, QpNumber};
use softefa_device_model::error::AdminError;
use softefa_device_model::platform::{AdminFault, ResourceAllocator, Route, Transit, TxContext};
use softefa_device_model::profile::Resource;
use softefa_os::sync::locked;

use super::{Attachment, Port};
use crate::control::ClientError;
use crate::control::protocol::{KEY_BLOCK, Reply, Request};
use crate::topology::{CardId, PortIndex};

/// Holds the free keys, with the longest unused first.
pub(super) type KeyPool = VecDeque<Key>;

/// A released key is not used again before this many others, so that a stale one fails.
const KEY_QUARANTINE: usize = KEY_BLOCK as usize / 2;

/// Something that only the hub can give.
#[derive(Clone, Copy)]
enum Want {
    Amount(Resource, u64),
    Qp(PortIndex),
    Keys,
}

/// One command's business with the hub. It lets a command be tried with its port locked, and the hub be
/// asked between the tries with the port free.
#[derive(Default)]
pub struct Claims {
    wanted: Option<Want>,
    /// The hub has granted these for this command, under whatever limit a rule sets.
    granted: Vec<Resource>,
    claimed_qp: Option<QpNumber>,
    released_qps: Vec<QpNumber>,
}

impl Claims {
    /// Says whether the command has failed only for want of [`Claims::obtain`].
    pub fn is_wanting(&self) -> bool {
        self.wanted.is_some()
    }

    /// Asks the hub for what the last try lacked.
    pub fn obtain(&mut self, attachment: &Attachment, card: usize) -> Result<(), AdminError> {
        let Some(want) = self.wanted.take() else { return Ok(()) };
        let request = match want {
            Want::Amount(resource, amount) => Request::Take { card, resource, amount },
            Want::Qp(port) => Request::ClaimQp { card, port },
            Want::Keys => Request::LeaseKeys,
        };
        match (want, attachment.client.call(&request).map_err(fabric_down)?.0) {
            (_, Reply::Exhausted(resource, shortage)) => {
                attachment.telemetry.note_shortage(shortage);
                return Err(AdminError::Exhausted(resource));
            }
            (Want::Amount(resource, amount), Reply::Done) => {
                attachment.telemetry.credit(card, resource).fetch_add(amount, Relaxed);
                self.granted.push(resource);
            }
            (Want::Qp(_), Reply::Qp(qp)) => self.claimed_qp = Some(qp),
            (Want::Keys, Reply::Keys { first }) => {
                let keys = &mut locked(&attachment.keys);
                (first.0..first.0 + KEY_BLOCK).rev().for_each(|key| keys.push_front(Key(key)));
            }
            _ => return Err(fabric_down(ClientError::Unexpected)),
        }
        Ok(())
    }

    /// Says whether [`Claims::settle`] has anything to tell the hub.
    pub fn are_open(&self) -> bool {
        self.claimed_qp.is_some() || !self.released_qps.is_empty()
    }

    /// Returns the QP numbers that the command has given up, or has not used.
    pub fn settle(self, attachment: &Attachment, card: usize) {
        for qp in self.released_qps.into_iter().chain(self.claimed_qp) {
            // Without a hub there is nobody left to return it to.
            let _ = attachment.client.call(&Request::ReleaseQp { card, qp });
        }
    }
}

pub struct HubAllocator<'a> {
    pub(super) port: &'a mut Port,
    pub(super) card: usize,
    /// With these, the allocator fails where it would wait for the hub.
    pub(super) deferred: Option<&'a mut Claims>,
}

impl HubAllocator<'_> {
    fn id(&self) -> CardId {
        self.port.cards()[self.card].id
    }

    /// Says whether a rule asks for `RLIMIT_MEMLOCK` to be enforced.
    pub fn enforces_memlock(&mut self) -> bool {
        self.port.injector.enforces_memlock(self.id())
    }

    /// Repeats `attempt` until it has what it wants.
    fn acquire<T>(
        &mut self,
        attempt: impl Fn(&Attachment, &mut Claims) -> Result<T, Want>,
    ) -> Result<T, AdminError> {
        let (attachment, mut own_claims) = (&*self.port.attachment, Claims::default());
        let is_deferred = self.deferred.is_some();
        let claims = self.deferred.as_deref_mut().unwrap_or(&mut own_claims);
        loop {
            match attempt(attachment, claims) {
                Ok(acquired) => return Ok(acquired),
                Err(want) => claims.wanted = Some(want),
            }
            if is_deferred {
                return Err(AdminError::FabricDown("the hub has yet to be asked".into()));
            }
            claims.obtain(attachment, self.card)?;
        }
    }
}

fn fabric_down(error: ClientError) -> AdminError {
    AdminError::FabricDown(error.to_string())
}

impl Transit for HubAllocator<'_> {
    fn is_on_its_way(&self, route: Route, matches: impl Fn(TxContext) -> bool) -> bool {
        self.port.is_on_its_way(self.card, route, matches)
    }
}

impl ResourceAllocator for HubAllocator<'_> {
    fn take(&mut self, resource: Resource, amount: u64) -> Result<(), AdminError> {
        // Credit was granted under the card's own limit, and a rule may have lowered it.
        let (card, has_limit) = (self.card, self.port.injector.has_limit(self.id(), resource));
        self.acquire(|attachment, claims| {
            let credit = attachment.telemetry.credit(card, resource);
            let is_taken = (!has_limit || claims.granted.contains(&resource))
                && credit.fetch_update(Relaxed, Relaxed, |credit| credit.checked_sub(amount)).is_ok();
            is_taken.then_some(()).ok_or(Want::Amount(resource, amount))
        })
    }

    fn give_back(&mut self, resource: Resource, amount: u64) {
        self.port.attachment.telemetry.credit(self.card, resource).fetch_add(amount, Relaxed);
    }

    fn claim_qp(&mut self) -> Result<QpNumber, AdminError> {
        let port = self.port.id.index;
        self.acquire(|_, claims| claims.claimed_qp.take().ok_or(Want::Qp(port)))
    }

    fn release_qp(&mut self, qp: QpNumber) {
        match &mut self.deferred {
            Some(claims) => claims.released_qps.push(qp),
            None => Claims { released_qps: vec![qp], ..Claims::default() }
                .settle(&self.port.attachment, self.card),
        }
    }

    fn claim_key(&mut self) -> Result<Key, AdminError> {
        self.acquire(|attachment, _| {
            let keys = &mut locked(&attachment.keys);
            if keys.len() > KEY_QUARANTINE { keys.pop_front() } else { None }.ok_or(Want::Keys)
        })
    }

    fn release_key(&mut self, key: Key) {
        locked(&self.port.attachment.keys).push_back(key);
    }

    fn card_exists(&self, card: Gid) -> bool {
        self.port.routes.card(card).is_some_and(|card| self.port.injector.are_in_one_zone([self.id(), card]))
    }

    fn admin_fault(&mut self, opcode: Opcode) -> AdminFault {
        self.port.injector.admin_fault(self.id(), opcode)
    }
}
