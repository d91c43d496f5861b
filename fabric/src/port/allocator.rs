//! A process's claims on a card that it shares with others.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Gid, Key, QpNumber};
use softefa_device_model::error::AdminError;
use softefa_device_model::platform::{AdminFault, ResourceAllocator, Route, Transit, TxContext};
use softefa_device_model::profile::Resource;

use super::Port;
use crate::control::ClientError;
use crate::control::protocol::{KEY_BLOCK, Reply, Request};
use crate::topology::CardId;

/// Holds the free keys, with the longest unused first.
pub(super) type KeyPool = VecDeque<Key>;

/// A released key is not used again before this many others, so that a stale one fails.
const KEY_QUARANTINE: usize = KEY_BLOCK as usize / 2;

pub struct HubAllocator<'a> {
    pub(super) port: &'a mut Port,
    pub(super) card: usize,
}

impl HubAllocator<'_> {
    fn id(&self) -> CardId {
        self.port.cards[self.card].id
    }

    /// Says whether a rule asks for `RLIMIT_MEMLOCK` to be enforced.
    pub fn enforces_memlock(&mut self) -> bool {
        self.port.injector.enforces_memlock(self.port.cards[self.card].id)
    }

    fn call(&mut self, request: &Request) -> Result<Reply, AdminError> {
        match self.port.client.call(request).map_err(fabric_down)?.0 {
            Reply::Exhausted(resource, shortage) => {
                self.port.telemetry.note_shortage(shortage);
                Err(AdminError::Exhausted(resource))
            }
            reply => Ok(reply),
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
        let credit = self.port.telemetry.card(self.card).credit(resource);
        // Credit was granted under the card's own limit, and a rule may have lowered it.
        if self.port.injector.has_limit(self.id(), resource)
            || credit.fetch_update(Relaxed, Relaxed, |credit| credit.checked_sub(amount)).is_err()
        {
            self.call(&Request::Take { card: self.card, resource, amount })?;
        }
        Ok(())
    }

    fn give_back(&mut self, resource: Resource, amount: u64) {
        self.port.telemetry.card(self.card).credit(resource).fetch_add(amount, Relaxed);
    }

    fn claim_qp(&mut self) -> Result<QpNumber, AdminError> {
        match self.call(&Request::ClaimQp { card: self.card })? {
            Reply::Qp(qp) => Ok(qp),
            _ => Err(fabric_down(ClientError::Unexpected)),
        }
    }

    fn release_qp(&mut self, qp: QpNumber) {
        // Without a hub there is nobody left to return it to.
        let _ = self.call(&Request::ReleaseQp { card: self.card, qp });
    }

    fn claim_key(&mut self) -> Result<Key, AdminError> {
        if self.port.keys.len() <= KEY_QUARANTINE {
            let Reply::Keys { first } = self.call(&Request::LeaseKeys)? else {
                return Err(fabric_down(ClientError::Unexpected));
            };
            (first.0..first.0 + KEY_BLOCK).rev().for_each(|key| self.port.keys.push_front(Key(key)));
        }
        self.port.keys.pop_front().ok_or(AdminError::Exhausted(Resource::Mr))
    }

    fn release_key(&mut self, key: Key) {
        self.port.keys.push_back(key);
    }

    fn card_exists(&self, card: Gid) -> bool {
        self.port.routes.card(card).is_some_and(|card| self.port.injector.are_in_one_zone([self.id(), card]))
    }

    fn admin_fault(&mut self, opcode: Opcode) -> AdminFault {
        self.port.injector.admin_fault(self.port.cards[self.card].id, opcode)
    }
}
