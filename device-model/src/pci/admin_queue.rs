//! Fetches admin commands, checks their framing, and writes their completions.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::commands::Command;
use super::events::Producer;
use super::{Bus, PciDevice, audit};
use crate::abi::admin::{
    AQ_ENTRY_SIZE, AQ_ENTRY_V2_SIZE, AcqEntry, AdminApi, AdminStatus, AqCommonDesc, CHECKSUM_OFFSET, Opcode,
};
use crate::abi::{admin, regs};
use crate::error::{AdminError, Errno, Violation};
use crate::platform::{
    Address, AdminFault, CardEvent, DRIVERS_ADMIN_TIMEOUT, Memory, Mishap, Observer, ResourceAllocator,
    shared_bytes,
};

struct SubmissionQueue {
    base: u64,
    depth: u16,
    entry_size: usize,
    fetched: u16,
    producer_index: u16,
    /// What the fault rules do to the next command, once they have been asked.
    fault: Option<PendingFault>,
}

#[derive(Clone, Copy)]
struct PendingFault {
    runs_at: Duration,
    fault: AdminFault,
}

#[derive(Default)]
pub(super) struct AdminQueue {
    commands: Option<SubmissionQueue>,
    completions: Option<Producer>,
    /// A fault rule holds each of these back until its time.
    late_completions: Vec<(Duration, AcqEntry)>,
}

impl AdminQueue {
    /// Sets up the admin queue, and returns whether `caps` is valid. An older driver sends short commands
    /// whatever the card announces, so `caps` picks the format.
    pub fn set_commands(&mut self, base: u64, caps: u32, api: AdminApi) -> bool {
        let depth: u16 = regs::AQ_CAPS_AQ_DEPTH.get(caps);
        let entry_size: usize = regs::AQ_CAPS_AQ_ENTRY_SIZE.get(caps);
        let known =
            entry_size == AQ_ENTRY_SIZE || entry_size == AQ_ENTRY_V2_SIZE && api >= AdminApi::LongCommands;
        self.commands = (known && depth.is_power_of_two()).then_some(SubmissionQueue {
            base,
            depth,
            entry_size,
            fetched: 0,
            producer_index: 0,
            fault: None,
        });
        self.commands.is_some()
    }

    pub fn set_completions(&mut self, ring: Option<Producer>) -> bool {
        self.completions = ring;
        self.completions.is_some()
    }

    pub fn write_doorbell(&mut self, count: u16) -> Result<(), Violation> {
        let ring =
            self.commands.as_mut().filter(|_| self.completions.is_some()).ok_or(Violation::NoAdminQueue)?;
        let posted = count.wrapping_sub(ring.fetched);
        if posted > ring.depth {
            return Err(Violation::AdminDoorbell { posted, room: ring.depth });
        }
        ring.producer_index = count;
        Ok(())
    }
}

impl PciDevice {
    /// Executes the next admin command, and returns whether there was one. It takes only one at a time,
    /// because a long page list takes long to read.
    pub fn run_command(&mut self, bus: &impl Bus, allocator: &mut impl ResourceAllocator) -> bool {
        if self.is_silent(bus) {
            return false;
        }
        if let Some(index) = self.admin.late_completions.iter().position(|&(due, _)| due <= bus.now()) {
            let (_, completion) = self.admin.late_completions.remove(index);
            self.complete_command(bus, completion, false);
            return true;
        }
        let Some(ring) = self.admin.commands.as_mut().filter(|ring| ring.fetched != ring.producer_index)
        else {
            return false;
        };
        let slot =
            Address::host(ring.base).plus(u64::from(ring.fetched % ring.depth) * ring.entry_size as u64);
        let phase = ring.fetched & ring.depth == 0;
        let entry = &mut [0; AQ_ENTRY_V2_SIZE][..ring.entry_size];
        let read = bus.memory().read(slot, shared_bytes(entry));
        let (header, _) = AqCommonDesc::read_from_prefix(entry).expect("an entry has a header");
        let opcode = Opcode::from_repr(header.opcode);
        let PendingFault { runs_at, fault } = *ring.fault.get_or_insert_with(|| {
            let fault = opcode.map(|it| allocator.admin_fault(it)).unwrap_or_default();
            PendingFault { runs_at: bus.now() + fault.stall, fault }
        });
        let injected = fault.fail;
        // Under an emulated CPU, half the time-out may be enough for the driver to give up.
        self.audit.is_excused |= injected.is_some() && opcode.is_some_and(audit::destroys)
            || fault.completion.is_some()
            || fault.stall >= bus.admin_timeout().unwrap_or(DRIVERS_ADMIN_TIMEOUT) / 2;
        if bus.now() < runs_at {
            return false;
        }
        ring.fetched = ring.fetched.wrapping_add(1);
        ring.fault = None;
        if read.is_err() {
            bus.observer().warn(Violation::Unmapped { what: "the admin queue", address: ring.base });
            return true;
        }

        let mut completion =
            AcqEntry { command: header.command_id & AqCommonDesc::COMMAND_ID, ..Default::default() };
        let outcome = parse_entry(entry, header, phase).and_then(|command| {
            let result = match injected {
                Some(errno) => Err(AdminError::Injected(errno)),
                None => self.execute(bus, allocator, &command),
            };
            self.audit_command(bus, &command, result.as_ref().ok());
            bus.observer()
                .note(|| CardEvent::Command { opcode: command.opcode, has_failed: result.is_err() });
            result.map_err(|error| Violation::Refused(command.opcode, error))
        });
        match outcome {
            Ok(response) => completion.response_specific_data = response.0,
            Err(violation) => {
                completion.status = status_of(&violation) as u8;
                bus.observer().warn(classify(violation, self.audit.is_excused));
            }
        }
        match fault.completion {
            Some(Mishap::Lost) => {}
            Some(Mishap::Late(delay)) => self.admin.late_completions.push((bus.now() + delay, completion)),
            Some(Mishap::Repeated) => (0..2).for_each(|_| self.complete_command(bus, completion, false)),
            mishap @ (Some(Mishap::Malformed) | None) => {
                self.complete_command(bus, completion, mishap.is_some())
            }
        }
        true
    }

