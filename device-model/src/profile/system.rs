//! The software around the cards: which kernel and driver the shim acts as, and which device files it offers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Profile;

/// The first two numbers of a release. The third never adds a feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(pub u16, pub u16);

/// Reads what `uname -r` and `modinfo efa` print, such as `5.10.220-209.amzn2.x86_64` and `2.8.0g`.
impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (major, rest) = text.trim().trim_start_matches(['r', 'v']).split_once('.')?;
            let minor = rest.split(|c: char| !c.is_ascii_digit()).next()?;
            Some(Self(major.parse().ok()?, minor.parse().ok()?))
        };
        parse().ok_or("a version has at least two numbers, as in \"5.10\" or \"2.8.0g\"")
    }
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Something that older kernels or drivers lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Feature {
    #[strum(to_string = "RDMA read")]
    RdmaRead,
    #[strum(to_string = "RNR retry")]
    RnrRetry,
    #[strum(to_string = "copying of pinned pages at fork")]
    CopyOnFork,
    #[strum(to_string = "completion events")]
    CqEvents,
    #[strum(to_string = "registration of dma-bufs")]
    DmaBuf,
    #[strum(to_string = "source GIDs in CQEs")]
    SourceGid,
    #[strum(to_string = "RDMA write")]
    RdmaWrite,
    #[strum(to_string = "check on pinning a file's pages")]
    FilePinCheck,
    #[strum(to_string = "efadv_query_mr")]
    QueryMr,
    #[strum(to_string = "unsolicited write-receive")]
    UnsolicitedWriteRecv,
    #[strum(to_string = "GUIDs")]
    Guid,
    #[strum(to_string = "service levels")]
    ServiceLevel,
    #[strum(to_string = "reporting of the link's speed")]
    LinkSpeed,
    #[strum(to_string = "CQs in the program's own memory")]
    OwnCqRing,
    #[strum(to_string = "128-byte WQEs")]
    WideWqe,
    #[strum(to_string = "completion counters")]
    EventCounters,
    #[strum(to_string = "64-bit request ids")]
    LongRequestIds,
}

impl Feature {
    /// Returns the first Linux that has the feature in its own driver.
    fn in_linux(self) -> Version {
        match self {
            Self::RdmaRead => Version(5, 5),
            Self::RnrRetry => Version(5, 10),
            Self::CopyOnFork => Version(5, 13),
            Self::CqEvents | Self::DmaBuf => Version(5, 16),
            Self::SourceGid => Version(6, 1),
            Self::RdmaWrite => Version(6, 4),
            Self::FilePinCheck => Version(6, 5),
            Self::QueryMr => Version(6, 8),
            Self::UnsolicitedWriteRecv => Version(6, 10),
            Self::Guid => Version(6, 12),
            Self::ServiceLevel | Self::LinkSpeed => Version(6, 13),
            Self::OwnCqRing => Version(6, 17),
            Self::WideWqe => Version(7, 1),
            Self::EventCounters | Self::LongRequestIds => Version(7, 3),
        }
    }

    /// Returns the first release of amzn-drivers that has the feature, by its `RELEASENOTES.md`. It is `None`
    /// if the feature is the kernel's alone.
    fn in_amzn_drivers(self) -> Option<Version> {
        Some(match self {
            Self::CopyOnFork | Self::FilePinCheck => return None,
            Self::RdmaRead => Version(1, 5),
            Self::RnrRetry => Version(1, 10),
            Self::CqEvents | Self::DmaBuf => Version(1, 16),
            Self::SourceGid => Version(2, 1),
            Self::RdmaWrite => Version(2, 4),
            Self::QueryMr => Version(2, 8),
            Self::UnsolicitedWriteRecv => Version(2, 10),
            Self::Guid => Version(2, 12),
            Self::ServiceLevel | Self::LinkSpeed => Version(2, 13),
            Self::OwnCqRing => Version(2, 17),
            Self::WideWqe => Version(3, 1),
            // Release 3.1 lacks these, so they are taken to come with the next.
            Self::EventCounters | Self::LongRequestIds => Version(3, 2),
        })
    }
}

