//! Brings the card up, and sends it admin commands.

use anyhow::{Context, Result, ensure};
use softefa_device_model::abi::admin;
use softefa_device_model::abi::admin::{
    AdminApi, AdminStatus, CHECKSUM_OFFSET, AqCommonDesc, AcqEntry, Feature, FeatureCmd, AQ_ENTRY_V2_SIZE,
    Opcode, REGISTER_BAR, Register, MmioReadResp, AQ_ENTRY_SIZE,
};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Platform;

/// Short, so that the phase bit soon turns.
pub const DEPTH: u16 = 8;
pub const ADMIN_VECTOR: u8 = 0;
const ENTRY: u32 = size_of::<AcqEntry>() as u32;

pub struct Driver<'a> {
    pub platform: &'a Platform,
    /// The minor version of the admin API.
    pub api: u32,
    pub notifications: u64,
    readings: u64,
    reads: u16,
    commands: u64,
    completions: u64,
    submitted: u16,
}

impl<'a> Driver<'a> {
    /// Resets the card, and so ends whatever an earlier driver made.
    pub fn start(platform: &'a Platform) -> Result<Self> {
        const MEMORY_AND_BUS_MASTER: u16 = 0b110;
        platform.function.write(VFIO_PCI_CONFIG_REGION_INDEX, 4, MEMORY_AND_BUS_MASTER.as_bytes());
        platform.function.write(REGISTER_BAR, Register::DevCtl as u64, regs::DEV_CTL_DEV_RESET.as_bytes());
        platform.free_all_pages();
        let [readings, commands, completions, notifications] = std::array::from_fn(|_| platform.page());
        let mut driver =
            Self { platform, api: 0, notifications, readings, reads: 0, commands, completions, submitted: 0 };

        // The reset has made the card forget where it answers.
        driver.write_address([Register::MmioRespLo, Register::MmioRespHi], readings);
        ensure!(
            driver.read(Register::DevSts)? & regs::DEV_STS_RESET_IN_PROGRESS != 0,
            "the reset did not begin"
        );
        driver.write(Register::DevCtl, 0);
        ensure!(driver.read(Register::DevSts)? == regs::DEV_STS_READY, "the reset did not end");
        driver.api = driver.read(Register::Version)? & 0xff;

        let filled_by_card = u32::from(ADMIN_VECTOR) << 24 | ENTRY << 16 | u32::from(DEPTH);
        driver.write_address([Register::AqBaseLo, Register::AqBaseHi], commands);
        driver.write(Register::AqCaps, (driver.command_size() as u32) << 16 | u32::from(DEPTH));
        driver.write_address([Register::AcqBaseLo, Register::AcqBaseHi], completions);
        driver.write(Register::AcqCaps, filled_by_card);
        driver.write_address([Register::AenqBaseLo, Register::AenqBaseHi], notifications);
        driver.write(Register::AenqCaps, filled_by_card);
        Ok(driver)
    }

    pub fn write(&self, register: Register, value: u32) {
        self.platform.function.write(REGISTER_BAR, register as u64, value.as_bytes());
    }

    fn write_address(&self, [low, high]: [Register; 2], address: u64) {
        self.write(low, address as u32);
        self.write(high, (address >> 32) as u32);
    }

    /// A read is a request, and the answer comes by DMA.
    pub fn read(&mut self, register: Register) -> Result<u32> {
        self.reads += 1;
        self.write(Register::MmioRegRead, (register as u32) << 16 | u32::from(self.reads));
        let is_answer = |reading: MmioReadResp| { reading.sequence } == self.reads;
        Ok(self.platform.await_entry("register's value", self.readings, is_answer)?.value)
    }

    fn command_size(&self) -> usize {
        if self.api >= AdminApi::LongCommands as u32 { AQ_ENTRY_V2_SIZE } else { AQ_ENTRY_SIZE }
    }

    fn phase(&self) -> u8 {
        (self.submitted & DEPTH == 0).into()
    }

    /// The next entry of the admin queue.
    pub fn frame(&self, opcode: u8, flags: u8, arguments: &[u8]) -> Vec<u8> {
        let mut entry = vec![0; self.command_size()];
        let head = AqCommonDesc { id: self.submitted & AqCommonDesc::COMMAND_ID, opcode, flags: flags | self.phase() };
        entry[..size_of::<AqCommonDesc>()].copy_from_slice(head.as_bytes());
        entry[admin::payload_offset(self.command_size())..][..arguments.len()].copy_from_slice(arguments);
        if entry.len() == AQ_ENTRY_V2_SIZE {
            let checksum = admin::checksum(&entry);
            entry[CHECKSUM_OFFSET..][..2].copy_from_slice(checksum.as_bytes());
        }
        entry
    }

    pub fn submit(&mut self, entry: &[u8]) -> Result<(AdminStatus, [u64; 7])> {
        let (slot, id, phase) =
            (u64::from(self.submitted % DEPTH), self.submitted & AqCommonDesc::COMMAND_ID, self.phase());
        self.platform.store(self.commands + slot * entry.len() as u64, entry);
        self.submitted = self.submitted.wrapping_add(1);
        self.write(Register::AqProdDb, self.submitted.into());

        self.platform.await_interrupt(ADMIN_VECTOR)?;
        let at = self.completions + slot * u64::from(ENTRY);
        let completion =
            self.platform.await_entry("admin completion", at, |it: AcqEntry| it.phase & 1 == phase)?;
        ensure!({ completion.id } == id, "the completion is for another command");
        let is_checked = self.api >= AdminApi::CheckedCompletions as u32;
        let checksum = if is_checked { admin::checksum(completion.as_bytes()) } else { 0 };
        ensure!({ completion.checksum } == checksum, "the completion's checksum is wrong");
        Ok((AdminStatus::from_repr(completion.status).context("unknown status")?, completion.response))
    }

    /// For a command that may fail.
    pub fn attempt(
        &mut self,
        opcode: Opcode,
        flags: u8,
        arguments: impl IntoBytes + Immutable,
    ) -> Result<(AdminStatus, [u64; 7])> {
        self.submit(&self.frame(opcode as u8, flags, arguments.as_bytes()))
    }

    pub fn command<T: FromBytes>(
        &mut self,
        opcode: Opcode,
        arguments: impl IntoBytes + Immutable,
    ) -> Result<T> {
        self.command_with(opcode, 0, arguments)
    }

    pub fn command_with<T: FromBytes>(
        &mut self,
        opcode: Opcode,
        flags: u8,
        arguments: impl IntoBytes + Immutable,
    ) -> Result<T> {
        let (status, response) = self.attempt(opcode, flags, arguments)?;
        ensure!(status == AdminStatus::Success, "{opcode} failed with {status:?}");
        Ok(T::read_from_prefix(response.as_bytes()).ok().context("no response is that long")?.0)
    }

    pub fn feature<T: FromBytes>(&mut self, feature: Feature) -> Result<T> {
        self.command(Opcode::GetFeature, FeatureCmd { feature: feature as u8, ..Default::default() })
    }
}
