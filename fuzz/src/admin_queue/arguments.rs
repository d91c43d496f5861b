//! The arguments of each admin command, which mostly name objects that exist.

use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::{
    AenqGroup, AqCommonDesc, Chunk, CtrlBuffInfo, Opcode, PAGES_PER_LIST_PAGE, QpType,
};
use softefa_device_model::abi::{AhNumber, EqNumber, PdNumber, QpEvents, UarNumber, admin};
use zerocopy::IntoBytes;

use crate::bench::{self, Machine};
use crate::input::Input;

pub const PAGES_OF_TWO_CHUNKS: u64 = (Chunk::POINTERS * PAGES_PER_LIST_PAGE) as u64 + 1;
const PAGE: u64 = 4096;
const LAST_PAGE: u64 = 0u64.wrapping_sub(PAGE);
/// These addresses serve for whatever the card reads or writes later.
const BUFFERS: [u64; 3] = [0xd000, 0xe000, u64::MAX - 7];
const CHUNK: u64 = 0xf000;
/// This list is two pages long.
const PAGE_LIST: u64 = 0x1_0000;

#[derive(Default)]
pub struct Objects {
    /// These are the numbers of all other objects, oldest first, with the command that made each.
    numbers: Vec<(Opcode, u16)>,
    /// The newest comes first.
    qps: Vec<u32>,
    keys: Vec<u32>,
    /// This is the state of the newest queue pair, if all has gone well.
    state: u32,
}

fn one_of(input: &mut Input, known: &[u32]) -> u32 {
    input.number(if known.is_empty() { &[0] } else { known })
}

impl Objects {
    pub fn remember(&mut self, opcode: Opcode, response: u32) {
        match opcode {
            Opcode::CreateQp => {
                self.qps.insert(0, response);
                self.state = 0;
            }
            Opcode::ModifyQp => self.state += 1,
            Opcode::RegMr | Opcode::AllocMr => self.keys.insert(0, response),
            _ => self.numbers.push((opcode, response.wrapping_as())),
        }
    }

    /// Mostly returns the first object that `maker` has made, and sometimes the second.
    fn made_by(&self, maker: Opcode, input: &mut Input) -> u16 {
        let mut made = self.numbers.iter().filter(|(opcode, _)| *opcode == maker).map(|&(_, number)| number);
        let first = made.next().unwrap_or(0);
        input.number(&[first, first, first, made.next().unwrap_or(1)])
    }

