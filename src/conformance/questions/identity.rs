//! What the card says about itself, and how it names its objects.

use std::fs;

use anyhow::{Context, Result};
use softefa_device_model::abi::QpState;

use crate::conformance::endpoint::{Endpoint, Options, PATIENCE, Pair};
use crate::conformance::recording::Reply;
use crate::rdma::abi::*;
use crate::rdma::{Device, QpOptions, Refused, Work};

/// The driver rounds a link's speed down to one that InfiniBand has, so this is no key of a profile.
pub const LINK_RATE: &str = "the rate in sysfs, in Gb/s";

/// Returns the major version of rdma-core, which is part of the name of the loaded libefa.
pub fn rdma_core_version() -> Option<u32> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).split("/libefa.so.1.").nth(1)?.split('.').nth(1)?.parse().ok()
}

fn library_is_at_least(version: u32) -> bool {
    rdma_core_version().is_some_and(|own| own >= version)
}

pub fn limits(reply: &mut Reply) -> Result<()> {
    let device = Device::open()?;
    let (core, efa) = (device.attributes()?, device.efa);
    for (key, value) in [
        ("pci_device_id", core.vendor_part_id),
        ("mtu", device.mtu()?),
        ("max_pd", core.max_pd),
        ("max_cq", core.max_cq),
        ("max_qp", core.max_qp),
        ("max_ah", core.max_ah),
        ("max_mr", core.max_mr),
        ("max_cq_depth", core.max_cqe),
        ("max_sq_depth", efa.max_sq_wr),
        ("max_rq_depth", efa.max_rq_wr),
        ("max_sq_sge", efa.max_sq_sge.into()),
        ("max_rq_sge", efa.max_rq_sge.into()),
        ("max_inline", efa.inline_buf_size.into()),
    ] {
        reply.answer(format_args!("card.{key}"), value);
    }
    reply.answer("card.max_mr_pages", core.max_mr_size / softefa_os::page::page_size());
    // The library leaves these zero if it does not know them, or the card has no use for them.
    for (key, value) in
        [("max_rdma_size", efa.max_rdma_size), ("max_inline_wide", efa.inline_buf_size_ex.into())]
    {
        if value > 0 {
            reply.answer(format_args!("card.{key}"), value);
        }
    }
    let rate =
        fs::read_to_string(device.sysfs.join("ports/1/rate")).context("cannot read the port's rate")?;
    reply.answer(LINK_RATE, rate.split(' ').next().and_then(|it| it.parse::<u32>().ok()));
    Ok(())
}

pub fn capabilities(reply: &mut Reply) -> Result<()> {
    let device = Device::open()?;
    // libefa hides the capabilities that are newer than itself, so each has the first release that knows it.
    for (name, capability, release) in [
        ("card.capabilities.rdma_read", EFADV_DEVICE_ATTR_CAPS_RDMA_READ, 27),
        ("card.capabilities.rnr_retry", EFADV_DEVICE_ATTR_CAPS_RNR_RETRY, 32),
        ("card.capabilities.rdma_write", EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE, 46),
        ("card.capabilities.unsolicited_write_recv", EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV, 52),
        ("a CQ may be in the program's memory", EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF, 59),
    ] {
        if device.has(capability) || library_is_at_least(release) {
            reply.answer(name, device.has(capability));
        }
    }
    reply.answer("card.capabilities.guid", device.attributes()?.node_guid != 0);
    if library_is_at_least(46) {
        let endpoint = Endpoint::on(device.pd()?, Options::default())?;
        reply.answer("card.capabilities.ordered_blocks", endpoint.qp.keeps_blocks_in_order()?);
    }
    Ok(())
}

pub fn send_queue(reply: &mut Reply) -> Result<()> {
    let device = Device::open()?;
    let (pd, cq) = (device.pd()?, device.cq(1, false)?);
    let make = |depth, flags| pd.qp([&cq, &cq], QpOptions { depth, flags, ..QpOptions::default() });
    // A card without a minimum makes a queue of one entry.
    let least = make(1, 0)?.depth;
    reply.answer("card.min_sq_depth", if least > 1 { least } else { 0 });
    if device.efa.inline_buf_size_ex > 0 && device.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) {
        let wide = make(least, EFADV_QP_FLAGS_INLINE_WRITE);
        reply.answer(
            "a QP with 128-byte WQEs",
            wide.map_or_else(|refusal| refusal.to_string(), |_| "success".into()),
        );
    }
    let deepest = make(device.efa.max_sq_wr, 0)?.raw(&cq)?.send_queue();
    let is_limited = deepest.max_batch < deepest.num_entries - 1;
    reply.answer("card.max_tx_batch", if is_limited { deepest.max_batch } else { 0 });
    if library_is_at_least(65) {
        reply.answer("card.capabilities.long_request_ids", deepest.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID != 0);
    }
    Ok(())
}

