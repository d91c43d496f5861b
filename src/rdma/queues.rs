//! Completion queues and queue pairs.
#![allow(unsafe_code, reason = "passes objects to libibverbs, and calls the functions in them")]

use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use az::Az;
use rustix::event::{PollFd, PollFlags};
use softefa_device_model::abi::QpState;
use softefa_device_model::abi::io::{Cqe, NARROW_WQE, TxWqe};
use softefa_fabric::topology::ibdev::PORT;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::abi::*;
use super::device::{Ah, Counter, Device, Pd};
use super::library::{self, Object, status};

const LACKING: &str = "libefa lacks an operation";

impl Device {
    fn operations(&self) -> ibv_context {
        // SAFETY: it is a context.
        unsafe { (self.context.pointer as *const ibv_context).read() }
    }

    pub fn cq(&self, depth: u32, has_events: bool) -> Result<Cq> {
        let context = &self.context;
        let takes_unsolicited = self.has(EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV);
        let wc_flags = if takes_unsolicited { EFADV_WC_EX_WITH_IS_UNSOLICITED } else { 0 };
        let efa = efadv_cq_init_attr { wc_flags, ..FromZeros::new_zeroed() };
        // SAFETY: it is a context, the size is the structure's, and both new objects are ours to destroy.
        unsafe {
            let channel =
                has_events.then(|| library::ibv_create_comp_channel(context.pointer)).transpose()?;
            let init =
                ibv_cq_init_attr_ex { cqe: depth, channel: channel.unwrap_or(0), ..FromZeros::new_zeroed() };
            let channel = channel.map(|it| Object::own(it, "ibv_destroy_comp_channel", &[context]));
            let cq = library::efadv_create_cq(context.pointer, &init, &efa, size_of_val(&efa).az())?;
            let object = Object::own(cq, "ibv_destroy_cq", &[channel.as_ref().unwrap_or(context)]);
            Ok(Cq { object, channel, device: self.clone() })
        }
    }
}

#[derive(Clone)]
pub struct Cq {
    object: Rc<Object>,
    channel: Option<Rc<Object>>,
    device: Device,
}

impl Cq {
    /// Polls until there is a completion, or for as long as `patience`.
    pub fn next(&self, patience: Duration) -> Result<Option<ibv_wc>> {
        let (poll, started) = (self.device.operations().poll_cq.context(LACKING)?, Instant::now());
        loop {
            let (mut completion, is_last_try) = (FromZeros::new_zeroed(), started.elapsed() >= patience);
            // SAFETY: it is a CQ, and there is room for one completion.
            match unsafe { poll(self.object.pointer, 1, &mut completion) } {
                0 if is_last_try => return Ok(None),
                0 => {}
                1 => return Ok(Some(completion)),
                error => _ = status("ibv_poll_cq", error)?,
            }
        }
    }

