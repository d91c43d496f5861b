//! An SRD queue pair that talks to itself, with all that it needs.

use anyhow::Result;
use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::{DOORBELL_BAR, Feature, Opcode, RING_BAR, RegMrResp};
use softefa_device_model::abi::io::{CqDoorbell, Cqe, NARROW_WQE, RxDesc, TxBufDesc, TxMetaDesc, TxWqe};
use softefa_device_model::abi::regs::{self, Register};
use softefa_device_model::abi::{Access, AhNumber, EqNumber, Key, PdNumber, QpState, UarNumber, admin};
use zerocopy::IntoBytes;

use crate::platform::PAGE;
use crate::{DMA_BASE, DMA_BYTES, Driver, Platform};

pub const DEPTH: u32 = 16;
pub const EVENT_VECTOR: u8 = 1;
const QKEY: u32 = 7;

pub struct Endpoint<'a> {
    platform: &'a Platform,
    pub uar: UarNumber,
    pub pd: PdNumber,
    pub cq: admin::CreateCqResp,
    pub qp: admin::CreateQpResp,
    /// This key covers all of the driver's memory, by the card's addresses.
    pub key: Key,
    pub events: u64,
    ah: AhNumber,
    completions: u64,
    receives: u64,
    sent: u32,
    received: u32,
    completed: u32,
}

impl<'a> Endpoint<'a> {
    /// Creates an endpoint, whose queue pair is in RESET.
    pub fn create(driver: &mut Driver<'a>) -> Result<Self> {
        let platform = driver.platform;
        let [events, completions, receives] = std::array::from_fn(|_| platform.page());
        let (uar, pd) = (driver.command(Opcode::AllocUar, ())?, driver.command(Opcode::AllocPd, ())?);
        let dest_addr = driver.feature::<admin::FeatureNetworkAttrDesc>(Feature::NetworkAttr)?.addr;
        let ah = driver.command(Opcode::CreateAh, admin::CreateAhCmd { dest_addr, pd, reserved: 0 })?;
        let (flags, permissions) = (admin::RegMrCmd::MEM_ADDR_PHY_MODE_EN, Access::all().bits());
        let all_memory = admin::RegMrCmd {
            pd,
            iova: DMA_BASE,
            mr_length: DMA_BYTES,
            flags,
            permissions,
            ..Default::default()
        };
        let key = driver.command::<RegMrResp>(Opcode::RegMr, all_memory)?.l_key;

        let eq = admin::CreateEqCmd {
            depth: DEPTH.az(),
            msix_vec: EVENT_VECTOR,
            caps: size_of::<admin::Eqe>().az::<u8>() / admin::WORD_SIZE,
            ba: events,
            event_bitmask: admin::CreateEqCmd::COMPLETION_EVENTS,
            reserved: 0,
        };
        let eq: EqNumber = driver.command(Opcode::CreateEq, eq)?;
        driver.write(Register::EqDb, regs::EQ_DB_ARM | regs::EQ_DB_EQN.with(eq.0));
        let cq = admin::CreateCqCmd {
            cq_caps_1: admin::CreateCqCmd::INTERRUPT_MODE_ENABLED,
            cq_caps_2: (Cqe::WIDE.az::<u8>() / admin::WORD_SIZE) | admin::CreateCqCmd::SQ_COMP_64_BIT_REQ_ID,
            sub_cq_depth: DEPTH.az(),
            eqn: eq,
            cq_ba: completions,
            num_sub_cqs: 1,
            uar,
            ..Default::default()
        };
        let cq: admin::CreateCqResp = driver.command(Opcode::CreateCq, cq)?;
        let qp = admin::CreateQpCmd {
            pd,
            uar,
            qp_type: admin::QpType::Srd as u8,
            flags: admin::CreateQpCmd::SQ_64_BIT_REQ_ID,
            send_cq_idx: cq.cq_idx.0.into(),
            recv_cq_idx: cq.cq_idx.0.into(),
            send_queue_depth: DEPTH,
            send_queue_ring_size: DEPTH * NARROW_WQE,
            rq_base_addr: receives,
            recv_queue_depth: DEPTH,
            recv_queue_ring_size: DEPTH * size_of::<RxDesc>().az::<u32>(),
            ..Default::default()
        };
        let qp = driver.command(Opcode::CreateQp, qp)?;
        Ok(Self {
            platform,
            uar,
            pd,
            cq,
            qp,
            key,
            events,
            ah,
            completions,
            receives,
            sent: 0,
            received: 0,
            completed: 0,
        })
    }

