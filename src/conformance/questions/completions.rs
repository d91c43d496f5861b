//! The status with which each mistake completes. Each gets new QPs, in case the one before has harmed them.

use anyhow::Result;
use softefa_device_model::abi::QpState;

use crate::conformance::endpoint::{Options, PATIENCE, Pair, QKEY, QUIET, REGION_SIZE, operations, outcome};
use crate::conformance::recording::Reply;
use crate::rdma::abi::*;
use crate::rdma::{Device, Target, Work};

/// No MR of ours has a key that differs from a good one in this bit.
const WRONG_KEY_BIT: u32 = 1 << 19;

fn own_operations() -> Result<Vec<Work>> {
    Ok(operations(Device::open()?.efa.device_caps).collect())
}

fn rdma_operations() -> Result<impl Iterator<Item = Work>> {
    Ok(own_operations()?.into_iter().filter(|&work| work != Work::Send))
}

/// Makes one request after `spoil` has changed it.
fn spoiled(work: Work, length: u32, spoil: impl FnOnce(&mut ibv_sge, &mut Target)) -> Result<String> {
    let pair = Pair::open()?;
    let (mut local, mut target) = (pair.sender.region.first(length), pair.target.clone());
    spoil(&mut local, &mut target);
    pair.post_receive()?;
    pair.sender.attempt(work, local, &target)
}

fn wrong_keys(reply: &mut Reply, length: u32) -> Result<()> {
    for work in own_operations()? {
        let mut ask = |what: &str, spoil: fn(&mut ibv_sge, &mut Target)| {
            spoiled(work, length, spoil).map(|outcome| reply.answer(format_args!("a {work} {what}"), outcome))
        };
        ask("with an unknown lkey", |local, _| local.lkey ^= WRONG_KEY_BIT)?;
        ask("from outside its MR", |local, _| local.addr -= 4096)?;
        if work != Work::Send {
            ask("with an unknown rkey", |_, target| target.rkey ^= WRONG_KEY_BIT)?;
            ask("to outside the remote MR", |_, target| target.address -= 4096)?;
        }
    }
    Ok(())
}

pub fn empty_buffers(reply: &mut Reply) -> Result<()> {
    wrong_keys(reply, 0)?;
    let pair = Pair::open()?;
    pair.receiver.qp.receive(ibv_sge {
        addr: 0,
        length: 0,
        lkey: pair.receiver.region.lkey ^ WRONG_KEY_BIT,
    })?;
    reply.answer("a send to an empty receive with an unknown lkey", pair.attempt(Work::Send, 0)?);
    Ok(())
}

pub fn bad_keys(reply: &mut Reply) -> Result<()> {
    wrong_keys(reply, 8)?;
    for work in rdma_operations()? {
        let mut pair = Pair::open()?;
        let closed = pair.receiver.pd.alias(&pair.receiver.region, 8, IBV_ACCESS_LOCAL_WRITE)?;
        pair.target.rkey = closed.rkey;
        reply.answer(format_args!("a {work} without the remote right"), pair.attempt(work, 8)?);
    }
    if own_operations()?.contains(&Work::Write) {
        let mut pair = Pair::open()?;
        pair.sender.fill(1);
        pair.target.address += 1;
        reply.answer("a long write that ends outside the remote MR", pair.attempt(Work::Write, REGION_SIZE)?);
        reply.answer("some of that write has landed", pair.receiver.count(0..REGION_SIZE, 1) > 0);
    }
    Ok(())
}

