//! The copies that wait on CUDA streams under `--check`, and the accesses that do not wait for them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::error::FindingKind;
use softefa_device_model::platform::Direction;
use softefa_fabric::gpus::shim::CopyRanges;
use softefa_fabric::telemetry::{CallSite, FindingDetail, FindingKey};
use softefa_os::sync::locked;

use super::ranges::overlap;

/// Returns where a copy was queued, with the fingerprint of that site. It is slow, so it waits until it is
/// needed.
type Site = Box<dyn Fn() -> (CallSite, u64) + Send>;

static QUEUED: Mutex<BTreeMap<u64, (CopyRanges, Site)>> = Mutex::new(BTreeMap::new());
static HAS_ANY: AtomicBool = AtomicBool::new(false);

pub(crate) fn add(number: u64, copy: CopyRanges, site: Site) {
    let mut queued = locked(&QUEUED);
    queued.insert(number, (copy, site));
    HAS_ANY.store(true, Relaxed);
}

pub(crate) fn remove(number: u64) {
    let mut queued = locked(&QUEUED);
    queued.remove(&number);
    HAS_ANY.store(!queued.is_empty(), Relaxed);
}

/// A forked child has no streams, and another thread may have held the lock.
pub(crate) fn forget_after_fork() {
    HAS_ANY.store(false, Relaxed);
}

/// An access whose result depends on whether a queued copy has run.
pub(crate) struct Race {
    address: u64,
    access: Direction,
    call: &'static str,
    is_on_target: bool,
    site: CallSite,
    fingerprint: u64,
}

impl Race {
    pub fn with(range: Range<u64>, access: Direction) -> Option<Self> {
        if !HAS_ANY.load(Relaxed) {
            return None;
        }
        locked(&QUEUED).values().find_map(|(copy, site)| {
            let on_target = overlap(&range, &copy.target);
            let on_source = overlap(&range, &copy.source).filter(|_| access == Direction::ToMemory);
            let address = on_target.or(on_source)?;
            let (site, fingerprint) = site();
            Some(Self {
                address,
                access,
                call: copy.call,
                is_on_target: on_target.is_some(),
                site,
                fingerprint,
            })
        })
    }

    pub fn key(&self) -> FindingKey<&'static str> {
        FindingKey { site: self.fingerprint, ..FindingKey::of(FindingKind::UnfinishedCopy) }
    }

    /// `actor` has made the access.
    pub fn detail(self, actor: &str) -> FindingDetail {
        let Self { address, call, .. } = self;
        let (did, will, result) = match (self.access, self.is_on_target) {
            (Direction::FromMemory, _) => ("read", "write", "it got the old bytes"),
            (Direction::ToMemory, true) => ("wrote", "write", "its bytes will be overwritten"),
            (Direction::ToMemory, false) => ("wrote", "read", "the copy will take the new bytes"),
        };
        let message = format!(
            "{actor} {did} {address:#x} while a {call} that will {will} it was still queued on its stream, \
             so {result}"
        );
        FindingDetail { message, sites: vec![self.site], ..FindingDetail::default() }
    }
}
