//! Answers on the RDMA netlink socket, through which libibverbs and `rdma` list devices.

mod resources;

use rustix::io::Errno;
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::ResRow;
use softefa_fabric::topology::CardInfo;
use softefa_fabric::topology::ibdev::{LINK_UP, NODE_TYPE_UNSPECIFIED, PORT_ACTIVE, device_number};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::resources::Class;
use crate::abi::EFA_DRIVER_ID;
use crate::node::Node;

pub const NETLINK_RDMA: i32 = 20;
/// libmnl reads this much at a time.
const DATAGRAM: usize = 4096;

/// What the kernel would know. `None` if the hub does not answer.
pub trait Devices {
    fn cards(&self) -> &[CardInfo];
    /// For each card.
    fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>>;
    fn restrack(&self) -> Option<Vec<ResRow>>;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

const ERROR: u16 = 2;
const DONE: u16 = 3;
const NLDEV: u16 = 5 << 10;
const GET: u16 = NLDEV | 1;
const PORT_GET: u16 = NLDEV | 5;
const SYS_GET: u16 = NLDEV | 6;
const RESOURCES_GET: u16 = NLDEV | 9;
const GET_CHARDEV: u16 = NLDEV | 15;
const STATISTICS_GET: u16 = NLDEV | 17;

const IS_REQUEST: u16 = 1;
const IS_ONE_OF_MANY: u16 = 2;
const WANTS_ACK: u16 = 4;
const IS_DUMP: u16 = 0x300;

#[derive(Clone, Copy)]
enum Field {
    DeviceIndex = 1,
    DeviceName = 2,
    Port = 3,
    Capabilities = 4,
    NodeGuid = 6,
    SystemImageGuid = 7,
    PortState = 12,
    PhysicalState = 13,
    NodeType = 14,
    Summary = 15,
    SummaryEntry = 16,
    SummaryName = 17,
    SummaryCount = 18,
    Qps = 19,
    Qp = 20,
    QpNumber = 21,
    SendPsn = 24,
    QpType = 26,
    QpState = 27,
    Pid = 28,
    Cqs = 35,
    Cq = 36,
    CqDepth = 37,
    Users = 38,
    Mrs = 40,
    Mr = 41,
    MrLength = 45,
    Pds = 46,
    Pd = 47,
    PdId = 60,
    CqId = 61,
    MrId = 62,
    ContextId = 64,
    SharedByNamespaces = 66,
    ChardevType = 69,
    ChardevName = 70,
    ChardevAbi = 71,
    Chardev = 72,
    DriverId = 73,
    CountedResource = 75,
    Counters = 80,
    Counter = 81,
    CounterName = 82,
    CounterValue = 83,
    Contexts = 86,
    Context = 87,
    CopyOnFork = 93,
}

#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    fn with(mut self, field: Field, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.0.extend([4 + size_of_val(value) as u16, field as u16].as_bytes());
        self.0.extend(value.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn with_nested(self, field: Field, inner: &Self) -> Self {
        self.with(field, &inner.0[..])
    }

    fn with_text(self, field: Field, text: &str) -> Self {
        self.with(field, format!("{text}\0").as_bytes())
    }

    fn naming(index: usize, card: &CardInfo) -> Self {
        Self::default()
            .with(Field::DeviceIndex, &(index as u32))
            .with_text(Field::DeviceName, &card.device_name())
    }
}

fn find(mut fields: &[u8], wanted: Field) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(fields).ok()?;
        let value = fields.get(4..length.into())?;
        if kind == wanted as u16 {
            return Some(value);
        }
        fields = fields.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

fn find_number(fields: &[u8], wanted: Field) -> Option<u32> {
    u32::read_from_bytes(find(fields, wanted)?).ok()
}

/// The datagrams with which the kernel would answer those in `requests`.
pub fn answer(devices: &impl Devices, mut requests: &[u8]) -> Vec<Vec<u8>> {
    let mut replies = Vec::<Vec<u8>>::new();
    while let Ok((header, _)) = Header::read_from_prefix(requests)
        && let Some(fields) = requests.get(size_of::<Header>()..header.length as usize)
    {
        let mut is_continued = false;
        let mut reply = |kind, flags, body: &[u8]| {
            let length = (size_of::<Header>() + body.len()) as u32;
            let message = [Header { length, kind, flags, port: 0, ..header }.as_bytes(), body].concat();
            match replies.last_mut() {
                Some(last)
                    if std::mem::replace(&mut is_continued, true)
                        && flags == IS_ONE_OF_MANY
                        && kind != DONE
                        && last.len() + message.len() <= DATAGRAM =>
                {
                    last.extend(message)
                }
                _ => replies.push(message),
            }
        };
        let status = |code: i32| [(-code).as_bytes(), header.as_bytes()].concat();
        let is_dump = header.flags & IS_DUMP != 0;
        match (header.flags & IS_REQUEST != 0).then(|| serve(devices, header.kind, is_dump, fields)) {
            Some(Err(errno)) => reply(ERROR, 0, &status(errno.raw_os_error())),
            Some(Ok(all)) if is_dump => {
                all.iter().for_each(|fields| reply(header.kind, IS_ONE_OF_MANY, &fields.0));
                reply(DONE, IS_ONE_OF_MANY, 0i32.as_bytes());
            }
            served => {
                served.into_iter().flatten().flatten().for_each(|fields| reply(header.kind, 0, &fields.0));
                if header.flags & WANTS_ACK != 0 {
                    reply(ERROR, 0, &status(0));
                }
            }
        }
        requests = requests.get((header.length as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    replies
}

fn serve(devices: &impl Devices, kind: u16, is_dump: bool, request: &[u8]) -> Result<Vec<Fields>, Errno> {
    let cards = devices.cards();
    let objects_of = |card| {
        let all = devices.restrack().ok_or(Errno::IO);
        all.map(|all| all.into_iter().filter(|it| it.card == card).collect::<Vec<_>>())
    };
    let summary = |(index, card)| {
        Ok(Fields::naming(index, card).with_nested(Field::Summary, &resources::summary(&objects_of(index)?)))
    };
    let named_card = || {
        let index = find_number(request, Field::DeviceIndex).ok_or(Errno::INVAL)? as usize;
        Ok((index, cards.get(index).ok_or(Errno::INVAL)?))
    };
    Ok(match kind {
        GET if is_dump => cards.iter().enumerate().map(device).collect(),
        GET => vec![device(named_card()?)],
        PORT_GET if is_dump || find_number(request, Field::Port) == Some(1) => vec![port(named_card()?)],
        // Without copy-on-fork, libfabric aborts a program that forks.
        SYS_GET => {
            vec![Fields::default().with(Field::SharedByNamespaces, &1u8).with(Field::CopyOnFork, &1u8)]
        }
        GET_CHARDEV => match find(request, Field::ChardevType).ok_or(Errno::INVAL)? {
            b"uverbs\0" => vec![chardev(named_card()?.0)],
            _ => return Err(Errno::NOENT),
        },
        RESOURCES_GET if is_dump => cards.iter().enumerate().map(summary).collect::<Result<_, _>>()?,
        RESOURCES_GET => vec![summary(named_card()?)?],
        // EFA cannot count for one queue pair or region.
        STATISTICS_GET if find(request, Field::CountedResource).is_some() => Vec::new(),
        STATISTICS_GET => {
            let (index, card) = named_card()?;
            let counters =
                devices.port_counters().and_then(|all| all.into_iter().nth(index)).ok_or(Errno::IO)?;
            vec![statistics(Fields::naming(index, card), &counters)]
        }
        _ => {
            let (class, (index, card)) = (Class::from_repr(kind ^ NLDEV).ok_or(Errno::INVAL)?, named_card()?);
            let Some([table, entry, id]) = class.fields() else { return Ok(Vec::new()) };
            let objects = objects_of(index)?;
            let mut entries = resources::entries(&objects, class);
            if is_dump {
                let nested = |it| {
                    Fields::naming(index, card).with_nested(table, &Fields::default().with_nested(entry, &it))
                };
                entries.map(nested).collect()
            } else {
                let found = entries.find(|it| find(&it.0, id) == find(request, id)).ok_or(Errno::NOENT)?;
                vec![Fields([Fields::naming(index, card).0, found.0].concat())]
            }
        }
    })
}

fn statistics(card: Fields, counters: &[(&str, u64)]) -> Fields {
    let table = counters.iter().fold(Fields::default(), |table, (name, value)| {
        table.with_nested(
            Field::Counter,
            &Fields::default().with_text(Field::CounterName, name).with(Field::CounterValue, value),
        )
    });
    card.with(Field::Port, &1u32).with_nested(Field::Counters, &table)
}

fn device((index, card): (usize, &CardInfo)) -> Fields {
    Fields::naming(index, card)
        .with(Field::Port, &1u32)
        .with(Field::Capabilities, &0u64)
        .with(Field::NodeGuid, &card.node_guid())
        .with(Field::SystemImageGuid, &0u64)
        .with(Field::NodeType, &NODE_TYPE_UNSPECIFIED)
}

fn port((index, card): (usize, &CardInfo)) -> Fields {
    Fields::naming(index, card)
        .with(Field::Port, &1u32)
        .with(Field::PortState, &PORT_ACTIVE)
        .with(Field::PhysicalState, &LINK_UP)
}

fn chardev(index: usize) -> Fields {
    let (major, minor) = device_number(index);
    Fields::default()
        .with_text(Field::ChardevName, &format!("uverbs{index}"))
        .with(Field::Chardev, &rustix::fs::makedev(major, minor))
        .with(Field::ChardevAbi, &1u64)
        .with(Field::DriverId, &EFA_DRIVER_ID)
}

impl Devices for Node {
    fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>> {
        let snapshot = Client::connect(&self.fabric).and_then(|mut hub| hub.snapshot()).ok()?;
        Some(
            snapshot
                .iter()
                .filter(|it| it.card.node == self.settings.node)
                .map(|it| it.port_counters().collect())
                .collect(),
        )
    }

    fn restrack(&self) -> Option<Vec<ResRow>> {
        Client::connect(&self.fabric).and_then(|mut hub| hub.restrack(&self.settings.node)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NoCards;

    impl Devices for NoCards {
        fn cards(&self) -> &[CardInfo] {
            &[]
        }

        fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>> {
            None
        }

        fn restrack(&self) -> Option<Vec<ResRow>> {
            None
        }
    }

    fn request(kind: u16, flags: u16, fields: Fields) -> Vec<u8> {
        let length = (size_of::<Header>() + fields.0.len()) as u32;
        [Header { length, kind, flags: flags | IS_REQUEST, sequence: 7, port: 0 }.as_bytes(), &fields.0]
            .concat()
    }

    fn status(reply: &[u8]) -> (u16, i32) {
        let (header, body) = Header::read_from_prefix(reply).unwrap();
        (header.kind, i32::read_from_prefix(body).unwrap().0)
    }

    #[test]
    fn rdma_cm_has_no_character_device() {
        let asked = request(GET_CHARDEV, 0, Fields::default().with_text(Field::ChardevType, "rdma_cm"));
        assert_eq!(status(&answer(&NoCards, &asked)[0]), (ERROR, -libc::ENOENT));
    }

    #[test]
    fn an_unknown_device_is_invalid() {
        let asked = request(GET, WANTS_ACK, Fields::default().with(Field::DeviceIndex, &3u32));
        assert_eq!(
            answer(&NoCards, &asked).iter().map(|reply| status(reply)).collect::<Vec<_>>(),
            [(ERROR, -libc::EINVAL)]
        );
    }

    #[test]
    fn a_request_with_any_byte_changed_gets_a_bounded_answer() {
        let whole =
            request(GET_CHARDEV, WANTS_ACK, Fields::default().with_text(Field::ChardevType, "uverbs"));
        for (position, byte) in
            (0..whole.len()).flat_map(|position| (0..=255).map(move |byte| (position, byte)))
        {
            let mut damaged = whole.clone();
            damaged[position] = byte;
            assert!(answer(&NoCards, &damaged).len() <= 2);
        }
    }
}
