//! Turns each admin command into the card's typed call, and its result into a response.

use std::fmt::Debug;

use az::{Az, WrappingAs};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bars::{DOORBELLS, SEND_RINGS};
use super::registers::DMA_ADDRESS_BITS;
use super::{Bus, EqPlatform, PciDevice};
use crate::abi::admin::{
    AqCommonDesc, CounterModifyOp, CtrlBuffInfo, Opcode, QpType, RegMrResp, ResponseData,
};
use crate::abi::{Access, CounterNumber, CqNumber, Key, QpEvents, QpNumber, QpState, Transport, admin};
use crate::card::CounterChange;
use crate::error::{AdminError, require, require_support};
use crate::objects::{CqConfig, Layout, MrConfig, PageList, PageSpan, QpChange, QpConfig, WorkQueue};
use crate::platform::{Address, Extent, Memory, ResourceAllocator, shared_bytes};
use crate::profile::Resource;

/// A handle is opaque, so a driver that passes a QP's number for it must fail.
const HANDLE_TAG: u32 = 0x5100_0000;

pub(super) struct Command<'a> {
    pub opcode: Opcode,
    pub flags: u8,
    pub payload: &'a [u8],
}

impl Command<'_> {
    pub fn arguments<T: FromBytes + Debug>(&self) -> T {
        let (arguments, _) = T::read_from_prefix(self.payload).expect("every layout fits a short command");
        tracing::debug!("arguments {arguments:?}");
        arguments
    }
}

pub(super) struct Response(pub ResponseData);

pub(super) fn respond(value: impl IntoBytes + Immutable + Debug) -> Response {
    let mut response = ResponseData::default();
    value.write_to_prefix(response.as_mut_bytes()).expect("every layout fits a completion");
    tracing::debug!("completion {value:?}");
    Response(response)
}

fn narrow(value: u32, what: &'static str) -> Result<u16, AdminError> {
    value.try_into().map_err(|_| AdminError::OutOfRange { what, value: value.into() })
}

fn qp_of(handle: u32) -> Result<QpNumber, AdminError> {
    let number: u16 = handle.wrapping_as();
    require(handle == HANDLE_TAG | u32::from(number), "QP handle", handle)?;
    Ok(QpNumber(number))
}

fn counter_of(handle: u32) -> Result<CounterNumber, AdminError> {
    narrow(handle, "counter handle").map(CounterNumber)
}

fn mr_response(key: Key, interconnect: Option<u8>) -> Response {
    let all_valid = RegMrResp::RECV_IC_ID | RegMrResp::RDMA_READ_IC_ID | RegMrResp::RDMA_RECV_IC_ID;
    let id = interconnect.unwrap_or(0);
    respond(RegMrResp {
        l_key: key,
        r_key: key,
        validity: if interconnect.is_some() { all_valid } else { 0 },
        recv_ic_id: id,
        rdma_read_ic_id: id,
        rdma_recv_ic_id: id,
    })
}