pub fn service_levels(reply: &mut Reply) -> Result<()> {
    let device = Device::open()?;
    let (pd, cq) = (device.pd()?, device.cq(16, false)?);
    if library_is_at_least(55) {
        let is_taken = |&service_level: &u8| {
            pd.qp([&cq, &cq], QpOptions { depth: 16, service_level, ..QpOptions::default() }).is_ok()
        };
        let taken: Vec<_> = (0..=u8::MAX).filter(is_taken).collect();
        let highest = *taken.last().context("no QP could be made")?;
        reply.answer("card.max_service_level", highest);
        reply.answer("all lower levels are taken", taken.len() == usize::from(highest) + 1);
    }
    Ok(())
}

pub fn numbering(reply: &mut Reply) -> Result<()> {
    let device = Device::open()?;
    let (pd, cq, gid) = (device.pd()?, device.cq(16, false)?, device.gid()?);
    let qp = || pd.qp([&cq, &cq], QpOptions { depth: 16, ..QpOptions::default() });
    let [lower, higher] = [qp()?, qp()?].map(|it| it.number());
    reply.answer("a new QP gets the lowest free number", qp()?.number() == lower.min(higher));

    let handles = [pd.ah(gid)?, pd.ah(gid)?, device.pd()?.ah(gid)?];
    let first = handles[0].number()?;
    reply.answer("two AHs of one PD have one number", handles[1].number()? == first);
    reply.answer("the AHs of two PDs have one number", handles[2].number()? == first);

    let keys = || pd.region(1, IBV_ACCESS_LOCAL_WRITE).map(|it| [it.lkey, it.rkey]);
    let [lkey, rkey] = keys()?;
    reply.answer("the lkey is the rkey", lkey == rkey);
    let later: Vec<_> = (0..15).map(|_| keys()).collect::<Result<_>>()?;
    reply.answer("a key is used again within 15 registrations", later.iter().any(|keys| keys[1] == rkey));
    Ok(())
}

pub fn counters(reply: &mut Reply) -> Result<()> {
    const ROUNDS: u64 = 100;
    let limits = match Device::open()?.counter_limits() {
        Err(error) if error.is::<Refused>() => None,
        limits => Some(limits?).filter(|it| it.max_counters > 0),
    };
    reply.answer("card.capabilities.event_counters", limits.is_some());
    let Some(limits) = limits else { return Ok(()) };
    // A completion counter takes two of the card's.
    reply.answer("card.max_event_counters", 2 * limits.max_counters);
    reply.answer("the highest count", limits.max_value);

    let unready = Options { state: QpState::Init, ..Options::default() };
    let mut pair = Pair::with(unready, unready)?;
    let sends = pair.sender.pd.device.counter()?;
    let [receives, writes] = [pair.receiver.pd.device.counter()?, pair.receiver.pd.device.counter()?];
    pair.sender.qp.attach(&sends, IBV_QP_ATTACH_COMP_CNTR_OP_SEND)?;
    pair.receiver.qp.attach(&receives, IBV_QP_ATTACH_COMP_CNTR_OP_RECV)?;
    pair.receiver.qp.attach(&writes, IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE)?;
    [&pair.sender, &pair.receiver].iter().try_for_each(|it| it.advance(QpState::Init, Options::default()))?;
    let mut is_ahead = true;
    for round in 1..=ROUNDS {
        pair.post_receive()?;
        pair.post(Work::Send, 8)?;
        pair.sender.expect_success()?;
        is_ahead &= sends.read()? == round;
        pair.receiver.receive_cq.next(PATIENCE)?;
    }
    reply.answer("the count is there before the CQE", is_ahead);
    if pair.sender.pd.device.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) {
        pair.post_receive()?;
        pair.attempt(Work::WriteWithImmediate, 8)?;
        pair.receiver.receive_cq.next(PATIENCE)?;
        reply.answer("a write with immediate data counts as a remote write", writes.read()? > 0);
        reply.answer("a write with immediate data counts as a receive", receives.read()? > ROUNDS);
    }
    Ok(())
}
