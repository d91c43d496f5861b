//! Turns each admin command into the card's typed call, and its result into a response.

use std::fmt::Debug;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bars::{DOORBELLS, SEND_RINGS};
use super::registers::DMA_ADDRESS_BITS;
use super::{Bus, EqPlatform, PciDevice};
use crate::abi::admin::{CommandHead, ControlBuffer, Keys, Opcode};
use crate::abi::{Access, CounterNumber, CqNumber, Key, QpEvents, QpNumber, QpState, Transport, admin};
use crate::card::CounterChange;
use crate::error::{AdminError, require};
use crate::objects::{CqConfig, MrConfig, PageList, PageSpan, QpChange, QpConfig, WorkQueue};
use crate::platform::{Address, Extent, ResourceAllocator};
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

pub(super) struct Response(pub [u64; 7]);

pub(super) fn respond(value: impl IntoBytes + Immutable + Debug) -> Response {
    let mut response = [0; 7];
    value.write_to_prefix(response.as_mut_bytes()).expect("every layout fits a completion");
    tracing::debug!("completion {value:?}");
    Response(response)
}

fn narrow(value: u32, what: &'static str) -> Result<u16, AdminError> {
    require(value <= u16::MAX.into(), what, value).map(|()| value as u16)
}

fn qp_of(handle: u32) -> Result<QpNumber, AdminError> {
    require(handle & !0xffff == HANDLE_TAG, "QP handle", handle).map(|()| QpNumber(handle as u16))
}

fn counter_of(handle: u32) -> Result<CounterNumber, AdminError> {
    narrow(handle, "counter handle").map(CounterNumber)
}