impl PciDevice {
    pub(super) fn execute(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: &Command,
    ) -> Result<Response, AdminError> {
        tracing::debug!("command {}", command.opcode);
        let card = &mut self.card;
        let platform = &EqPlatform { bus, events: &self.events };
        Ok(match command.opcode {
            Opcode::GetFeature => self.get_feature(command.arguments())?,
            Opcode::SetFeature => self.set_feature(bus, command.arguments()).map(respond)?,
            Opcode::GetStats => self.get_statistics(bus, command.arguments())?,
            Opcode::Service => return Err(AdminError::Unsupported("service commands")),

            Opcode::AllocUar => card.alloc_uar(allocator).map(respond)?,
            Opcode::DeallocUar => card.dealloc_uar(allocator, command.arguments()).map(respond)?,
            Opcode::AllocPd => card.alloc_pd(allocator).map(respond)?,
            Opcode::DeallocPd => card.dealloc_pd(allocator, command.arguments()).map(respond)?,
            Opcode::CreateEq => self.events.get_mut().create(command.arguments()).map(respond)?,
            Opcode::DestroyEq => self.events.get_mut().destroy(command.arguments()).map(respond)?,

            Opcode::CreateAh => {
                let admin::CreateAhCmd { dest_addr, pd, .. } = command.arguments();
                card.create_ah(platform, allocator, pd, dest_addr).map(respond)?
            }
            Opcode::DestroyAh => {
                let admin::DestroyAhCmd { ah, pd } = command.arguments();
                card.destroy_ah(platform, allocator, pd, ah).map(respond)?
            }

            Opcode::RegMr => {
                let key = self.register_mr(bus, allocator, command)?;
                mr_response(key, self.card.interconnect(bus.memory(), key))
            }
            Opcode::AllocMr => {
                let admin::AllocMrCmd { pd, max_pages, .. } = command.arguments();
                mr_response(card.alloc_mr(allocator, pd, max_pages)?, None)
            }
            Opcode::DeregMr => card.deregister_mr(platform, allocator, command.arguments()).map(respond)?,

            Opcode::CreateCq => self.create_cq(bus, allocator, command.arguments()).map(respond)?,
            Opcode::DestroyCq => {
                let cq = command.arguments();
                card.destroy_cq(allocator, cq)?;
                self.events.get_mut().routes.remove(&cq);
                self.bars.cqs.release(cq);
                respond(())
            }

            Opcode::CreateQp => self.create_qp(bus, allocator, command.arguments()).map(respond)?,
            Opcode::ModifyQp => {
                let arguments: admin::ModifyQpCmd = command.arguments();
                card.modify_qp(platform, qp_of(arguments.qp_handle)?, decode_change(arguments)?)
                    .map(respond)?
            }
            Opcode::QueryQp => {
                let found = card.query_qp(qp_of(command.arguments())?)?;
                respond(admin::QueryQpResp {
                    qp_state: found.state as u32,
                    qkey: found.qkey,
                    sq_psn: found.sq_psn,
                    sq_draining: found.sq_draining.into(),
                    rnr_retry: found.rnr_retry,
                    reserved2: 0,
                })
            }
            Opcode::DestroyQp => {
                let qp = qp_of(command.arguments())?;
                card.destroy_qp(platform, allocator, qp)?;
                self.bars.qps.release(qp);
                respond(())
            }

            Opcode::CreateEventCounter => {
                let admin::CreateEventCounterCmd { uar, paddr, .. } = command.arguments();
                card.create_counter(platform, allocator, uar, Address::host(paddr)).map(respond)?
            }
            Opcode::DestroyEventCounter => {
                card.destroy_counter(allocator, counter_of(command.arguments())?).map(respond)?
            }
            Opcode::ModifyEventCounter => {
                let admin::ModifyEventCounterCmd { cntr_handle, operation, value, .. } = command.arguments();
                let operation = CounterModifyOp::from_repr(operation).ok_or(AdminError::OutOfRange {
                    what: "operation on a counter",
                    value: operation.into(),
                })?;
                let change = match operation {
                    CounterModifyOp::Set => CounterChange::Set(value),
                    CounterModifyOp::Add => CounterChange::Add(value),
                };
                card.change_counter(platform, counter_of(cntr_handle)?, change).map(respond)?
            }
            Opcode::AttachEventCounter => {
                let (counter, qp, events) = decode_attachment(command.arguments())?;
                card.attach_counter(counter, qp, events).map(respond)?
            }
            Opcode::DetachEventCounter => {
                let (counter, qp, events) = decode_attachment(command.arguments())?;
                card.detach_counter(counter, qp, events).map(respond)?
            }
        })
    }

