//! Requests on the RDMA netlink socket. Whatever they are, libmnl must be able to read the replies.

use softefa_device_model::abi::{CqNumber, Gid, Key, PdNumber, QpNumber, QpState, Transport, UarNumber};
use softefa_device_model::profile::{PciAddress, Profile};
use softefa_fabric::telemetry::{ResEntry, ResRow};
use softefa_fabric::topology::{CardInfo, NodeName};
use softefa_verbs::discovery::netlink::{Devices, answer};
use zerocopy::{FromBytes, IntoBytes};

use crate::input::Input;

const HEADER: usize = 16;
const LONGEST_DATAGRAM: usize = 4096;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NLDEV: u16 = 5 << 10;
const COMMANDS: [u16; 13] = [1, 5, 6, 9, 10, 11, 12, 13, 14, 15, 17, 22, 23];
/// A request: alone, with an acknowledgement, and as a dump.
const FLAGS: [u16; 3] = [1, 5, 0x305];
const DEVICE_INDEX: u16 = 1;
const CHARDEV_TYPE: u16 = 69;
/// The port, the ids of objects, and what a statistic is about.
const OTHER_FIELDS: [u16; 8] = [CHARDEV_TYPE, 3, 21, 60, 61, 62, 64, 75];

struct Node {
    cards: Vec<CardInfo>,
    /// `None` if the hub is gone.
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
            .then(|| (0..input.pick(&[1, 0, 4, 60])).flat_map(|_| listings(&mut input)).collect()),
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
        profile: Profile::default(),
    }
}

/// One object of each kind. Other processes report these, so their numbers can be anything.
fn listings(input: &mut Input) -> [ResRow; 6] {
    let (card, owner, number) = (input.below(2), input.number(&[1u32, 2]), input.number(&[0u16, 1]));
    let (uar, pd, cq) = (UarNumber(number), PdNumber(number), CqNumber(number));
    let (transport, state) = (input.pick(&[Transport::Srd, Transport::Ud]), QpState::Rts);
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
    let mut fields = field(input, DEVICE_INDEX);
    for _ in 0..input.below(3) {
        let kind = input.number(&OTHER_FIELDS);
        fields.extend(field(input, kind));
    }
    let length = input.number(&[(HEADER + fields.len()) as u32]);
    let kind_and_flags = [input.number(&COMMANDS.map(|it| NLDEV | it)), input.number(&FLAGS)];
    let mut request = [length.as_bytes(), kind_and_flags.as_bytes(), &[0; 8], &fields].concat();
    input.damage(&mut request[..]);
    request
}

fn field(input: &mut Input, kind: u16) -> Vec<u8> {
    let number = input.number(&[0u32, 1]);
    let value = if kind == CHARDEV_TYPE { b"uverbs\0" } else { number.as_bytes() };
    let mut field = [[input.number(&[4 + value.len() as u16]), kind].as_bytes(), value].concat();
    field.resize(field.len().next_multiple_of(4), 0);
    field
}

fn check_messages(mut datagram: &[u8]) {
    while !datagram.is_empty() {
        let (length, rest) = u32::read_from_prefix(datagram).unwrap();
        let (kind, _) = u16::read_from_prefix(rest).unwrap();
        let body = &datagram[HEADER..length as usize];
        match kind {
            ERROR => assert!(body.len() == 4 + HEADER && i32::read_from_prefix(body).unwrap().0 <= 0),
            DONE => assert_eq!(body, [0; 4]),
            _ => check_fields(body),
        }
        datagram = &datagram[length as usize..];
    }
}

fn check_fields(mut fields: &[u8]) {
    while !fields.is_empty() {
        let length = usize::from(u16::read_from_prefix(fields).unwrap().0).next_multiple_of(4);
        assert!((4..=fields.len()).contains(&length));
        fields = &fields[length..];
    }
}