fn keys(key: Key, interconnect: Option<u8>) -> Response {
    respond(Keys {
        lkey: key,
        rkey: key,
        validity: interconnect.map_or(0, |_| 0b111),
        interconnects: [interconnect.unwrap_or(0); 3],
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
        let (card, platform) = (&mut self.card, &EqPlatform { bus, events: &self.events });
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
                let admin::CreateAh { destination, pd } = command.arguments();
                card.create_ah(allocator, pd, destination).map(respond)?
            }
            Opcode::DestroyAh => {
                let admin::DestroyAh { ah, pd } = command.arguments();
                card.destroy_ah(platform, allocator, pd, ah).map(respond)?
            }

            Opcode::RegMr => {
                let key = self.register_mr(bus, allocator, command)?;
                keys(key, self.card.interconnect(bus.memory(), key))
            }
            Opcode::AllocMr => {
                let admin::AllocMr { pd, max_pages, .. } = command.arguments();
                keys(card.alloc_mr(allocator, pd, max_pages)?, None)
            }
            Opcode::DeregMr => card.deregister_mr(platform, allocator, command.arguments()).map(respond)?,

            Opcode::CreateCq => self.create_cq(bus, allocator, command.arguments()).map(respond)?,
            Opcode::DestroyCq => {
                let cq = command.arguments();
                card.destroy_cq(allocator, cq)?;
                self.events.get_mut().routes.remove(&cq);
                self.bars.cqs.vacate(cq);
                respond(())
            }

            Opcode::CreateQp => self.create_qp(bus, allocator, command.arguments()).map(respond)?,
            Opcode::ModifyQp => {
                let arguments: admin::ModifyQp = command.arguments();
                card.modify_qp(platform, qp_of(arguments.handle)?, decode_change(arguments)?).map(respond)?
            }
            Opcode::QueryQp => {
                let found = card.query_qp(qp_of(command.arguments())?)?;
                respond(admin::QpQueried {
                    state: found.state as u32,
                    qkey: found.qkey,
                    sq_psn: found.sq_psn,
                    sq_draining: found.sq_draining.into(),
                    rnr_retry: found.rnr_retry,
                })
            }
            Opcode::DestroyQp => {
                let qp = qp_of(command.arguments())?;
                card.destroy_qp(allocator, qp)?;
                self.bars.qps.vacate(qp);
                respond(())
            }

            Opcode::CreateEventCounter => {
                let admin::CreateCounter { uar, address, .. } = command.arguments();
                card.create_counter(platform, allocator, uar, Address::host(address)).map(respond)?
            }
            Opcode::DestroyEventCounter => {
                card.destroy_counter(allocator, counter_of(command.arguments())?).map(respond)?
            }
            Opcode::ModifyEventCounter => {
                let admin::ModifyCounter { counter, operation, value, .. } = command.arguments();
                require(operation <= 1, "operation on a counter", operation.into())?;
                let change =
                    if operation == 0 { CounterChange::Set(value) } else { CounterChange::Add(value) };
                card.change_counter(platform, counter_of(counter)?, change).map(respond)?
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
        let admin::RegMr { pd, pages, length, flags, permissions, iova, .. } = command.arguments();
        let access = Access::from_bits(permissions)
            .ok_or(AdminError::OutOfRange { what: "set of permissions", value: permissions.into() })?;
        let (extents, page_shift) = if flags & admin::RegMr::PHYSICAL != 0 {
            // Nothing is translated, so it counts as one page.
            (vec![Extent { start: Address::host(iova), length }], DMA_ADDRESS_BITS)
        } else {
            let page_shift = flags & admin::RegMr::PAGE_SHIFT;
            let span = PageSpan::new(iova, length, page_shift)?;
            // A list that the card has no room for is not read.
            allocator.take(Resource::Page, span.pages)?;
            allocator.give_back(Resource::Page, span.pages);
            let (buffer, _) = ControlBuffer::read_from_prefix(pages.as_bytes()).expect("it is shorter");
            let list = match (
                command.flags & CommandHead::HAS_BUFFER,
                command.flags & CommandHead::BUFFER_IS_CHAINED,
            ) {
                (0, _) => PageList::Inline(&pages),
                (_, 0) => PageList::Direct { at: buffer.address, room: u64::from(buffer.length) / 8 },
                _ => PageList::Chained { first_chunk: buffer.address },
            };
            (span.extents(bus.memory(), list)?, page_shift)
        };
        self.card.register_mr(allocator, &MrConfig { pd, iova, extents, page_shift, access })
    }

    fn create_cq(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: admin::CreateCq,
    ) -> Result<admin::CqCreated, AdminError> {
        let admin::CreateCq { mode, format, depth, eq, ring, sub_cqs, uar, .. } = command;
        if mode & !admin::CreateCq::MODE_INTERRUPTS != 0 {
            return Err(AdminError::Unsupported("such a mode of CQ, or rings at virtual addresses"));
        }
        require(sub_cqs == 1, "number of sub-CQs", sub_cqs.into())?;
        let interrupts = mode != 0;
        if interrupts {
            self.events.get_mut().require(eq)?;
        }
        let slot = self.bars.cqs.vacancy(Resource::Cq)?;
        let doorbell = self.bars.cq_doorbell(slot, interrupts);
        let config = CqConfig {
            uar,
            ring: Address::host(ring),
            depth: depth.into(),
            entry_size: 4 * u32::from(format & admin::CreateCq::FORMAT_ENTRY_WORDS),
            doorbell: Address { backing: DOORBELLS, offset: doorbell },
            interrupts,
            source_gid: format & admin::CreateCq::FORMAT_SOURCE_GID != 0,
            long_request_ids: format & admin::CreateCq::FORMAT_LONG_REQUEST_IDS != 0,
        };
        let number = self.card.create_cq(&EqPlatform { bus, events: &self.events }, allocator, config)?;
        self.bars.cqs.fill(slot, number);
        if interrupts {
            self.card.trap_cq_arms(number);
            self.events.get_mut().routes.insert(number, eq);
        }
        Ok(admin::CqCreated { number, depth, doorbell: doorbell as u32, doorbell_is_valid: 1 })
    }

    fn create_qp(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        command: admin::CreateQp,
    ) -> Result<admin::QpCreated, AdminError> {
        let admin::CreateQp { flags, send_ring_size, send_depth, receive_ring_size, .. } = command;
        if flags & !(admin::CreateQp::UNSOLICITED_WRITE_RECV | admin::CreateQp::LONG_REQUEST_IDS) != 0 {
            return Err(AdminError::Unsupported("such QP flags, or rings at virtual addresses"));
        }
        let transport = match command.transport {
            admin::CreateQp::UD => Transport::Ud,
            admin::CreateQp::SRD => Transport::Srd,
            other => return Err(AdminError::OutOfRange { what: "QP type", value: other.into() }),
        };
        let slot = self.bars.qps.vacancy(Resource::Qp)?;
        let (send_ring, [send_doorbell, receive_doorbell]) =
            (self.bars.send_ring(slot), self.bars.qp_doorbells(slot));
        let in_bar = |backing, offset| Address { backing, offset };
        let config = QpConfig {
            uar: command.uar,
            pd: command.pd,
            transport,
            send_cq: CqNumber(narrow(command.send_cq, "CQ number")?),
            receive_cq: CqNumber(narrow(command.receive_cq, "CQ number")?),
            send_ring: WorkQueue::for_sends(
                in_bar(SEND_RINGS, send_ring),
                send_ring_size,
                send_depth,
                in_bar(DOORBELLS, send_doorbell),
            ),
            receive_ring: WorkQueue::for_receives(
                Address::host(command.receive_ring),
                receive_ring_size,
                in_bar(DOORBELLS, receive_doorbell),
            ),
            unsolicited_write_recv: flags & admin::CreateQp::UNSOLICITED_WRITE_RECV != 0,
            long_request_ids: flags & admin::CreateQp::LONG_REQUEST_IDS != 0,
        };
        let number = self.card.create_qp(&EqPlatform { bus, events: &self.events }, allocator, config)?;
        self.bars.qps.fill(slot, number);
        Ok(admin::QpCreated {
            handle: HANDLE_TAG | u32::from(number.0),
            number,
            send_doorbell: send_doorbell as u32,
            receive_doorbell: receive_doorbell as u32,
            send_ring: send_ring as u32,
            ..Default::default()
        })
    }
}

/// The driver's idea of the current state is ignored: it is stale if the card has moved by itself.
fn decode_change(command: admin::ModifyQp) -> Result<QpChange, AdminError> {
    let admin::ModifyQp { mask, state, qkey, sq_psn, rnr_retry, .. } = command;
    require(mask < 1 << 6, "mask of QP attributes", mask)?;
    let known_state = state.try_into().ok().and_then(QpState::from_repr);
    let known_state = known_state.ok_or(AdminError::OutOfRange { what: "QP state", value: state.into() });
    Ok(QpChange {
        state: (mask & admin::ModifyQp::STATE != 0).then_some(known_state).transpose()?,
        qkey: (mask & admin::ModifyQp::QKEY != 0).then_some(qkey),
        sq_psn: (mask & admin::ModifyQp::SQ_PSN != 0).then_some(sq_psn),
        rnr_retry: (mask & admin::ModifyQp::RNR_RETRY != 0).then_some(rnr_retry),
    })
}

fn decode_attachment(
    command: admin::AttachCounter,
) -> Result<(CounterNumber, QpNumber, QpEvents), AdminError> {
    let admin::AttachCounter { counter, kind, qp_handle, events, .. } = command;
    require(kind == 0, "kind of attachment", kind.into())?;
    require(QpEvents::from_bits(events).is_some(), "mask of events", events)?;
    Ok((counter_of(counter)?, qp_of(qp_handle)?, QpEvents::from_bits_retain(events)))
}