/// Users store this as TOML: add keys, and change none. What is left out is the newest, and complete.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct System {
    pub linux: Option<Version>,
    /// This release of amzn-drivers takes the place of the kernel's own driver.
    pub efa_driver: Option<Version>,
    /// The cards at these positions are in sysfs, and have no device file.
    pub missing_devices: Vec<u8>,
    /// Opening the device files of these cards fails with EPERM.
    pub denied_devices: Vec<u8>,
}

impl System {
    /// The core of this Linux is the first that can register a dma-buf, whatever the driver.
    const DMABUF_IN_CORE: Version = Version(5, 12);

    /// Takes from `other` what this leaves out.
    pub fn or(&self, other: &Self) -> Self {
        let list = |own: &Vec<u8>, other: &Vec<u8>| if own.is_empty() { other } else { own }.clone();
        Self {
            linux: self.linux.or(other.linux),
            efa_driver: self.efa_driver.or(other.efa_driver),
            missing_devices: list(&self.missing_devices, &other.missing_devices),
            denied_devices: list(&self.denied_devices, &other.denied_devices),
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.lack_of(feature).is_none()
    }

    /// Says which software lacks the feature and which release has it, if it is lacking.
    pub fn lack_of(&self, feature: Feature) -> Option<String> {
        let lack = |software: &str, own: Option<Version>, first: Version| {
            let own = own.filter(|&own| own < first)?;
            Some(format!("{software} {own} has no {feature}, which came with {first}"))
        };
        match (self.efa_driver, feature.in_amzn_drivers()) {
            (Some(_), Some(first)) => lack("the EFA driver", self.efa_driver, first).or_else(|| {
                lack("Linux", self.linux.filter(|_| feature == Feature::DmaBuf), Self::DMABUF_IN_CORE)
            }),
            _ => lack("Linux", self.linux, feature.in_linux()),
        }
    }

    /// Returns the card as this driver shows it.
    pub fn view_of(&self, card: &Profile) -> Profile {
        /// This is `EFA_DEFAULT_LINK_SPEED_GBPS` in `efa_verbs.c`.
        const DEFAULT_GBPS: u16 = 100;
        let mut card = card.clone();
        card.hides_rdma_read |= card.capabilities.rdma_read && !self.has(Feature::RdmaRead);
        let has = &mut card.capabilities;
        for (capability, feature) in [
            (&mut has.rdma_read, Feature::RdmaRead),
            (&mut has.rnr_retry, Feature::RnrRetry),
            (&mut has.rdma_write, Feature::RdmaWrite),
            (&mut has.unsolicited_write_recv, Feature::UnsolicitedWriteRecv),
            (&mut has.guid, Feature::Guid),
            (&mut has.event_counters, Feature::EventCounters),
            (&mut has.long_request_ids, Feature::LongRequestIds),
            // The same release brought the promise of order.
            (&mut has.ordered_blocks, Feature::RdmaWrite),
        ] {
            *capability &= self.has(feature);
        }
        if !self.has(Feature::WideWqe) {
            card.max_inline_wide = card.max_inline;
        }
        if !self.has(Feature::LinkSpeed) {
            card.link_gbps = DEFAULT_GBPS;
        }
        card
    }

    pub fn is_missing(&self, card: usize) -> bool {
        self.missing_devices.iter().any(|&position| usize::from(position) == card)
    }

    pub fn is_denied(&self, card: usize) -> bool {
        self.denied_devices.iter().any(|&position| usize::from(position) == card)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_as_tools_print_it() {
        for text in ["5.10", " 5.10.220-209.869.amzn2.x86_64\n", "v5.10-rc1", "r5.10.0g"] {
            assert_eq!(text.parse(), Ok(Version(5, 10)), "{text}");
        }
        assert!(["5", "5.", "five.ten", ""].iter().all(|text| text.parse::<Version>().is_err()));
    }

    #[test]
    fn a_newer_driver_makes_up_for_an_old_kernel_but_not_for_its_core() {
        let old = System { linux: Some(Version(5, 10)), ..System::default() };
        let patched = System { efa_driver: Some(Version(2, 8)), ..old.clone() };
        let features = [Feature::RdmaWrite, Feature::DmaBuf, Feature::CopyOnFork, Feature::RnrRetry];
        assert_eq!(features.map(|it| old.has(it)), [false, false, false, true]);
        assert_eq!(features.map(|it| patched.has(it)), [true, false, false, true]);
    }
}
