//! What the card does with rings and doorbells that libefa would never write.

use std::time::Instant;

use anyhow::Result;
use az::Az;
use softefa_device_model::abi::QpState;
use softefa_device_model::abi::io::{TxMetaDesc, TxWqe};

use crate::conformance::endpoint::{Options, PATIENCE, Pair, QUIET};
use crate::conformance::recording::Reply;
use crate::rdma::abi::EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
use crate::rdma::{Device, RawQueues, Work};

/// Returns a correct send of no bytes.
fn empty_send(Pair { target, .. }: &Pair) -> Result<TxWqe> {
    let meta = TxMetaDesc {
        ctrl1: TxMetaDesc::META_DESC,
        ctrl2: TxMetaDesc::FIRST_AND_LAST | TxMetaDesc::COMP_REQ,
        dest_qp_num: target.qp.az::<u16>().into(),
        ah: target.ah.number()?.into(),
        qkey: target.qkey.into(),
        ..TxMetaDesc::default()
    };
    Ok(TxWqe { meta, ..TxWqe::default() })
}

/// Lets `write` use the sender's ring, and describes what follows.
fn after(write: impl FnOnce(&RawQueues, TxWqe) -> Result<()>) -> Result<String> {
    let pair = Pair::open()?;
    let raw = pair.sender.qp.raw(&pair.sender.send_cq)?;
    pair.post_receive()?;
    write(&raw, empty_send(&pair)?)?;
    let started = Instant::now();
    while raw.first_status().is_none()
        && pair.sender.qp.state()? == QpState::Rts
        && started.elapsed() < PATIENCE
    {}
    std::thread::sleep(QUIET);
    let status = raw.first_status().map_or("no completion".into(), |status| format!("status {status}"));
    Ok(format!("{status}, and the QP is in {}", pair.sender.qp.state()?))
}

pub fn malformed_wqe(reply: &mut Reply) -> Result<()> {
    let mut ask = |what: &str, spoil: fn(&mut TxMetaDesc)| {
        let outcome = after(|raw, mut wqe| {
            spoil(&mut wqe.meta);
            raw.write_wqe(0, &wqe).map(|()| raw.ring_send_doorbell(1))
        });
        outcome.map(|outcome| reply.answer(what, outcome))
    };
    ask("a correct WQE", |_| {})?;
    ask("a WQE without the meta bit", |meta| meta.ctrl1 = 0)?;
    ask("a WQE that is not marked as last", |meta| meta.ctrl2 &= !TxMetaDesc::LAST)?;
    ask("a WQE with an unknown operation", |meta| meta.ctrl1 |= TxMetaDesc::OP_TYPE)
}

pub fn doorbells(reply: &mut Reply) -> Result<()> {
    let overrun = after(|raw, _| {
        raw.ring_send_doorbell(raw.send_queue().num_entries + 1);
        Ok(())
    });
    reply.answer("a send doorbell past the ring", overrun?);
    if Device::open()?.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY) {
        let pair = Pair::with(Options { rnr_retry: Some(0), ..Options::default() }, Options::default())?;
        pair.receiver.qp.raw(&pair.receiver.send_cq)?.ring_receive_doorbell(u16::MAX.into());
        reply.answer("a send after a receive doorbell past the ring", pair.attempt(Work::Send, 8)?);
    }
    Ok(())
}

pub fn long_batch(reply: &mut Reply) -> Result<()> {
    let outcome = after(|raw, wqe| {
        let queue = raw.send_queue();
        let count = (queue.max_batch + 1).min(queue.num_entries);
        (0..count).try_for_each(|index| raw.write_wqe(index, &wqe))?;
        std::thread::sleep(QUIET);
        raw.ring_send_doorbell(count);
        Ok(())
    });
    reply.answer("one WQE more than max_batch before a doorbell", outcome?);
    Ok(())
}
