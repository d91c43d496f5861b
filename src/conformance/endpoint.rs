//! A QP with all that it needs, which is what most questions start from.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, QpState};

use crate::rdma::abi::*;
use crate::rdma::{Cq, Device, Pd, Qp, QpOptions, Region, Target, Work};

pub const QKEY: u32 = 0x5eed;
pub const REGION_SIZE: u32 = 1 << 20;
/// A completion that must come is awaited for this long.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// One that may never come is awaited for this long.
pub const QUIET: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub struct Options {
    pub qp: QpOptions,
    pub receive_cq_depth: u32,
    pub has_events: bool,
    pub rnr_retry: Option<u8>,
    pub state: QpState,
}

impl Default for Options {
    fn default() -> Self {
        let qp = QpOptions { depth: 256, ..QpOptions::default() };
        Self { qp, receive_cq_depth: 256, has_events: false, rnr_retry: None, state: QpState::Rts }
    }
}

impl Options {
    pub fn datagram() -> Self {
        let mut options = Self::default();
        options.qp.is_datagram = true;
        options
    }

    pub fn unsolicited() -> Self {
        let mut options = Self::default();
        options.qp.flags = EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
        options
    }
}

/// What another endpoint must know of one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    pub gid: Gid,
    pub qp: u32,
    pub rkey: u32,
    pub region: u64,
    pub pci_device_id: u32,
    pub device_caps: u32,
}

pub struct Endpoint {
    pub qp: Qp,
    pub send_cq: Cq,
    pub receive_cq: Cq,
    pub region: Region,
    pub pd: Pd,
}

/// Returns the operations that cards with these `device_caps` have.
pub fn operations(device_caps: u32) -> impl Iterator<Item = Work> {
    let all = [
        (Work::Send, 0),
        (Work::Read, EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
        (Work::Write, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
    ];
    all.into_iter().filter(move |(_, needs)| device_caps & needs == *needs).map(|(work, _)| work)
}

pub fn all_rights(device: &Device) -> u32 {
    let right = |work| match work {
        Work::Read => IBV_ACCESS_REMOTE_READ,
        Work::Write | Work::WriteWithImmediate => IBV_ACCESS_REMOTE_WRITE,
        Work::Send => IBV_ACCESS_LOCAL_WRITE,
    };
    operations(device.efa.device_caps).map(right).sum()
}

/// Describes the next completion on a CQ, as an answer.
pub fn outcome(cq: &Cq, patience: Duration) -> String {
    match cq.next(patience) {
        Ok(Some(completion)) => describe(completion),
        Ok(None) => "no completion".into(),
        Err(error) => error.to_string(),
    }
}

pub fn describe(completion: ibv_wc) -> String {
    if completion.status == 0 { "success".into() } else { format!("vendor_err {}", completion.vendor_err) }
}

impl Endpoint {
    pub fn open(options: Options) -> Result<Self> {
        Self::on(Device::open()?.pd()?, options)
    }

    pub fn on(pd: Pd, mut options: Options) -> Result<Self> {
        let device = &pd.device;
        options.qp.depth = options.qp.depth.min(device.efa.max_sq_wr).min(device.efa.max_rq_wr);
        let send_cq = device.cq(options.qp.depth, false)?;
        let receive_cq = device.cq(options.receive_cq_depth, options.has_events)?;
        let qp = pd.qp([&send_cq, &receive_cq], options.qp)?;
        let endpoint = Self {
            qp,
            send_cq,
            receive_cq,
            region: pd.region(REGION_SIZE as usize, all_rights(device))?,
            pd,
        };
        endpoint.advance(QpState::Reset, options)?;
        Ok(endpoint)
    }

    /// Takes the QP from the state `from` to that of the options.
    pub fn advance(&self, from: QpState, Options { state: last, rnr_retry, .. }: Options) -> Result<()> {
        let mut states = (from as u8 + 1..=last as u8).filter_map(QpState::from_repr);
        states.try_for_each(|state| self.qp.enter(state, QKEY, rnr_retry))
    }

    pub fn address(&self) -> Result<Address> {
        let device = &self.pd.device;
        Ok(Address {
            gid: device.gid()?,
            qp: self.qp.number(),
            rkey: self.region.rkey,
            region: self.region.address(),
            pci_device_id: device.attributes()?.vendor_part_id,
            device_caps: device.efa.device_caps,
        })
    }

    pub fn aim(&self, Address { gid, qp, rkey, region, .. }: Address) -> Result<Target> {
        Ok(Target { ah: self.pd.ah(gid)?, qp, qkey: QKEY, rkey, address: region })
    }

    /// Makes a request, and describes how it has ended. A QP that has left RTS for it says so too.
    pub fn attempt(&self, work: Work, local: ibv_sge, target: &Target) -> Result<String> {
        if let Err(refusal) = self.qp.post(work, local, target) {
            return Ok(refusal.to_string());
        }
        let outcome = outcome(&self.send_cq, PATIENCE);
        Ok(match self.qp.state()? {
            QpState::Rts => outcome,
            state => format!("{outcome}, and the QP is in {state}"),
        })
    }

    /// Waits for a request that the question needs to succeed.
    pub fn expect_success(&self) -> Result<ibv_wc> {
        let completion = self.send_cq.next(PATIENCE)?.context("a correct request did not complete")?;
        anyhow::ensure!(completion.status == 0, "a correct request got {}", describe(completion));
        Ok(completion)
    }

    pub fn fill(&self, byte: u8) {
        self.region.bytes().iter().for_each(|it| it.store(byte, Relaxed));
    }

    pub fn count(&self, range: std::ops::Range<u32>, byte: u8) -> usize {
        let bytes = &self.region.bytes()[range.start as usize..range.end as usize];
        bytes.iter().filter(|it| it.load(Relaxed) == byte).count()
    }
}

/// Two endpoints on one card, each with its own context and with an AH for the other.
pub struct Pair {
    pub sender: Endpoint,
    pub receiver: Endpoint,
    pub target: Target,
    pub way_back: Target,
}

impl Pair {
    pub fn open() -> Result<Self> {
        Self::with(Options::default(), Options::default())
    }

    pub fn with(sender: Options, receiver: Options) -> Result<Self> {
        let (sender, receiver) = (Endpoint::open(sender)?, Endpoint::open(receiver)?);
        let (target, way_back) = (sender.aim(receiver.address()?)?, receiver.aim(sender.address()?)?);
        Ok(Self { sender, receiver, target, way_back })
    }

    /// Posts a request for the first `length` bytes of both regions.
    pub fn post(&self, work: Work, length: u32) -> Result<()> {
        self.sender.qp.post(work, self.sender.region.first(length), &self.target)
    }

    pub fn attempt(&self, work: Work, length: u32) -> Result<String> {
        self.sender.attempt(work, self.sender.region.first(length), &self.target)
    }

    pub fn post_receive(&self) -> Result<()> {
        self.receiver.qp.receive(self.receiver.region.first(4096))
    }
}
