//! Runs admin commands. None keeps its engine locked while it waits for a fault rule or for the hub.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::card::Card;
use softefa_device_model::error::{AdminError, Errno};
use softefa_device_model::platform::{
    AdminFault, CardEvent, Condition, DRIVERS_ADMIN_TIMEOUT, Observer, Platform, ResourceAllocator,
};
use softefa_fabric::port::{Claims, HubAllocator};
use softefa_fabric::telemetry::DriverCounter;
use softefa_os::tsan;

use super::Engine;
use super::platform::CardPlatform;
use super::table::LockedEngine;
use crate::Error;
use crate::memory::check_headroom;

const SILENCE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A command may be tried several times. A try that fails must leave the card as it was.
pub(crate) trait Command<T>:
    Fn(&mut Card, &CardPlatform, &mut HubAllocator) -> Result<T, AdminError>
{
}

impl<T, F: Fn(&mut Card, &CardPlatform, &mut HubAllocator) -> Result<T, AdminError>> Command<T> for F {}

impl LockedEngine<'_> {
    /// Runs one admin command, and counts it as the driver does.
    pub fn command<T>(&mut self, card: usize, opcode: Opcode, command: impl Command<T>) -> Result<T, Error> {
        use Opcode::*;
        // These two are checked against what is still outstanding.
        if !matches!(opcode, DeregMr | DestroyAh) && self.port.is_checked() {
            self.with_idle_others(Engine::flush);
        }
        if matches!(opcode, RegMr | CreateAh | AllocPd | AllocUar | CreateCq | CreateQp) {
            check_headroom()?;
        }
        let AdminFault { stall, fail, .. } = self.port.allocator(card).admin_fault(opcode);
        let fail = self.await_card(card, opcode, stall).err().or(fail);
        let result = match fail {
            Some(errno) => Err(AdminError::Injected(errno)),
            None => self.execute(card, command),
        };
        match opcode {
            // The card is done with the buffers that these concern.
            DeregMr | DestroyQp => tsan::after_completion(),
            // A program reads a counter from memory, and no hook sees that.
            CreateEventCounter => tsan::hide_dma(),
            _ => {}
        }
        let has_failed = result.is_err();
        self.platform.for_card(card).observer().note(|| CardEvent::Command { opcode, has_failed });
        let stats = self.stats(card);
        stats.count_driver(DriverCounter::SubmittedCmds);
        stats.count_driver(DriverCounter::CompletedCmds);
        // The kernel finds an object busy before it sends any command.
        if result.as_ref().is_err_and(|error| !matches!(error, AdminError::InUse(_))) {
            stats.count_driver(DriverCounter::CmdsErr);
        }
        Ok(result?)
    }

    /// Waits for a card that is slow or silent, for as long as efa.ko would.
    fn await_card(&mut self, card: usize, opcode: Opcode, stall: Duration) -> Result<(), Errno> {
        let (process, rules) = (self.platform.process.clone(), self.port.card_rules(card));
        // This is the first command for a device that has just been opened.
        let is_gone = opcode == Opcode::AllocUar && rules.condition() == Condition::Removed;
        if is_gone || process.abandoned_cards.load(Relaxed) & 1 << card != 0 {
            return Err(Errno::ENODEV);
        }
        if stall.is_zero() && rules.condition() == Condition::Working {
            return Ok(());
        }
        let (started, timeout) = (Instant::now(), rules.admin_timeout().unwrap_or(DRIVERS_ADMIN_TIMEOUT));
        process.set_stalled_command(Some(opcode));
        self.unlocked(|| std::thread::sleep(stall.min(timeout)));
        while self.port.card_rules(card).condition() != Condition::Working && started.elapsed() < timeout {
            self.unlocked(|| std::thread::sleep(SILENCE_POLL_INTERVAL));
        }
        process.set_stalled_command(None);
        if stall < timeout && rules.condition() == Condition::Working {
            return Ok(());
        }
        process.abandoned_cards.fetch_or(1 << card, Relaxed);
        Err(Errno::ETIME)
    }

    fn execute<T>(&mut self, card: usize, command: impl Command<T>) -> Result<T, AdminError> {
        let (attachment, mut claims) = (self.port.attachment(), Claims::default());
        let result = loop {
            let Engine { port, cards, platform, .. } = &mut **self;
            let allocator = &mut port.deferring_allocator(card, &mut claims);
            let result = command(&mut cards[card], &platform.for_card(card), allocator);
            if !claims.is_wanting() {
                break result;
            }
            if let Err(refusal) = self.unlocked(|| claims.obtain(&attachment, card)) {
                break Err(refusal);
            }
        };
        if claims.are_open() {
            self.unlocked(|| claims.settle(&attachment, card));
        }
        result
    }
}