    /// Arms the CQ, and says whether an event follows within `patience`.
    pub fn arm_and_wait(&self, patience: Duration) -> Result<bool> {
        let channel = self.channel.as_ref().context("the CQ has no channel")?.pointer;
        let arm = self.device.operations().req_notify_cq.context(LACKING)?;
        // SAFETY: these are a CQ and its channel, whose descriptor stays open while `self` lasts.
        unsafe {
            status("ibv_req_notify_cq", arm(self.object.pointer, 0))?;
            let fd = BorrowedFd::borrow_raw((*(channel as *const ibv_comp_channel)).fd);
            if rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&patience.try_into()?))? == 0
            {
                return Ok(false);
            }
            library::ibv_get_cq_event(channel, &mut 0, &mut 0)?;
            library::ibv_ack_cq_events(self.object.pointer, 1).map(|()| true)
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct QpOptions {
    pub is_datagram: bool,
    pub depth: u32,
    /// These are `EFADV_QP_FLAGS_*`.
    pub flags: u16,
    pub service_level: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Work {
    Send,
    Read,
    Write,
    #[strum(to_string = "write with immediate data")]
    WriteWithImmediate,
}

/// Where a request goes.
#[derive(Clone)]
pub struct Target {
    pub ah: Ah,
    pub qp: u32,
    pub qkey: u32,
    pub rkey: u32,
    pub address: u64,
}

pub struct Qp {
    object: Rc<Object>,
    /// The QP must go first, since that is what detaches them.
    counters: Vec<Counter>,
    device: Device,
    /// The library has made the send queue this deep.
    pub depth: u32,
}

impl Pd {
    /// Makes a QP in state RESET, with every operation that the card has.
    pub fn qp(&self, [send_cq, receive_cq]: [&Cq; 2], options: QpOptions) -> Result<Qp> {
        let QpOptions { is_datagram, depth, flags, service_level } = options;
        let device = &self.device;
        let rdma = [
            (EFADV_DEVICE_ATTR_CAPS_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ),
            (
                EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE,
                IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
            ),
        ];
        let rdma = rdma.iter().filter(|&&(capability, _)| !is_datagram && device.has(capability));
        let mut init = ibv_qp_init_attr_ex {
            send_cq: send_cq.object.pointer,
            recv_cq: receive_cq.object.pointer,
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: if is_datagram { IBV_QPT_UD } else { IBV_QPT_DRIVER },
            sq_sig_all: 1,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: self.object.pointer,
            send_ops_flags: rdma.fold(IBV_QP_EX_WITH_SEND, |all, (_, operations)| all | operations),
            ..FromZeros::new_zeroed()
        };
        let efa = efadv_qp_init_attr { flags, sl: service_level, ..FromZeros::new_zeroed() };
        // SAFETY: the objects are of their kinds, the size is the structure's, and the QP is ours to destroy.
        let object = unsafe {
            let qp = if is_datagram {
                library::ibv_create_qp_ex(device.context.pointer, &mut init)
            } else {
                library::efadv_create_qp_ex(device.context.pointer, &mut init, &efa, size_of_val(&efa).az())
            };
            Object::own(qp?, "ibv_destroy_qp", &[&self.object, &send_cq.object, &receive_cq.object])
        };
        Ok(Qp { object, counters: Vec::new(), device: device.clone(), depth: init.cap.max_send_wr })
    }
}

impl Qp {
    fn extended(&self) -> *mut ibv_qp_ex {
        self.object.pointer as _
    }

    pub fn number(&self) -> u32 {
        // SAFETY: a QP that was made with `send_ops_flags` is an extended one.
        unsafe { (*self.extended()).qp_num }
    }

    /// Makes one transition. INIT takes `qkey`, and RTS any `rnr_retry`.
    pub fn enter(&self, state: QpState, qkey: u32, rnr_retry: Option<u8>) -> Result<()> {
        let mask = match state {
            QpState::Init => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            QpState::Rts => IBV_QP_SQ_PSN | rnr_retry.map_or(0, |_| IBV_QP_RNR_RETRY),
            _ => 0,
        };
        let rnr_retry = rnr_retry.unwrap_or(0);
        let attributes = ibv_qp_attr {
            qp_state: state as u32,
            qkey,
            port_num: PORT,
            rnr_retry,
            ..FromZeros::new_zeroed()
        };
        // SAFETY: it is a QP.
        unsafe { library::ibv_modify_qp(self.object.pointer, &attributes, IBV_QP_STATE | mask) }.map(drop)
    }

    pub fn state(&self) -> Result<QpState> {
        let mut attributes = ibv_qp_attr::new_zeroed();
        // SAFETY: it is a QP.
        unsafe {
            library::ibv_query_qp(
                self.object.pointer,
                &mut attributes,
                IBV_QP_STATE,
                &mut FromZeros::new_zeroed(),
            )
        }?;
        attributes.qp_state.try_into().ok().and_then(QpState::from_repr).context("the QP's state is unknown")
    }

    /// Says whether each aligned block of 128 bytes lands in order.
    pub fn keeps_blocks_in_order(&self) -> Result<bool> {
        let operation =
            if self.device.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) { IBV_WR_RDMA_WRITE } else { IBV_WR_SEND };
        // SAFETY: it is a QP.
        let caps = unsafe {
            library::ibv_query_qp_data_in_order(
                self.object.pointer,
                operation,
                IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS,
            )
        }?;
        Ok(caps & IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES != 0)
    }

    /// `operations` are `IBV_QP_ATTACH_COMP_CNTR_OP_*`.
    pub fn attach(&mut self, counter: &Counter, operations: u32) -> Result<()> {
        let attributes = ibv_qp_attach_comp_cntr_attr { _comp_mask: 0, op_mask: operations };
        self.counters.push(counter.clone());
        // SAFETY: these are a QP and a counter.
        unsafe { library::ibv_qp_attach_comp_cntr(self.object.pointer, counter.0.pointer, &attributes) }
            .map(drop)
    }

    pub fn receive(&self, buffer: ibv_sge) -> Result<()> {
        let post = self.device.operations().post_recv.context(LACKING)?;
        let request =
            ibv_recv_wr { sg_list: &raw const buffer as Pointer, num_sge: 1, ..FromZeros::new_zeroed() };
        // SAFETY: it is a QP, and the request points to one buffer.
        status("ibv_post_recv", unsafe { post(self.object.pointer, &request, &mut 0) }).map(drop)
    }

    /// Posts a request, whose `wr_id` is its length.
    pub fn post(&self, work: Work, local: ibv_sge, target: &Target) -> Result<()> {
        let (qp, &Target { rkey, address, .. }) = (self.object.pointer, target);
        // SAFETY: it is an extended QP, and these are its own functions in the order that they need.
        unsafe {
            ((*self.extended()).wr_id, (*self.extended()).wr_flags) =
                (local.length.into(), IBV_SEND_SIGNALED);
            let table = self.extended().read();
            table.wr_start.context(LACKING)?(qp);
            match work {
                Work::Send => table.wr_send.context(LACKING)?(qp),
                Work::Read => table.wr_rdma_read.context(LACKING)?(qp, rkey, address),
                Work::Write => table.wr_rdma_write.context(LACKING)?(qp, rkey, address),
                Work::WriteWithImmediate => table.wr_rdma_write_imm.context(LACKING)?(qp, rkey, address, 0),
            }
            table.wr_set_sge.context(LACKING)?(qp, local.lkey, local.addr, local.length);
            table.wr_set_ud_addr.context(LACKING)?(qp, target.ah.0.pointer, target.qp, target.qkey);
            status("ibv_wr_complete", table.wr_complete.context(LACKING)?(qp)).map(drop)
        }
    }

    /// Returns the rings themselves, as a GPU's kernel would use them.
    pub fn raw(&self, send_cq: &Cq) -> Result<RawQueues> {
        let ([mut send, mut receive], mut cq): ([efadv_wq_attr; 2], efadv_cq_attr) = FromZeros::new_zeroed();
        // SAFETY: these are a QP and a CQ, and the sizes are the structures'.
        unsafe {
            library::efadv_query_qp_wqs(
                self.object.pointer,
                &mut send,
                &mut receive,
                size_of::<efadv_wq_attr>().az(),
            )?;
            library::efadv_query_cq(send_cq.object.pointer, &mut cq, size_of::<efadv_cq_attr>().az())?;
        }
        Ok(RawQueues { send, receive, cq, _owners: [self.object.clone(), send_cq.object.clone()] })
    }
}

pub struct RawQueues {
    send: efadv_wq_attr,
    receive: efadv_wq_attr,
    cq: efadv_cq_attr,
    _owners: [Rc<Object>; 2],
}

impl RawQueues {
    pub fn send_queue(&self) -> efadv_wq_attr {
        self.send
    }