    fn register_mr(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: &Command,
    ) -> Result<Key, AdminError> {
        let admin::RegMrCmd { pd, pbl, mr_length: length, flags, permissions, iova, .. } =
            command.arguments();
        let access = Access::from_bits(permissions)
            .ok_or(AdminError::OutOfRange { what: "set of permissions", value: permissions.into() })?;
        let is_relaxed = flags & admin::RegMrCmd::RELAXED_ORDERING_ENABLE != 0;
        require_support(is_relaxed, self.card.profile().capabilities.relaxed_ordering, "relaxed ordering")?;
        let (layout, page_shift) = if flags & admin::RegMrCmd::MEM_ADDR_PHY_MODE_EN != 0 {
            // Nothing is translated, so the MR counts as one page.
            (Layout::Extents(vec![Extent { start: Address::host(iova), length }]), DMA_ADDRESS_BITS)
        } else {
            let page_shift = flags & admin::RegMrCmd::PHYS_PAGE_SIZE_SHIFT;
            let span = PageSpan::new(iova, length, page_shift)?;
            // A list that the card has no room for is not read.
            allocator.take(Resource::Page, span.pages)?;
            allocator.give_back(Resource::Page, span.pages);
            let (buffer, _) = CtrlBuffInfo::read_from_prefix(pbl.as_bytes()).expect("it is shorter");
            let list = if command.flags & AqCommonDesc::CTRL_DATA == 0 {
                PageList::Inline(&pbl)
            } else if command.flags & AqCommonDesc::CTRL_DATA_INDIRECT == 0 {
                PageList::Direct {
                    at: buffer.address,
                    room: u64::from(buffer.length) / size_of::<u64>() as u64,
                }
            } else {
                PageList::Chained { first_chunk: buffer.address }
            };
            (span.layout(bus.memory(), list)?, page_shift)
        };
        self.card.register_mr(allocator, &MrConfig { pd, iova, layout, page_shift, access })
    }

    fn create_cq(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: admin::CreateCqCmd,
    ) -> Result<admin::CreateCqResp, AdminError> {
        let admin::CreateCqCmd { cq_caps_1, cq_caps_2, sub_cq_depth, eqn, cq_ba, num_sub_cqs, uar, .. } =
            command;
        if cq_caps_1 & !admin::CreateCqCmd::INTERRUPT_MODE_ENABLED != 0 {
            return Err(AdminError::Unsupported("such a mode of CQ, or rings at virtual addresses"));
        }
        let interrupts = cq_caps_1 != 0;
        if interrupts {
            self.events.get_mut().require(eqn)?;
        }
        let slot = self.bars.cqs.find_free(Resource::Cq)?;
        let doorbell = self.bars.cq_doorbell(slot, interrupts);
        let config = CqConfig {
            uar,
            ring: Address::host(cq_ba),
            sub_cqs: num_sub_cqs,
            depth: sub_cq_depth.into(),
            entry_size: u32::from(admin::WORD_SIZE)
                * u32::from(cq_caps_2 & admin::CreateCqCmd::CQ_ENTRY_SIZE_WORDS),
            doorbell: Address { backing: DOORBELLS, offset: doorbell },
            interrupts,
            source_gid: cq_caps_2 & admin::CreateCqCmd::SET_SRC_ADDR != 0,
            long_request_ids: cq_caps_2 & admin::CreateCqCmd::SQ_COMP_64_BIT_REQ_ID != 0,
        };
        let number = self.card.create_cq(&EqPlatform { bus, events: &self.events }, allocator, config)?;
        self.bars.cqs.fill(slot, number);
        if interrupts {
            self.card.trap_cq_arms(number);
            self.events.get_mut().routes.insert(number, eqn);
        }
        Ok(admin::CreateCqResp {
            cq_idx: number,
            sub_cq_actual_depth: sub_cq_depth,
            db_offset: doorbell.az(),
            flags: admin::CreateCqResp::DB_VALID,
        })
    }