    /// Returns the flags for a command's header, and its arguments.
    pub fn arguments(&self, opcode: Opcode, machine: &Machine, input: &mut Input) -> (u8, Vec<u8>) {
        use Opcode::*;
        let (pd, uar) = (PdNumber(self.made_by(AllocPd, input)), UarNumber(self.made_by(AllocUar, input)));
        let cntr_handle: u32 = self.made_by(CreateEventCounter, input).into();
        let bytes = match opcode {
            RegMr => return register_mr(pd, machine, input),
            CreateQp => {
                create_qp(pd, uar, [(); 2].map(|()| self.made_by(CreateCq, input)), input).as_bytes().into()
            }
            CreateCq => create_cq(uar, EqNumber(self.made_by(CreateEq, input)), input).as_bytes().into(),
            QueryQp | DestroyQp => one_of(input, &self.qps).as_bytes().into(),
            DeregMr => one_of(input, &self.keys).as_bytes().into(),
            ModifyQp => self.modify_qp(input).as_bytes().into(),
            CreateAh => {
                let dest_addr = bench::gid(input.number(&[2, 3]));
                admin::CreateAhCmd { dest_addr, pd, reserved: 0 }.as_bytes().into()
            }
            DestroyAh => {
                admin::DestroyAhCmd { ah: AhNumber(self.made_by(CreateAh, input)), pd }.as_bytes().into()
            }
            AllocMr => {
                admin::AllocMrCmd { pd, reserved1: 0, max_pages: input.number(&[4, 4096]) }.as_bytes().into()
            }
            CreateEq => create_eq(input).as_bytes().into(),
            GetFeature | SetFeature => feature(input).as_bytes().into(),
            GetStats => {
                let (r#type, scope) = (input.number(&[0, 1, 2, 3, 4]), input.number(&[0]));
                admin::AqGetStatsCmd { r#type, scope, ..Default::default() }.as_bytes().into()
            }
            CreateEventCounter => {
                let paddr = input.number(&BUFFERS);
                admin::CreateEventCounterCmd { uar, reserved: 0, paddr }.as_bytes().into()
            }
            ModifyEventCounter => {
                let (operation, value) = (input.number(&[0, 1]), input.number(&[1, u64::MAX]));
                admin::ModifyEventCounterCmd { cntr_handle, operation, value, ..Default::default() }
                    .as_bytes()
                    .into()
            }
            AttachEventCounter | DetachEventCounter => {
                let (qp_handle, events) = (
                    one_of(input, &self.qps),
                    input.number(
                        &[QpEvents::all(), QpEvents::SEND_ERROR, QpEvents::RECEIVE_ERROR].map(|it| it.bits()),
                    ),
                );
                admin::AttachDetachEventCounterCmd { cntr_handle, qp_handle, events, ..Default::default() }
                    .as_bytes()
                    .into()
            }
            AllocPd | DeallocPd => pd.as_bytes().into(),
            AllocUar | DeallocUar | Service => uar.as_bytes().into(),
            DestroyCq => self.made_by(CreateCq, input).as_bytes().into(),
            DestroyEq => self.made_by(CreateEq, input).as_bytes().into(),
            DestroyEventCounter => cntr_handle.as_bytes().into(),
        };
        (0, bytes)
    }

    fn modify_qp(&self, input: &mut Input) -> admin::ModifyQpCmd {
        admin::ModifyQpCmd {
            modify_mask: input.number(&[admin::ModifyQpCmd::QP_STATE, admin::ModifyQpCmd::ALL]),
            qp_handle: one_of(input, &self.qps),
            qp_state: input.number(&[self.state + 1, 0, 1, 2, 3, 4, 6]),
            rnr_retry: input.number(&[7]),
            ..Default::default()
        }
    }
}

fn create_qp(
    pd: PdNumber,
    uar: UarNumber,
    [send_cq, receive_cq]: [u16; 2],
    input: &mut Input,
) -> admin::CreateQpCmd {
    let send_queue_depth = input.number(&[16u32, 32, 4, 0]);
    admin::CreateQpCmd {
        pd,
        qp_type: input.number(&[QpType::Srd as u8, QpType::Ud as u8]),
        flags: input.number(&[
            0,
            admin::CreateQpCmd::UNSOLICITED_WRITE_RECV,
            admin::CreateQpCmd::SQ_64_BIT_REQ_ID,
        ]),
        rq_base_addr: input.number(&BUFFERS),
        send_cq_idx: send_cq.into(),
        recv_cq_idx: receive_cq.into(),
        send_queue_ring_size: send_queue_depth.wrapping_mul(input.number(&[64, 128])),
        send_queue_depth,
        recv_queue_ring_size: input.number(&[64, 0, 1024]),
        uar,
        ..Default::default()
    }
}

fn create_cq(uar: UarNumber, eqn: EqNumber, input: &mut Input) -> admin::CreateCqCmd {
    use admin::CreateCqCmd as Cq;
    Cq {
        cq_caps_1: input.number(&[Cq::INTERRUPT_MODE_ENABLED, 0]),
        cq_caps_2: input.number(&[8 | Cq::SET_SRC_ADDR | Cq::SQ_COMP_64_BIT_REQ_ID, 4, 8]),
        sub_cq_depth: input.number(&[4, 1, 32_768]),
        eqn,
        cq_ba: input.number(&BUFFERS),
        num_sub_cqs: input.number(&[1]),
        uar,
        ..Default::default()
    }
}

fn create_eq(input: &mut Input) -> admin::CreateEqCmd {
    admin::CreateEqCmd {
        depth: input.number(&[4, 2048]),
        msix_vec: input.number(&[1, 32]),
        caps: input.number(&[4]),
        ba: input.number(&BUFFERS),
        event_bitmask: input.number(&[admin::CreateEqCmd::COMPLETION_EVENTS]),
        reserved: 0,
    }
}

fn feature(input: &mut Input) -> admin::FeatureCmd {
    admin::FeatureCmd {
        control_buffer: CtrlBuffInfo { length: 128, address: input.number(&BUFFERS) },
        feature_id: input.number(&[1, 2, 3, 4, 5, 6, 7, 9]),
        aenq: admin::FeatureAenqDesc { supported_groups: 0, enabled_groups: input.number(&[AenqGroup::ALL]) },
        ..Default::default()
    }
}

/// Builds a `REG_MR` whose pages are inline, in one list, or in a chain of lists.
fn register_mr(pd: PdNumber, machine: &Machine, input: &mut Input) -> (u8, Vec<u8>) {
    const CHAINED: u8 = AqCommonDesc::CTRL_DATA | AqCommonDesc::CTRL_DATA_INDIRECT;
    let (form, at) = input.pick(&[(0, 0), (AqCommonDesc::CTRL_DATA, PAGE_LIST), (CHAINED, CHUNK)]);
    let (first, stride) = (input.number(&[0, PAGE, LAST_PAGE]), input.number(&[PAGE, 0, 1 << 21]));
    let page = |index: usize| first.wrapping_add(stride.wrapping_mul(index as u64));
    let mut pbl = std::array::from_fn(page);
    if form != 0 {
        machine.put(PAGE_LIST, &std::array::from_fn::<_, { 2 * PAGES_PER_LIST_PAGE }, _>(page));
        let next = CtrlBuffInfo { length: size_of::<Chunk>().az(), address: input.number(&[CHUNK]) };
        machine.put(CHUNK, &Chunk { list_pages: [input.number(&[PAGE_LIST]); Chunk::POINTERS], next });
        let list =
            CtrlBuffInfo { length: input.number(&[2 * PAGE.az::<u32>(), 8]), address: input.number(&[at]) };
        list.write_to_prefix(pbl.as_mut_bytes()).expect("it is shorter");
    }
    let command = admin::RegMrCmd {
        pd,
        pbl,
        mr_length: input.number(&[1, 4 * PAGE, 5 * PAGE, 513 * PAGE, PAGES_OF_TWO_CHUNKS * PAGE]),
        flags: input.number(&[12, 12, 21, admin::RegMrCmd::MEM_ADDR_PHY_MODE_EN]),
        permissions: input.number(&[7, 0]),
        iova: input.number(&[0, 0, PAGE - 1, LAST_PAGE]),
        ..Default::default()
    };
    (form, command.as_bytes().into())
}
