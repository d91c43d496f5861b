//! What needs a second machine.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::conformance::endpoint::{
    Endpoint, Options, PATIENCE, QKEY, QUIET, REGION_SIZE, operations, outcome,
};
use crate::conformance::peer::PeerLink;
use crate::conformance::recording::Reply;
use crate::rdma::{Target, Work};

const LONGEST_TIME_OUT: Duration = Duration::from_secs(120);

struct Remote {
    own: Endpoint,
    target: Target,
    /// Both cards have these operations.
    operations: Vec<Work>,
    peer_id: u32,
    _link: PeerLink,
}

impl Remote {
    fn open(peer: &str) -> Result<Self> {
        let (own, link) = (Endpoint::open(Options::default())?, PeerLink::connect(peer)?);
        let address = link.borrow_endpoint(own.pd.device.gid()?)?;
        let operations = operations(own.pd.device.efa.device_caps & address.device_caps).collect();
        Ok(Self { target: own.aim(address)?, own, operations, peer_id: address.pci_device_id, _link: link })
    }
}

pub fn transfers(reply: &mut Reply, peer: &str) -> Result<()> {
    let Remote { own, target, operations, peer_id, .. } = &Remote::open(peer)?;
    reply.answer("the peer's PCI device id", *peer_id);
    let started = Instant::now();
    own.qp.post(Work::Send, own.region.first(8), target)?;
    // A peer that is cut off is the subject of `time-out`.
    let is_reached = own.send_cq.next(PATIENCE)?.is_some_and(|it| it.status == 0);
    reply.answer("a send reaches the peer", is_reached);
    if !is_reached {
        return Ok(());
    }
    reply.measure("microseconds for the first send", started.elapsed().as_micros());
    for &work in operations.iter().filter(|&&work| work != Work::Send) {
        reply.answer(
            format_args!("a {work} of 1 MiB"),
            own.attempt(work, own.region.first(REGION_SIZE), target)?,
        );
    }
    let stranger = Target { qkey: QKEY + 1, ..target.clone() };
    reply.answer("a send with the wrong qkey", own.attempt(Work::Send, own.region.first(8), &stranger)?);
    Ok(())
}

/// It needs a peer whose security group lets TCP through, and not EFA.
pub fn time_out(reply: &mut Reply, peer: &str) -> Result<()> {
    let Remote { own, target, .. } = &Remote::open(peer)?;
    let counter = |name: &str| {
        let text = fs::read_to_string(own.pd.device.sysfs.join("ports/1/hw_counters").join(name));
        text.ok()?.trim().parse::<u64>().ok()
    };
    let before = ["retrans_pkts", "retrans_timeout_events"].map(|name| (name, counter(name)));
    let started = Instant::now();
    own.qp.post(Work::Send, own.region.first(8), target)?;
    std::thread::sleep(QUIET * 3);
    own.qp.post(Work::Send, own.region.first(8), target)?;
    reply.answer("the first send", outcome(&own.send_cq, LONGEST_TIME_OUT));
    reply.measure("milliseconds until it has ended", started.elapsed().as_millis());
    reply.answer("a send that is 600 ms younger, 200 ms later", outcome(&own.send_cq, QUIET));
    for (name, before) in before {
        if let Some((before, after)) = before.zip(counter(name)) {
            reply.measure(name, after.saturating_sub(before));
        }
    }
    Ok(())
}
