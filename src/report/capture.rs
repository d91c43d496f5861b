//! `--capture`: turns the records that processes have spooled into pcapng, in the order of time.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use az::Az;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use softefa_fabric::telemetry::capture::{Framing, Record};
use zerocopy::{FromZeros, IntoBytes};

use super::output::OutputFile;

pub const DISSECTOR: &str = include_str!("../../packaging/softefa.lua");

pub struct Capture {
    output: OutputFile,
    spool: File,
}

impl Capture {
    pub fn prepare(path: &Path) -> Result<Self> {
        let output = OutputFile::prepare(path, "--capture")?;
        // Where the user has room for the capture, there is room for this.
        let beside = path.canonicalize().ok().filter(|path| path.is_file());
        let spool = beside
            .and_then(|path| tempfile::tempfile_in(path.parent()?).ok())
            .map_or_else(tempfile::tempfile, Ok);
        let spool = spool.context("cannot make a temporary file for --capture")?;
        rustix::fs::fcntl_setfl(&spool, rustix::fs::OFlags::APPEND)?;
        Ok(Self { output, spool })
    }

    pub fn spool(&self) -> BorrowedFd<'_> {
        self.spool.as_fd()
    }

    /// Writes the capture, and returns how many of the `sent` packets it holds.
    pub fn finish(self, sent: u64) -> Result<u64> {
        let Self { output, mut spool } = self;
        spool.rewind()?;
        let mut reader = BufReader::new(&spool);
        let mut record = Record::new_zeroed();
        let (mut order, mut packets) = (Vec::new(), 0);
        while reader.read_exact(record.as_mut_bytes()).is_ok() {
            packets += u64::from(!record.is_ack());
            order.push(IndexEntry { time: record.time, offset: (order.len() * size_of::<Record>()) as u64 });
        }
        order.sort_unstable();
        output.write(|file| write(file, &spool, &order, sent.saturating_sub(packets)))?;
        Ok(packets)
    }
}

/// Locates a record in the spool. Entries sort by time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    time: u64,
    offset: u64,
}

fn write(file: impl Write, spool: &File, order: &[IndexEntry], dropped: u64) -> Result<()> {
    /// `if_tsresol` is a negative power of ten.
    const NANOSECONDS: u8 = 9;
    let mut writer = PcapNgWriter::new(file)?;
    let mut record = Record::new_zeroed();
    writer.write_pcapng_block(InterfaceDescriptionBlock {
        linktype: DataLink::USER0,
        snaplen: size_of::<Record>().az(),
        options: vec![
            InterfaceDescriptionOption::IfName("softefa".into()),
            InterfaceDescriptionOption::IfTsResol(NANOSECONDS),
        ],
    })?;
    for &IndexEntry { time, offset } in order {
        spool.read_exact_at(record.as_mut_bytes(), offset)?;
        writer.write_pcapng_block(EnhancedPacketBlock {
            interface_id: 0,
            timestamp: Duration::from_nanos(time),
            original_len: record.framing.payload_length.saturating_add(size_of::<Framing>().az()),
            data: record.frame().into(),
            options: Vec::new(),
        })?;
    }
    let options = vec![InterfaceStatisticsOption::IsbIfDrop(dropped)];
    writer.write_pcapng_block(InterfaceStatisticsBlock {
        interface_id: 0,
        timestamp: record.time,
        options,
    })?;
    Ok(())
}