pub fn bad_receives(reply: &mut Reply) -> Result<()> {
    let mut ask = |what: &str, spoil: fn(&mut ibv_sge, u32)| {
        let pair = Pair::open()?;
        let read_only = pair.receiver.pd.alias(&pair.receiver.region, 64, 0)?;
        let mut buffer = pair.receiver.region.first(64);
        spoil(&mut buffer, read_only.lkey);
        pair.receiver.qp.receive(buffer)?;
        reply.answer(format_args!("a send to a receive {what}"), pair.attempt(Work::Send, 64)?);
        reply.answer(format_args!("a receive {what}"), outcome(&pair.receiver.receive_cq, QUIET));
        anyhow::Ok(())
    };
    ask("that is too short", |buffer, _| buffer.length -= 1)?;
    ask("with an unknown lkey", |buffer, _| buffer.lkey ^= WRONG_KEY_BIT)?;
    ask("outside its MR", |buffer, _| buffer.addr -= 4096)?;
    ask("without the right to write", |buffer, read_only| buffer.lkey = read_only)
}

pub fn bad_destinations(reply: &mut Reply) -> Result<()> {
    reply.answer("a send with the wrong qkey", spoiled(Work::Send, 8, |_, target| target.qkey = QKEY + 1)?);
    let impatient = Options {
        rnr_retry: Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY).then_some(0),
        ..Options::default()
    };
    let in_init = Options { state: QpState::Init, ..Options::default() };
    for (what, receiver) in [("a UD QP", Options::datagram()), ("a QP in INIT", in_init)] {
        reply.answer(
            format_args!("a send to {what}"),
            Pair::with(impatient, receiver)?.attempt(Work::Send, 8)?,
        );
    }
    let Pair { sender, receiver, target, .. } = Pair::with(impatient, Options::default())?;
    drop(receiver);
    reply.answer("a send to a destroyed QP", sender.attempt(Work::Send, sender.region.first(8), &target)?);
    Ok(())
}

pub fn foreign_handles(reply: &mut Reply) -> Result<()> {
    let mut pair = Pair::open()?;
    let gid = pair.sender.pd.device.gid()?;
    pair.target.ah = pair.sender.pd.device.pd()?.ah(gid)?;
    pair.post_receive()?;
    reply.answer("a send with the AH of another PD", pair.attempt(Work::Send, 8)?);
    for work in rdma_operations()? {
        let Pair { sender, receiver, target, way_back } = Pair::open()?;
        drop(way_back);
        let _elsewhere = receiver.pd.device.pd()?.ah(gid)?;
        let outcome = sender.attempt(work, sender.region.first(8), &target)?;
        reply.answer(format_args!("a {work} whose target has its AH in another PD"), outcome);
    }
    Ok(())
}

pub fn unsolicited_mismatch(reply: &mut Reply) -> Result<()> {
    if Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV) {
        let (plain, unsolicited) = (Options::default(), Options::unsolicited());
        for (end, pair) in
            [("sender", Pair::with(unsolicited, plain)?), ("target", Pair::with(plain, unsolicited)?)]
        {
            pair.post_receive()?;
            reply.answer(
                format_args!("only the {end} has the flag"),
                pair.attempt(Work::WriteWithImmediate, 8)?,
            );
        }
    }
    Ok(())
}

pub fn flushes(reply: &mut Reply) -> Result<()> {
    let has_retries = Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY);
    let patient = Options { rnr_retry: has_retries.then_some(7), ..Options::default() };
    for (how, state) in
        [("enters ERR", Some(QpState::Err)), ("is reset", Some(QpState::Reset)), ("is destroyed", None)]
    {
        // The receiver has no receive, so the send stays outstanding.
        let Pair { sender, target, receiver: _receiver, .. } = Pair::with(patient, Options::default())?;
        sender.qp.receive(sender.region.first(8))?;
        sender.qp.post(Work::Send, sender.region.first(8), &target)?;
        anyhow::ensure!(sender.send_cq.next(QUIET)?.is_none(), "a send without a receive has completed");
        match state {
            Some(state) => sender.qp.enter(state, QKEY, None)?,
            None => drop(sender.qp),
        }
        let patience = if state == Some(QpState::Err) { PATIENCE } else { QUIET };
        reply.answer(format_args!("a send whose QP {how}"), outcome(&sender.send_cq, patience));
        reply.answer(format_args!("a receive whose QP {how}"), outcome(&sender.receive_cq, patience));
    }
    Ok(())
}
