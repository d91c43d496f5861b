//! The sum of all accounts, card by card.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Counter, Operation, Status};
use softefa_device_model::platform::Direction;
use strum::{EnumCount, VariantArray};

use crate::topology::{CardId, CardInfo};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub operations: u64,
    pub bytes: u64,
}

impl AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        self.operations = self.operations.saturating_add(more.operations);
        self.bytes = self.bytes.saturating_add(more.bytes);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardSnapshot {
    pub card: CardInfo,
    /// How many were ever made.
    pub queue_pairs: u64,
    /// Requests outstanding and receives posted, a moment ago.
    pub depths: [u64; 2],
    /// What took effect on this card, by requesting card and then by [`Operation`].
    pub served: BTreeMap<CardId, [Volume; Operation::COUNT]>,
    pub(crate) port: [u64; Counter::COUNT],
    pub(crate) driver: [u64; DriverCounter::COUNT],
    pub(crate) gpu: [u64; GpuCounter::COUNT],
    pub(crate) errors: [u64; STATUS_CODES],
}

/// Indexed by [`CardId`].
pub type StatsSnapshot = Vec<CardSnapshot>;

impl CardSnapshot {
    pub fn new(card: CardInfo) -> Self {
        let (port, driver, gpu, errors) = Default::default();
        Self { card, queue_pairs: 0, depths: [0; 2], served: BTreeMap::new(), port, driver, gpu, errors }
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.port[counter as usize]
    }

    pub fn gpu_bytes(&self, counter: GpuCounter) -> u64 {
        self.gpu[counter as usize]
    }

    pub fn port_counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Counter::VARIANTS.iter().map(Into::into).zip(self.port)
    }

    pub fn driver_counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        DriverCounter::VARIANTS.iter().map(Into::into).zip(self.driver)
    }

    /// The statuses of the error completions that occurred, and how often.
    pub fn errors(&self) -> impl Iterator<Item = (Status, u64)> {
        let occurred = (0..).zip(self.errors).filter(|&(_, count)| count > 0);
        occurred.filter_map(|(code, count)| Some((Status::from_repr(code)?, count)))
    }

    /// Leaves only what has happened since `earlier`.
    pub fn subtract(&mut self, earlier: &Self) {
        let now = self
            .port
            .iter_mut()
            .chain(&mut self.driver)
            .chain(&mut self.gpu)
            .chain(&mut self.errors)
            .chain([&mut self.queue_pairs]);
        let then = earlier
            .port
            .iter()
            .chain(&earlier.driver)
            .chain(&earlier.gpu)
            .chain(&earlier.errors)
            .chain([&earlier.queue_pairs]);
        now.zip(then).for_each(|(now, then)| *now = now.saturating_sub(*then));
        self.served.retain(|requester, volumes| {
            for (now, then) in volumes.iter_mut().zip(earlier.served.get(requester).into_iter().flatten()) {
                now.operations = now.operations.saturating_sub(then.operations);
                now.bytes = now.bytes.saturating_sub(then.bytes);
            }
            volumes.iter().any(|volume| volume.operations > 0)
        });
    }
}

pub const STATUS_CODES: usize = 32;

/// What the driver counts, as against the card. Named as in sysfs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DriverCounter {
    SubmittedCmds,
    CompletedCmds,
    CmdsErr,
    NoCompletionCmds,
    KeepAliveRcvd,
    AllocPdErr,
    CreateQpErr,
    CreateCqErr,
    RegMrErr,
    AllocUcontextErr,
    CreateAhErr,
    MmapErr,
}

/// Bytes of GPU memory.
#[derive(Clone, Copy, strum::EnumCount)]
pub enum GpuCounter {
    ReadByCard,
    WrittenByCard,
    /// A node's first card keeps this count for it.
    Nvlink,
}

impl From<Direction> for GpuCounter {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::FromMemory => Self::ReadByCard,
            Direction::ToMemory => Self::WrittenByCard,
        }
    }
}
