//! A guest's writes to the BARs, and its admin commands. Each command gets its completion, and a reset
//! gives back all that the card took and ends its DMA.

mod arguments;

use std::time::Duration;

use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::{
    AQ_ENTRY_SIZE, AQ_ENTRY_V2_SIZE, AcqEntry, AdminApi, AdminStatus, AqCommonDesc, Opcode,
};
use softefa_device_model::abi::io::CqDoorbell;
use softefa_device_model::abi::regs::{self, Register};
use softefa_device_model::abi::{Counter, admin};
use softefa_device_model::error::Errno;
use softefa_device_model::objects::arbitrary::{CQ_DOORBELL, RECEIVE_DOORBELL, SEND_DOORBELL};
use softefa_device_model::pci::{Bus, PciDevice, VECTORS};
use softefa_device_model::platform::{AdminFault, Memory, Observer, Platform};
use softefa_device_model::profile::Profile;
use zerocopy::{FromBytes, IntoBytes};

use self::arguments::Objects;
use crate::bench::{self, Cable, Machine, Supply};
use crate::input::Input;
use crate::reports;

// The bench has one memory for the host and the BARs, so these lie where no doorbell is rung.
const COMMANDS: u32 = 0xc000;
const COMPLETIONS: u32 = 0xc400;
const AENQ: u32 = 0xc800;
const MMIO_RESPONSE: u32 = 0xcc00;
const DEPTH: u16 = 8;
const ACQ_ENTRY_SIZE: u64 = size_of::<AcqEntry>() as u64;
/// A list that spans two chunks takes half as many, and a long time.
const MAX_TRANSFERS: usize = 2000;

impl Bus for Machine {
    fn memory(&self) -> &impl Memory {
        self
    }

    fn now(&self) -> Duration {
        Platform::now(self)
    }

    fn observer(&self) -> impl Observer {
        self
    }

    fn signal(&self, vector: u8) {
        assert!(u16::from(vector) < VECTORS, "there is no vector {vector}");
    }

    fn total(&self, counter: Counter) -> u64 {
        self.counter(counter)
    }
}

struct Guest {
    function: PciDevice,
    machine: Machine,
    supply: Supply,
    cable: Cable,
    api: AdminApi,
    entry_size: usize,
    submitted: u16,
    objects: Objects,
    /// No stray write has moved the admin queues.
    is_in_step: bool,
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let mut guest = Guest::new(input);
    guest.probe(input);
    while !input.is_empty() && guest.machine.transfers.borrow().len() < MAX_TRANSFERS {
        match input.below(32) {
            ..24 => {
                let opcode = Opcode::from_repr(input.below(30).az()).unwrap_or(Opcode::RegMr);
                guest.command(opcode, input);
            }
            24..27 => guest.write_any_doorbell(input),
            27..29 => guest.write_any_register(input),
            29 => guest.machine.clock.set(guest.machine.clock.get() + Duration::from_secs(1)),
            30 => {
                let fail =
                    input.pick(&[None, Some(Errno::ENOMEM), Some(Errno::EINVAL), Some(Errno::EOPNOTSUPP)]);
                guest.supply.admin_fault =
                    AdminFault { stall: Duration::from_micros(input.pick(&[0, 1])), fail, completion: None };
            }
            _ => guest.probe(input),
        }
        guest.step();
    }

    guest.write(Register::DevCtl, regs::DEV_CTL_DEV_RESET);
    assert!(guest.supply.taken.values().all(|&amount| amount == 0), "kept {:?}", guest.supply.taken);
    guest.machine.transfers.take();
    guest.step();
    assert_eq!(guest.machine.transfers.take(), []);
}

impl Guest {
    fn new(input: &mut Input) -> Self {
        let (api, entry_size) = input.pick(&[
            (AdminApi::LongCommands, AQ_ENTRY_V2_SIZE),
            (AdminApi::LongCommands, AQ_ENTRY_SIZE),
            (AdminApi::CheckedCompletions, AQ_ENTRY_SIZE),
            (AdminApi::Plain, AQ_ENTRY_SIZE),
        ]);
        let profile =
            Profile { max_qp: 4, max_cq: 4, max_pd: 4, max_ah: 4, max_llq_size: 4096, ..Profile::default() };
        let mut function = PciDevice::new(bench::gid(1), 1, profile, api);
        if input.any() {
            function.enable_checks();
        }
        let surplus = if input.one_in(32) { arguments::PAGES_OF_TWO_CHUNKS } else { input.pick(&[1500, 0]) };
        Self {
            function,
            machine: Machine::with_ram(),
            supply: Supply { surplus, ..Supply::default() },
            cable: Cable::default(),
            api,
            entry_size,
            submitted: 0,
            objects: Objects::default(),
            is_in_step: false,
        }
    }

    fn write(&mut self, register: Register, value: u32) {
        self.function.write_register(&self.machine, &mut self.supply, register as u64, value);
    }