    fn create_qp(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: admin::CreateQpCmd,
    ) -> Result<admin::CreateQpResp, AdminError> {
        let admin::CreateQpCmd {
            flags, send_queue_ring_size, send_queue_depth, recv_queue_ring_size, ..
        } = command;
        if flags & !(admin::CreateQpCmd::UNSOLICITED_WRITE_RECV | admin::CreateQpCmd::SQ_64_BIT_REQ_ID) != 0 {
            return Err(AdminError::Unsupported("such QP flags, or rings at virtual addresses"));
        }
        let transport = match QpType::from_repr(command.qp_type) {
            Some(QpType::Ud) => Transport::Ud,
            Some(QpType::Srd) => Transport::Srd,
            None => return Err(AdminError::OutOfRange { what: "QP type", value: command.qp_type.into() }),
        };
        let slot = self.bars.qps.find_free(Resource::Qp)?;
        let send_ring = self.bars.send_ring(slot);
        let send_doorbell = self.bars.sq_doorbell(slot);
        let receive_doorbell = self.bars.rq_doorbell(slot);
        let in_bar = |backing, offset| Address { backing, offset };
        let config = QpConfig {
            uar: command.uar,
            pd: command.pd,
            transport,
            send_cq: CqNumber(narrow(command.send_cq_idx, "CQ number")?),
            receive_cq: CqNumber(narrow(command.recv_cq_idx, "CQ number")?),
            send_ring: WorkQueue::for_sends(
                in_bar(SEND_RINGS, send_ring),
                send_queue_ring_size,
                send_queue_depth,
                in_bar(DOORBELLS, send_doorbell),
            ),
            receive_ring: WorkQueue::for_receives(
                Address::host(command.rq_base_addr),
                recv_queue_ring_size,
                in_bar(DOORBELLS, receive_doorbell),
            ),
            service_level: command.sl,
            unsolicited_write_recv: flags & admin::CreateQpCmd::UNSOLICITED_WRITE_RECV != 0,
            long_request_ids: flags & admin::CreateQpCmd::SQ_64_BIT_REQ_ID != 0,
        };
        // The slot's last QP has left WQEs, which would hide those that are written and never announced.
        let blank = &mut vec![0; send_queue_ring_size.min(self.card.profile().max_llq_size) as usize];
        let _ = bus.memory().write(config.send_ring.start, shared_bytes(blank));
        let number = self.card.create_qp(&EqPlatform { bus, events: &self.events }, allocator, config)?;
        self.bars.qps.fill(slot, number);
        let [send_sub_cq_idx, recv_sub_cq_idx] = self.card.sub_cqs_of(number);
        Ok(admin::CreateQpResp {
            qp_handle: HANDLE_TAG | u32::from(number.0),
            qp_num: number,
            sq_db_offset: send_doorbell.az(),
            rq_db_offset: receive_doorbell.az(),
            llq_descriptors_offset: send_ring.az(),
            send_sub_cq_idx,
            recv_sub_cq_idx,
            ..Default::default()
        })
    }
}

/// The driver's idea of the current state is ignored: it is stale if the card has moved by itself.
fn decode_change(command: admin::ModifyQpCmd) -> Result<QpChange, AdminError> {
    let admin::ModifyQpCmd { modify_mask, qp_state: state, qkey, sq_psn, rnr_retry, .. } = command;
    require(modify_mask & !admin::ModifyQpCmd::ALL == 0, "mask of QP attributes", modify_mask)?;
    let known_state = state.try_into().ok().and_then(QpState::from_repr);
    let known_state = known_state.ok_or(AdminError::OutOfRange { what: "QP state", value: state.into() });
    Ok(QpChange {
        state: (modify_mask & admin::ModifyQpCmd::QP_STATE != 0).then_some(known_state).transpose()?,
        qkey: (modify_mask & admin::ModifyQpCmd::QKEY != 0).then_some(qkey),
        sq_psn: (modify_mask & admin::ModifyQpCmd::SQ_PSN != 0).then_some(sq_psn),
        rnr_retry: (modify_mask & admin::ModifyQpCmd::RNR_RETRY != 0).then_some(rnr_retry),
    })
}

fn decode_attachment(
    command: admin::AttachDetachEventCounterCmd,
) -> Result<(CounterNumber, QpNumber, QpEvents), AdminError> {
    let admin::AttachDetachEventCounterCmd { cntr_handle, attach_type, qp_handle, events, .. } = command;
    require(
        attach_type == admin::AttachDetachEventCounterCmd::ATTACH_QP_EVENTS,
        "kind of attachment",
        attach_type.into(),
    )?;
    require(QpEvents::from_bits(events).is_some(), "mask of events", events)?;
    Ok((counter_of(cntr_handle)?, qp_of(qp_handle)?, QpEvents::from_bits_retain(events)))
}
