//! How packets, retries and completions behave when nothing is malformed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use softefa_device_model::abi::AhNumber;
use softefa_device_model::abi::io::GRH_SIZE;

use crate::conformance::endpoint::{Endpoint, Options, PATIENCE, Pair, QUIET, REGION_SIZE, outcome};
use crate::conformance::recording::Reply;
use crate::rdma::abi::*;
use crate::rdma::{Device, Work};

/// A rare event is looked for in this many rounds.
const ROUNDS: usize = 100;

pub fn datagrams(reply: &mut Reply) -> Result<()> {
    let pair = Pair::with(Options::datagram(), Options::datagram())?;
    pair.sender.fill(1);
    pair.receiver.fill(2);
    pair.post_receive()?;
    reply.answer("a datagram", pair.attempt(Work::Send, 8)?);
    reply.answer("its receive", outcome(&pair.receiver.receive_cq, PATIENCE));
    reply.answer("the payload follows 40 bytes", pair.receiver.count(GRH_SIZE..GRH_SIZE + 8, 1) == 8);
    reply.answer("those 40 bytes are untouched", pair.receiver.count(0..GRH_SIZE, 2) == GRH_SIZE as usize);
    reply.answer("a datagram that finds no receive", pair.attempt(Work::Send, 8)?);
    Ok(())
}

pub fn full_cq(reply: &mut Reply) -> Result<()> {
    const DEPTH: u32 = 16;
    const MESSAGES: u32 = 4 * DEPTH + 1;
    let mut cases = vec![(Work::Send, Options::default())];
    if Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV) {
        cases.push((Work::WriteWithImmediate, Options::unsolicited()));
    }
    for (work, options) in cases {
        let pair = Pair::with(options, Options { receive_cq_depth: DEPTH, ..options })?;
        let mut last = String::new();
        for _ in 0..MESSAGES {
            if work == Work::Send {
                pair.post_receive()?;
            }
            last = pair.attempt(work, 8)?;
            if last != "success" {
                break;
            }
        }
        reply.answer(format_args!("a {work} to a full CQ"), last);
    }
    Ok(())
}

pub fn arming(reply: &mut Reply) -> Result<()> {
    let pair = Pair::with(Options::default(), Options { has_events: true, ..Options::default() })?;
    pair.post_receive()?;
    pair.post(Work::Send, 8)?;
    pair.sender.expect_success()?;
    std::thread::sleep(QUIET);
    let cq = &pair.receiver.receive_cq;
    reply.answer("arming a CQ with an unread CQE raises an event", cq.arm_and_wait(PATIENCE)?);
    reply.answer("arming it again raises another", cq.arm_and_wait(QUIET)?);
    Ok(())
}

pub fn rnr(reply: &mut Reply) -> Result<()> {
    if Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY) {
        for retries in [0, 6] {
            let pair =
                Pair::with(Options { rnr_retry: Some(retries), ..Options::default() }, Options::default())?;
            let started = Instant::now();
            pair.post(Work::Send, 8)?;
            let outcome = outcome(&pair.sender.send_cq, PATIENCE);
            reply.measure(
                &format!("microseconds until {retries} retries are over"),
                started.elapsed().as_micros(),
            );
            reply.answer(format_args!("a send after {retries} retries"), outcome);
        }
    }
    let pair = Pair::open()?;
    pair.post(Work::Send, 8)?;
    reply.answer("a send whose QP has no rnr_retry set", outcome(&pair.sender.send_cq, QUIET));
    Ok(())
}

pub fn new_ah(reply: &mut Reply) -> Result<()> {
    let (sender, receiver) = (Endpoint::open(Options::default())?, Endpoint::open(Options::default())?);
    let (target, gid) = (sender.aim(receiver.address()?)?, sender.pd.device.gid()?);
    let is_known = |delay: Duration| {
        receiver.qp.receive(receiver.region.first(8))?;
        let _ah = receiver.pd.ah(gid)?;
        std::thread::sleep(delay);
        sender.qp.post(Work::Send, sender.region.first(8), &target)?;
        sender.expect_success()?;
        anyhow::Ok(
            receiver.receive_cq.next(PATIENCE)?.context("a message was lost")?.slid != AhNumber::UNKNOWN.0,
        )
    };
    reply.answer("a receive reports an AH that is 200 ms old", is_known(QUIET)?);
    let known: Vec<_> = (0..ROUNDS).map(|_| is_known(Duration::ZERO)).collect::<Result<_>>()?;
    reply.measure("receives of 100 that miss an AH just made", known.iter().filter(|&&it| !it).count());
    Ok(())
}

pub fn order(reply: &mut Reply) -> Result<()> {
    if !Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) {
        return Ok(());
    }
    let pair = Pair::open()?;
    pair.sender.fill(1);
    let (flag, mut overtaken, mut doubled) = (&pair.receiver.region.bytes()[0], 0, 0);
    for _ in 0..ROUNDS {
        pair.post(Work::Write, REGION_SIZE)?;
        pair.post(Work::Write, 8)?;
        overtaken += usize::from(pair.sender.expect_success()?.wr_id == 8);
        pair.sender.expect_success()?;
    }
    for _ in 0..ROUNDS {
        flag.store(0, Relaxed);
        pair.post(Work::Write, 8)?;
        let started = Instant::now();
        while flag.load(Relaxed) == 0 && started.elapsed() < QUIET {}
        // A byte that is set again after this has landed twice.
        let has_landed = flag.swap(0, Relaxed) != 0;
        pair.sender.expect_success()?;
        doubled += usize::from(has_landed && flag.load(Relaxed) != 0);
    }
    reply.measure("small writes of 100 that overtake one of 1 MiB", overtaken);
    reply.measure("writes of 100 that land twice", doubled);
    Ok(())
}