    /// Resets the card, and mostly goes on to make one object of each kind.
    fn probe(&mut self, input: &mut Input) {
        let aq_caps = regs::AQ_CAPS_AQ_DEPTH.with(DEPTH)
            | regs::AQ_CAPS_AQ_ENTRY_SIZE.with(self.entry_size.az::<u16>());
        let acq_caps = regs::ACQ_CAPS_ACQ_DEPTH.with(DEPTH)
            | regs::ACQ_CAPS_ACQ_ENTRY_SIZE.with(size_of::<AcqEntry>().az::<u8>());
        for (register, value) in [
            (Register::DevCtl, regs::DEV_CTL_DEV_RESET),
            (Register::DevCtl, 0),
            (Register::MmioRespLo, MMIO_RESPONSE),
            (Register::AqBaseLo, COMMANDS),
            (Register::AqCaps, aq_caps),
            (Register::AcqBaseLo, COMPLETIONS),
            (Register::AcqCaps, acq_caps),
            (Register::AenqBaseLo, AENQ),
            (Register::AenqCaps, acq_caps),
        ] {
            self.write(register, value);
        }
        (self.submitted, self.objects, self.is_in_step) = (0, Objects::default(), true);
        self.supply.admin_fault = AdminFault::default();

        use Opcode::*;
        let set_up = [
            AllocUar,
            AllocPd,
            CreateEq,
            CreateCq,
            CreateAh,
            RegMr,
            CreateEventCounter,
            CreateQp,
            ModifyQp,
            ModifyQp,
            ModifyQp,
        ];
        for &opcode in &set_up[..input.pick(&[set_up.len(), set_up.len() - 3, 2, 0])] {
            assert_eq!(self.command(opcode, &mut Input::new(&[])), Some(AdminStatus::Success), "{opcode}");
        }
    }

    fn command(&mut self, opcode: Opcode, input: &mut Input) -> Option<AdminStatus> {
        let (flags, arguments) = self.objects.arguments(opcode, &self.machine, input);
        let (slot, phase) = (u64::from(self.submitted % DEPTH), u8::from(self.submitted & DEPTH == 0));
        let header = AqCommonDesc { command_id: self.submitted, opcode: opcode as u8, flags: flags | phase };
        let entry = &mut [0; AQ_ENTRY_V2_SIZE][..self.entry_size];
        header.write_to_prefix(entry).unwrap();
        arguments.write_to_prefix(&mut entry[admin::payload_offset(self.entry_size)..]).unwrap();
        input.damage(&mut entry[2..]);
        if self.entry_size == AQ_ENTRY_V2_SIZE {
            input
                .number(&[admin::checksum(entry)])
                .write_to_prefix(&mut entry[admin::CHECKSUM_OFFSET..])
                .unwrap();
        }
        self.machine.put(u64::from(COMMANDS) + slot * self.entry_size as u64, entry);
        self.submitted += 1;
        self.write(Register::AqProdDb, self.submitted.into());
        self.run_commands();
        if !self.is_in_step {
            return None;
        }

        let at = u64::from(COMPLETIONS) + slot * ACQ_ENTRY_SIZE;
        let completion = AcqEntry::read_from_bytes(&self.machine.get(at..at + ACQ_ENTRY_SIZE)).unwrap();
        assert_eq!(
            (completion.command, completion.flags),
            (header.command_id & AqCommonDesc::COMMAND_ID, phase)
        );
        let checksum = if self.api == AdminApi::Plain { 0 } else { admin::checksum(completion.as_bytes()) };
        assert_eq!({ completion.checksum }, checksum);
        let status = AdminStatus::from_repr(completion.status).unwrap();
        if status == AdminStatus::Success {
            self.objects.remember(opcode, completion.response_specific_data[0].wrapping_as());
        }
        Some(status)
    }

    fn run_commands(&mut self) {
        // The first round begins a stall, and the second comes after it.
        for _ in 0..2 {
            for _ in 0..DEPTH {
                self.function.run_command(&self.machine, &mut self.supply);
            }
            self.machine.clock.set(self.machine.clock.get() + self.supply.admin_fault.stall);
        }
    }

    fn write_any_register(&mut self, input: &mut Input) {
        let register = 4 * input.below(Register::EqDb as usize / 4 + 1) as u64;
        let offset = input.number(&[register]);
        let value =
            input.number(&[0, 1, 0x40_0002, 0x80_0002, 0x2040_0002, regs::EQ_DB_ARM, COMMANDS, u32::MAX]);
        let before = self.function.read_register(&self.machine, offset);
        self.function.write_register(&self.machine, &mut self.supply, offset, value);
        if offset <= Register::Caps as u64 {
            assert_eq!(self.function.read_register(&self.machine, offset), before, "it is read-only");
        }
        let admin_queues = Register::AqBaseLo as u64..=Register::AqProdDb as u64;
        self.is_in_step &= !admin_queues.contains(&offset) && offset != Register::DevCtl as u64;
        self.run_commands();
    }

    fn write_any_doorbell(&mut self, input: &mut Input) {
        let trapped = self.function.bars().shared_doorbell_bytes();
        let [send, receive, cq] = [SEND_DOORBELL, RECEIVE_DOORBELL, CQ_DOORBELL].map(u64::from);
        let offset = input.number(&[send, receive, 4096 + send, trapped + cq, trapped + 4096 + cq]);
        self.function.write_doorbell(&self.machine, offset, input.number(&[1, 2, CqDoorbell::ARM]));
        if input.any() {
            self.write(Register::EqDb, regs::EQ_DB_ARM);
        }
    }

    fn step(&mut self) {
        self.function.step(&self.machine, &mut self.cable);
        reports::check(&self.machine);
    }
}