    fn complete_command(&mut self, bus: &impl Bus, mut completion: AcqEntry, is_malformed: bool) {
        let Some(ring) = &mut self.admin.completions else { return };
        completion.flags = ring.phase().into();
        if self.api >= AdminApi::CheckedCompletions {
            completion.checksum = admin::checksum(completion.as_bytes());
        }
        if is_malformed {
            completion.command ^= AqCommonDesc::COMMAND_ID;
        }
        ring.push(bus, "the admin completion queue", completion.as_mut_bytes(), 0);
        self.registers.interrupt(bus, ring.vector);
    }
}

fn parse_entry(entry: &[u8], header: AqCommonDesc, phase: bool) -> Result<Command<'_>, Violation> {
    if (header.flags & AqCommonDesc::PHASE != 0) != phase {
        return Err(Violation::StaleCommand);
    }
    let given = u16::from_le_bytes([entry[CHECKSUM_OFFSET], entry[CHECKSUM_OFFSET + 1]]);
    let computed = admin::checksum(entry);
    if entry.len() == AQ_ENTRY_V2_SIZE && given != computed {
        return Err(Violation::Checksum { given, computed });
    }
    let opcode = Opcode::from_repr(header.opcode).ok_or(Violation::UnknownOpcode(header.opcode))?;
    Ok(Command { opcode, flags: header.flags, payload: &entry[admin::payload_offset(entry.len())..] })
}

fn status_of(violation: &Violation) -> AdminStatus {
    match violation {
        Violation::Refused(_, AdminError::Exhausted(_) | AdminError::Injected(Errno::ENOMEM)) => {
            AdminStatus::ResourceAllocationFailure
        }
        Violation::Refused(_, AdminError::Unsupported(_) | AdminError::Injected(Errno::EOPNOTSUPP)) => {
            AdminStatus::UnsupportedOpcode
        }
        Violation::Refused(_, AdminError::InUse(_)) => AdminStatus::ResourceBusy,
        Violation::Refused(_, AdminError::FabricDown(_)) => AdminStatus::UnknownError,
        Violation::Refused(..) => AdminStatus::IllegalParameter,
        Violation::UnknownOpcode(_) => AdminStatus::BadOpcode,
        _ => AdminStatus::MalformedRequest,
    }
}

/// Separates the driver's own violations from errors that a correct driver meets on behalf of its callers.
fn classify(violation: Violation, is_excused: bool) -> Violation {
    use AdminError::*;
    let Violation::Refused(opcode, error) = violation else { return violation };
    let is_passed_on = match error {
        Exhausted(_) | Unsupported(_) | Injected(_) | FabricDown(_) => true,
        UnknownDestination(_) | Transition { .. } | WrongState(_) => true,
        // efa.ko leaves it to the card to check some of a program's arguments, such as `rnr_retry`.
        OutOfRange { .. } | Conflict(_) => {
            matches!(opcode, Opcode::CreateCq | Opcode::CreateQp | Opcode::ModifyQp)
        }
        _ => false,
    };
    if is_passed_on || is_excused {
        Violation::PassedOn(opcode, error)
    } else {
        Violation::Refused(opcode, error)
    }
}