    pub fn make_ready(self, driver: &mut Driver) -> Result<Self> {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            let modify_mask = admin::ModifyQpCmd::QP_STATE | admin::ModifyQpCmd::QKEY;
            let change = admin::ModifyQpCmd {
                modify_mask,
                qp_handle: self.qp.qp_handle,
                qp_state: state as u32,
                qkey: QKEY,
                ..Default::default()
            };
            driver.command::<()>(Opcode::ModifyQp, change)?;
        }
        Ok(self)
    }

    /// Writes a doorbell. It takes a count of entries, which never goes back.
    pub fn ring(&self, doorbell: u32, value: u32) {
        self.platform.function.write(DOORBELL_BAR, doorbell.into(), value.as_bytes());
    }

    pub fn post_receive(&mut self, page: u64) {
        let descriptor = RxDesc {
            address: page.into(),
            req_id: 0.into(),
            length: PAGE.az::<u16>().into(),
            lkey_ctrl: (self.key.0 | RxDesc::FIRST | RxDesc::LAST).into(),
        };
        self.platform.store(
            self.receives + u64::from(self.received % DEPTH) * size_of_val(&descriptor) as u64,
            &descriptor,
        );
        self.received += 1;
        self.ring(self.qp.rq_db_offset, self.received);
    }

    /// Posts a WQE to the send ring, which is in the card's own memory. `data` follows the WQE's header.
    pub fn post(&mut self, opcode: u8, id: u64, data: &[u8]) {
        let [req_id, req_id_ex @ ..] = [0, 16, 32, 48].map(|shift| (id >> shift).wrapping_as::<u16>().into());
        let meta = TxMetaDesc {
            req_id,
            req_id_ex,
            ctrl1: TxMetaDesc::META_DESC | opcode,
            ctrl2: TxMetaDesc::FIRST_AND_LAST | TxMetaDesc::COMP_REQ | u8::from(self.sent & DEPTH != 0),
            dest_qp_num: self.qp.qp_num.0.into(),
            length: 1.into(),
            ah: self.ah.0.into(),
            qkey: QKEY.into(),
            ..Default::default()
        };
        let mut wqe = TxWqe { meta, ..Default::default() };
        wqe.data.as_mut_bytes()[..data.len()].copy_from_slice(data);
        let slot = self.qp.llq_descriptors_offset + self.sent % DEPTH * NARROW_WQE;
        self.platform.function.write(RING_BAR, slot.into(), &wqe.as_bytes()[..NARROW_WQE as usize]);
        self.sent += 1;
        self.ring(self.qp.sq_db_offset, self.sent);
    }

    pub fn buffer(key: Key, address: u64, length: u32) -> TxBufDesc {
        TxBufDesc { length: length.into(), key: key.0.into(), address: address.into() }
    }

    pub fn next_completion(&mut self) -> Result<Cqe> {
        let (slot, phase) = (self.completed % DEPTH, u8::from(self.completed & DEPTH == 0));
        self.completed += 1;
        let at = self.completions + u64::from(slot * Cqe::WIDE);
        self.platform.await_entry("completion", at, |cqe: Cqe| cqe.flags & Cqe::PHASE == phase)
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) {
        self.ring(self.cq.db_offset, CqDoorbell::ARM | self.completed);
    }
}
