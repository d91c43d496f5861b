//! The counters of all processes, summed for each card.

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
    /// Counts the QPs that were ever created.
    pub queue_pairs: u64,
    /// These are the recent numbers of outstanding requests and of posted receives.
    pub depths: [u64; 2],
    /// Counts what took effect on this card, by requesting card and then by [`Operation`].
    pub served: BTreeMap<CardId, [Volume; Operation::COUNT]>,
    pub(super) port: [u64; Counter::COUNT],
    pub(super) driver: [u64; DriverCounter::COUNT],
    pub(super) gpu: [u64; GpuCounter::COUNT],
    pub(super) errors: [u64; STATUS_CODES],
}

/// A [`CardId`] indexes this.
pub type StatsSnapshot = Vec<CardSnapshot>;

impl CardSnapshot {
    pub fn new(card: CardInfo) -> Self {
        Self {
            card,
            queue_pairs: 0,
            depths: [0; 2],
            served: BTreeMap::new(),
            port: [0; _],
            driver: [0; _],
            gpu: [0; _],
            errors: [0; _],
        }
    }

    /// Returns the cards of each node that has not been removed.
    pub fn by_node(all: &[Self]) -> impl Iterator<Item = &[Self]> {
        let is_alike = |one: &Self, next: &Self| {
            (&one.card.node, one.card.is_removed) == (&next.card.node, next.card.is_removed)
        };
        all.chunk_by(is_alike).filter(|cards| !cards[0].card.is_removed)
    }

    pub fn has_been_used(&self) -> bool {
        self.queue_pairs > 0 || self.port.iter().chain(&self.driver).chain(&self.gpu).any(|&count| count > 0)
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

    pub fn set_driver_counter(&mut self, counter: DriverCounter, value: u64) {
        self.driver[counter as usize] = value;
    }

    pub fn driver_counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        DriverCounter::VARIANTS.iter().map(Into::into).zip(self.driver)
    }

    /// Returns each status with which a completion has failed, and its count.
    pub fn errors(&self) -> impl Iterator<Item = (Status, u64)> {
        let occurred = (0..).zip(self.errors).filter(|&(_, count)| count > 0);
        occurred.filter_map(|(code, count)| Some((Status::from_repr(code)?, count)))
    }

    /// Takes `volumes` off what this card has served for `requester`.
    pub fn subtract_served(&mut self, requester: CardId, volumes: &[Volume; Operation::COUNT]) {
        let Some(served) = self.served.get_mut(&requester) else { return };
        for (now, then) in served.iter_mut().zip(volumes) {
            now.operations = now.operations.saturating_sub(then.operations);
            now.bytes = now.bytes.saturating_sub(then.bytes);
        }
        if served.iter().all(|volume| volume.operations == 0) {
            self.served.remove(&requester);
        }
    }

    /// Leaves only what has happened since `earlier`. A card may have taken another's number meanwhile.
    pub fn subtract_all(all: &mut [Self], earlier: &[Self]) {
        let is_same: Vec<_> =
            all.iter().zip(earlier).map(|(now, then)| now.card.gid == then.card.gid).collect();
        for (now, then) in all.iter_mut().zip(earlier).filter(|(now, _)| is_same[now.card.id.index()]) {
            now.subtract_own_counts(then);
            for (&requester, volumes) in then.served.iter().filter(|(id, _)| is_same[id.index()]) {
                now.subtract_served(requester, volumes);
            }
        }
    }

    fn subtract_own_counts(&mut self, earlier: &Self) {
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
    }
}

/// Every [`Status`] is less than this.
pub(super) const STATUS_CODES: usize = 32;

/// The counters that the driver keeps, as opposed to the card. They have the names of the device's
/// `hw_counters` in sysfs (`EFA_DEFINE_DEVICE_STATS` in the driver's `efa_verbs.c`).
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

/// Counts bytes of GPU memory.
#[derive(Clone, Copy, strum::EnumCount)]
pub enum GpuCounter {
    ReadByCard,
    WrittenByCard,
    /// Counts the part of those two that a card has sent to itself, as libfabric does to copy into a GPU.
    Loopback,
    /// A node's first card keeps this count for it, and the next.
    Nvlink,
    /// Counts what was copied between a GPU that cards can reach and host memory that is registered with one.
    Staged,
}

impl From<Direction> for GpuCounter {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::FromMemory => Self::ReadByCard,
            Direction::ToMemory => Self::WrittenByCard,
        }
    }
}