    pub fn write_wqe(&self, index: u32, wqe: &TxWqe) -> Result<()> {
        ensure!(
            index < self.send.num_entries && self.send.entry_size == NARROW_WQE,
            "the ring has no such entry"
        );
        let entry = (self.send.buffer + (index * NARROW_WQE) as usize) as *mut u64;
        for (position, word) in wqe.as_bytes()[..NARROW_WQE as usize].chunks(size_of::<u64>()).enumerate() {
            // SAFETY: the word is within the ring, which is mapped while its QP lasts.
            unsafe { entry.add(position).write_volatile(u64::from_ne_bytes(word.try_into()?)) };
        }
        Ok(())
    }

    pub fn ring_send_doorbell(&self, count: u32) {
        Self::ring(self.send, count);
    }

    pub fn ring_receive_doorbell(&self, count: u32) {
        Self::ring(self.receive, count);
    }

    fn ring(queue: efadv_wq_attr, count: u32) {
        // The ring of a real card is write-combining memory.
        fence(SeqCst);
        // SAFETY: the doorbell is mapped while its QP lasts.
        unsafe { (queue.doorbell as *mut u32).write_volatile(count) };
    }

    /// Returns the status in the first CQE, once there is one.
    pub fn first_status(&self) -> Option<u8> {
        // SAFETY: the ring is mapped while its CQ lasts, and has at least one entry.
        let head = unsafe { (self.cq.buffer as *const u32).read_volatile() };
        let mut cqe = [0; size_of::<Cqe>()];
        cqe[..size_of::<u32>()].copy_from_slice(&head.to_ne_bytes());
        Cqe::read_from_bytes(&cqe).ok().filter(|it| it.flags & Cqe::PHASE != 0).map(|it| it.status)
    }
}
