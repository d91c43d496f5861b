//! Brings the card up, and sends it admin commands.

use anyhow::{Context, Result, ensure};
use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::{
    AQ_ENTRY_SIZE, AQ_ENTRY_V2_SIZE, AcqEntry, AdminApi, AdminStatus, AqCommonDesc, CHECKSUM_OFFSET, Feature,
    FeatureCmd, MmioReadResp, Opcode, REGISTER_BAR, ResponseData,
};
use softefa_device_model::abi::regs::Register;
use softefa_device_model::abi::{admin, regs};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Platform;

/// The admin queues are short, so that the phase bit soon turns.
pub const DEPTH: u16 = 8;
pub const ADMIN_VECTOR: u8 = 0;

// These are from `linux/pci_regs.h`.
const PCI_COMMAND: u64 = 0x04;
const PCI_COMMAND_MEMORY: u16 = 0x2;
const PCI_COMMAND_MASTER: u16 = 0x4;

pub struct Driver<'a> {
    pub platform: &'a Platform,
    /// This is the minor version of the admin API.
    pub api: u32,
    pub aenq: u64,
    mmio_response: u64,
    reads: u16,
    commands: u64,
    completions: u64,
    submitted: u16,
}

impl<'a> Driver<'a> {
    /// Resets the card, and so ends whatever an earlier driver made.
    pub fn start(platform: &'a Platform) -> Result<Self> {
        let enabled = PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER;
        platform.function.write(VFIO_PCI_CONFIG_REGION_INDEX, PCI_COMMAND, enabled.as_bytes());
        platform.function.write(REGISTER_BAR, Register::DevCtl as u64, regs::DEV_CTL_DEV_RESET.as_bytes());
        platform.free_all_pages();
        let [mmio_response, commands, completions, aenq] = std::array::from_fn(|_| platform.page());
        let mut driver =
            Self { platform, api: 0, aenq, mmio_response, reads: 0, commands, completions, submitted: 0 };

        // The reset has made the card forget where it answers.
        driver.write_address([Register::MmioRespLo, Register::MmioRespHi], mmio_response);
        ensure!(
            driver.read(Register::DevSts)? & regs::DEV_STS_RESET_IN_PROGRESS != 0,
            "the reset did not begin"
        );
        driver.write(Register::DevCtl, 0);
        ensure!(driver.read(Register::DevSts)? == regs::DEV_STS_READY, "the reset did not end");
        driver.api = regs::VERSION_MINOR_VERSION.get(driver.read(Register::Version)?);

        let acq_caps = regs::ACQ_CAPS_ACQ_MSIX_VECTOR.with(ADMIN_VECTOR)
            | regs::ACQ_CAPS_ACQ_ENTRY_SIZE.with(size_of::<AcqEntry>().az::<u8>())
            | regs::ACQ_CAPS_ACQ_DEPTH.with(DEPTH);
        let aq_caps = regs::AQ_CAPS_AQ_ENTRY_SIZE.with(driver.command_size().az::<u16>())
            | regs::AQ_CAPS_AQ_DEPTH.with(DEPTH);
        driver.write_address([Register::AqBaseLo, Register::AqBaseHi], commands);
        driver.write(Register::AqCaps, aq_caps);
        driver.write_address([Register::AcqBaseLo, Register::AcqBaseHi], completions);
        driver.write(Register::AcqCaps, acq_caps);
        driver.write_address([Register::AenqBaseLo, Register::AenqBaseHi], aenq);
        driver.write(Register::AenqCaps, acq_caps);
        Ok(driver)
    }

    pub fn write(&self, register: Register, value: u32) {
        self.platform.function.write(REGISTER_BAR, register as u64, value.as_bytes());
    }

    fn write_address(&self, [low, high]: [Register; 2], address: u64) {
        self.write(low, address.wrapping_as());
        self.write(high, (address >> u32::BITS).az());
    }

    /// Asks for the value of a register, which the card writes by DMA.
    pub fn read(&mut self, register: Register) -> Result<u32> {
        self.reads += 1;
        let request =
            regs::MMIO_REG_READ_REG_OFF.with(register as u16) | regs::MMIO_REG_READ_REQ_ID.with(self.reads);
        self.write(Register::MmioRegRead, request);
        let is_ours = |response: MmioReadResp| { response.req_id } == self.reads;
        Ok(self.platform.await_entry("register's value", self.mmio_response, is_ours)?.reg_val)
    }

    fn command_size(&self) -> usize {
        if self.api >= AdminApi::LongCommands as u32 { AQ_ENTRY_V2_SIZE } else { AQ_ENTRY_SIZE }
    }

    fn phase(&self) -> u8 {
        (self.submitted & DEPTH == 0).into()
    }

    /// Builds the next entry of the admin queue.
    pub fn frame(&self, opcode: u8, flags: u8, arguments: &[u8]) -> Vec<u8> {
        let mut entry = vec![0; self.command_size()];
        let header = AqCommonDesc {
            command_id: self.submitted & AqCommonDesc::COMMAND_ID,
            opcode,
            flags: flags | self.phase(),
        };
        entry[..size_of::<AqCommonDesc>()].copy_from_slice(header.as_bytes());
        entry[admin::payload_offset(self.command_size())..][..arguments.len()].copy_from_slice(arguments);
        if entry.len() == AQ_ENTRY_V2_SIZE {
            let checksum = admin::checksum(&entry);
            entry[CHECKSUM_OFFSET..][..2].copy_from_slice(checksum.as_bytes());
        }
        entry
    }

    pub fn submit(&mut self, entry: &[u8]) -> Result<(AdminStatus, ResponseData)> {
        let slot = u64::from(self.submitted % DEPTH);
        let id = self.submitted & AqCommonDesc::COMMAND_ID;
        let phase = self.phase();
        self.platform.store(self.commands + slot * entry.len() as u64, entry);
        self.submitted = self.submitted.wrapping_add(1);
        self.write(Register::AqProdDb, self.submitted.into());

        self.platform.await_interrupt(ADMIN_VECTOR)?;
        let at = self.completions + slot * size_of::<AcqEntry>() as u64;
        let completion = self
            .platform
            .await_entry("admin completion", at, |it: AcqEntry| it.flags & AcqEntry::PHASE == phase)?;
        ensure!({ completion.command } == id, "the completion is for another command");
        let is_checked = self.api >= AdminApi::CheckedCompletions as u32;
        let checksum = if is_checked { admin::checksum(completion.as_bytes()) } else { 0 };
        ensure!({ completion.checksum } == checksum, "the completion's checksum is wrong");
        Ok((
            AdminStatus::from_repr(completion.status).context("unknown status")?,
            completion.response_specific_data,
        ))
    }

    /// Runs a command that may fail.
    pub fn attempt(
        &mut self,
        opcode: Opcode,
        flags: u8,
        arguments: impl IntoBytes + Immutable,
    ) -> Result<(AdminStatus, ResponseData)> {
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
        self.command(Opcode::GetFeature, FeatureCmd { feature_id: feature as u8, ..Default::default() })
    }
}
