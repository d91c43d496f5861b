//! Fetches admin commands, checks their framing, and writes their completions.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::commands::Command;
use super::events::Producer;
use super::{Bus, PciDevice};
use crate::abi::admin;
use crate::abi::admin::{
    AdminApi, AdminStatus, CHECKSUM_AT, CommandHead, Completion, LONG_COMMAND, Opcode, SHORT_COMMAND,
};
use crate::error::{AdminError, Errno, Violation};
use crate::platform::{Address, Memory, Observer, ResourceAllocator, shared_bytes};

struct Commands {
    base: u64,
    depth: u16,
    entry_size: usize,
    fetched: u16,
    rung: u16,
    /// For the next command: when it may run, and how it must fail.
    held: Option<(Duration, Option<Errno>)>,
}

#[derive(Default)]
pub(super) struct AdminQueue {
    commands: Option<Commands>,
    completions: Option<Producer>,
}

impl AdminQueue {
    /// An older driver sends short commands whatever the card announces, so `caps` picks the format.
    pub fn set_commands(&mut self, base: u64, caps: u32, api: AdminApi) -> bool {
        let (depth, entry_size) = (caps as u16, caps as usize >> 16);
        let known =
            entry_size == SHORT_COMMAND || entry_size == LONG_COMMAND && api >= AdminApi::LongCommands;
        self.commands = (known && depth.is_power_of_two()).then_some(Commands {
            base,
            depth,
            entry_size,
            fetched: 0,
            rung: 0,
            held: None,
        });
        self.commands.is_some()
    }

    pub fn set_completions(&mut self, ring: Option<Producer>) -> bool {
        self.completions = ring;
        self.completions.is_some()
    }

    pub fn ring(&mut self, count: u16) -> Result<(), Violation> {
        let ring =
            self.commands.as_mut().filter(|_| self.completions.is_some()).ok_or(Violation::NoAdminQueue)?;
        let posted = count.wrapping_sub(ring.fetched);
        if posted > ring.depth {
            return Err(Violation::AdminDoorbell { posted, room: ring.depth });
        }
        ring.rung = count;
        Ok(())
    }
}

impl PciDevice {
    /// Carries out the next admin command, and says whether there was one. One at a time, because a
    /// long page list takes long to read.
    pub fn run_command(&mut self, bus: &impl Bus, allocator: &mut impl ResourceAllocator) -> bool {
        let Some(ring) = self.admin.commands.as_mut().filter(|ring| ring.fetched != ring.rung) else {
            return false;
        };
        let slot =
            Address::host(ring.base).plus(u64::from(ring.fetched % ring.depth) * ring.entry_size as u64);
        let phase = ring.fetched & ring.depth == 0;
        let entry = &mut [0; LONG_COMMAND][..ring.entry_size];
        let read = bus.memory().read(slot, shared_bytes(entry));
        let (head, _) = CommandHead::read_from_prefix(entry).expect("an entry has a head");
        let (runs_at, injected) = *ring.held.get_or_insert_with(|| {
            let admin_fault =
                Opcode::from_repr(head.opcode).map(|it| allocator.admin_fault(it)).unwrap_or_default();
            (bus.now() + admin_fault.stall, admin_fault.fail)
        });
        if bus.now() < runs_at {
            return false;
        }
        (ring.fetched, ring.held) = (ring.fetched.wrapping_add(1), None);
        if read.is_err() {
            bus.observer().warn(Violation::Unmapped { what: "the admin queue", address: ring.base });
            return true;
        }

        let mut completion = Completion { id: head.id & CommandHead::ID, ..Default::default() };
        let outcome = unframe(entry, head, phase).and_then(|command| {
            injected
                .map_or_else(
                    || self.execute(bus, allocator, &command),
                    |errno| Err(AdminError::Injected(errno)),
                )
                .map_err(|refusal| Violation::Refused(command.opcode, refusal))
        });
        match outcome {
            Ok(response) => completion.response = response.0,
            Err(violation) => {
                completion.status = status_of(&violation) as u8;
                bus.observer().warn(classify(violation));
            }
        }
        if let Some(ring) = &mut self.admin.completions {
            completion.phase = ring.phase().into();
            if self.api >= AdminApi::CheckedCompletions {
                completion.checksum = admin::checksum(completion.as_bytes());
            }
            ring.push(bus, "the admin completion queue", completion.as_mut_bytes(), 0);
            self.registers.interrupt(bus, ring.vector);
        }
        true
    }
}

fn unframe(entry: &[u8], head: CommandHead, phase: bool) -> Result<Command<'_>, Violation> {
    if (head.flags & CommandHead::PHASE != 0) != phase {
        return Err(Violation::StaleCommand);
    }
    let (given, computed) =
        (u16::from_le_bytes([entry[CHECKSUM_AT], entry[CHECKSUM_AT + 1]]), admin::checksum(entry));
    if entry.len() == LONG_COMMAND && given != computed {
        return Err(Violation::Checksum { given, computed });
    }
    let opcode = Opcode::from_repr(head.opcode).ok_or(Violation::UnknownOpcode(head.opcode))?;
    Ok(Command { opcode, flags: head.flags, payload: &entry[admin::payload_at(entry.len())..] })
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

/// A correct driver passes some refusals on from its callers.
fn classify(violation: Violation) -> Violation {
    use AdminError::*;
    match violation {
        Violation::Refused(
            opcode,
            refusal
            @ (Exhausted(_) | Injected(_) | UnknownDestination(_) | Transition { .. } | WrongState(_)),
        ) => Violation::PassedOn(opcode, refusal),
        violation => violation,
    }
}
