//! Requests on the RDMA netlink socket. Whatever they are, libmnl must be able to read the replies.

use az::Az;
use softefa_device_model::abi::{CqNumber, Gid, Key, PdNumber, QpNumber, QpState, Transport, UarNumber};
use softefa_device_model::profile::{PciAddress, Profile};
use softefa_fabric::telemetry::{ResEntry, ResRow};
use softefa_fabric::topology::{CardInfo, NodeName};
use softefa_verbs::discovery::netlink::{Devices, answer};
use zerocopy::{FromBytes, IntoBytes};

use crate::input::Input;
use softefa_verbs::abi::netlink::*;
use softefa_verbs::abi::rdma_netlink::*;

const HEADER: usize = size_of::<nlmsghdr>();
const LONGEST_DATAGRAM: usize = 4096;
const COMMANDS: [u16; 13] = [
    RDMA_NLDEV_CMD_GET,
    RDMA_NLDEV_CMD_PORT_GET,
    RDMA_NLDEV_CMD_SYS_GET,
    RDMA_NLDEV_CMD_RES_GET,
    RDMA_NLDEV_CMD_RES_QP_GET,
    RDMA_NLDEV_CMD_RES_CM_ID_GET,
    RDMA_NLDEV_CMD_RES_CQ_GET,
    RDMA_NLDEV_CMD_RES_MR_GET,
    RDMA_NLDEV_CMD_RES_PD_GET,
    RDMA_NLDEV_CMD_GET_CHARDEV,
    RDMA_NLDEV_CMD_STAT_GET,
    RDMA_NLDEV_CMD_RES_CTX_GET,
    RDMA_NLDEV_CMD_RES_SRQ_GET,
];
const FLAGS: [u16; 3] = [NLM_F_REQUEST, NLM_F_REQUEST | NLM_F_ACK, NLM_F_REQUEST | NLM_F_ACK | NLM_F_DUMP];
/// A request may have these beside the index of its device.
const OTHER_ATTRIBUTES: [u16; 8] = [
    RDMA_NLDEV_ATTR_CHARDEV_TYPE,
    RDMA_NLDEV_ATTR_PORT_INDEX,
    RDMA_NLDEV_ATTR_RES_LQPN,
    RDMA_NLDEV_ATTR_RES_PDN,
    RDMA_NLDEV_ATTR_RES_CQN,
    RDMA_NLDEV_ATTR_RES_MRN,
    RDMA_NLDEV_ATTR_RES_CTXN,
    RDMA_NLDEV_ATTR_STAT_RES,
];

struct Node {
    cards: Vec<CardInfo>,
    /// This is `None` if the hub is gone.
    restrack: Option<Vec<ResRow>>,
}

impl Devices for Node {
    fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>> {
        self.restrack.as_ref().map(|_| vec![vec![("tx_bytes", 1), ("rx_drops", u64::MAX)]; self.cards.len()])
    }

    fn restrack(&self) -> Option<Vec<ResRow>> {
        self.restrack.clone()
    }
}

pub fn run(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let node = Node {
        cards: (0..input.pick(&[2, 1, 0, 32])).map(card).collect(),
        restrack: (!input.one_in(8))
            .then(|| (0..input.pick(&[1, 0, 4, 60])).flat_map(|_| resources(&mut input)).collect()),
    };
    let requests: Vec<_> = (0..=input.below(4)).flat_map(|_| request(&mut input)).collect();
    for datagram in [answer(&node, bytes), answer(&node, &requests)].concat() {
        assert!((HEADER..=LONGEST_DATAGRAM).contains(&datagram.len()));
        check_messages(&datagram);
    }
}

fn card(number: u8) -> CardInfo {
    CardInfo {
        id: postcard::from_bytes(&[number]).expect("an id is sent as its number"),
        node: NodeName::numbered(0),
        gid: Gid([number; 16]),
        pci: PciAddress { bus: number, device: 0 },
        instance: None,
        host: None,
        is_removed: false,
        profile: Profile::default(),
        place: 0,
        system: Default::default(),
    }
}

/// Returns one object of each kind. Other processes report these, so their numbers can be anything.
fn resources(input: &mut Input) -> [ResRow; 6] {
    let card = input.below(2);
    let owner = input.number(&[1u32, 2]);
    let number = input.number(&[0u16, 1]);
    let (uar, pd, cq) = (UarNumber(number), PdNumber(number), CqNumber(number));
    let transport = input.pick(&[Transport::Srd, Transport::Ud]);
    let state = QpState::Rts;
    [
        ResEntry::Context(uar),
        ResEntry::Pd { number: pd, uar },
        ResEntry::Cq { number: cq, uar, depth: 64 },
        ResEntry::Qp { number: QpNumber(number), pd, cqs: [cq; 2], transport, state, psn: 0 },
        ResEntry::Mr { key: Key(number.into()), pd, length: 4096 },
        ResEntry::Ah(pd),
    ]
    .map(|item| ResRow { card, owner, pid: Some(owner), item })
}

fn request(input: &mut Input) -> Vec<u8> {
    let mut attributes = attribute(input, RDMA_NLDEV_ATTR_DEV_INDEX);
    for _ in 0..input.below(3) {
        let nla_type = input.number(&OTHER_ATTRIBUTES);
        attributes.extend(attribute(input, nla_type));
    }
    let header = nlmsghdr {
        nlmsg_len: input.number(&[(HEADER + attributes.len()).az()]),
        nlmsg_type: input.number(&COMMANDS.map(|command| NLDEV_TYPE_BASE + command)),
        nlmsg_flags: input.number(&FLAGS),
        ..Default::default()
    };
    let mut request = [header.as_bytes(), &attributes].concat();
    input.damage(&mut request[..]);
    request
}

fn attribute(input: &mut Input, nla_type: u16) -> Vec<u8> {
    let number = input.number(&[0u32, 1]);
    let value = if nla_type == RDMA_NLDEV_ATTR_CHARDEV_TYPE { b"uverbs\0" } else { number.as_bytes() };
    let nla_len = input.number(&[(size_of::<nlattr>() + value.len()).az()]);
    let mut attribute = [nlattr { nla_len, nla_type }.as_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(NLA_ALIGNTO), 0);
    attribute
}

fn check_messages(mut datagram: &[u8]) {
    while !datagram.is_empty() {
        let (header, _) = nlmsghdr::read_from_prefix(datagram).unwrap();
        let length = header.nlmsg_len;
        let body = &datagram[HEADER..length as usize];
        match header.nlmsg_type {
            NLMSG_ERROR => assert!(nlmsgerr::read_from_bytes(body).unwrap().error <= 0),
            NLMSG_DONE => assert_eq!(body, [0; 4]),
            _ => check_attributes(body),
        }
        datagram = &datagram[length as usize..];
    }
}

fn check_attributes(mut attributes: &[u8]) {
    while !attributes.is_empty() {
        let length = usize::from(u16::read_from_prefix(attributes).unwrap().0).next_multiple_of(NLA_ALIGNTO);
        assert!((size_of::<nlattr>()..=attributes.len()).contains(&length));
        attributes = &attributes[length..];
    }
}
