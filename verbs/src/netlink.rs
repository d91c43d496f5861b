//! Answers on the RDMA netlink socket, through which libibverbs and `rdma` list devices.

use rustix::io::Errno;
use softefa_fabric::CardInfo;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sysfs::{LINK_UP, NODE_TYPE_UNSPECIFIED, PORT_ACTIVE, device_number};
use crate::uverbs::EFA_DRIVER_ID;

pub const NETLINK_RDMA: i32 = 20;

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
const GET_CHARDEV: u16 = NLDEV | 15;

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
    SharedByNamespaces = 66,
    ChardevType = 69,
    ChardevName = 70,
    ChardevAbi = 71,
    Chardev = 72,
    DriverId = 73,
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
pub fn answer(cards: &[CardInfo], mut requests: &[u8]) -> Vec<Vec<u8>> {
    let mut replies = Vec::new();
    while let Ok((header, _)) = Header::read_from_prefix(requests)
        && let Some(fields) = requests.get(size_of::<Header>()..header.length as usize)
    {
        let mut reply = |kind, flags, body: &[u8]| {
            let length = (size_of::<Header>() + body.len()) as u32;
            replies.push([Header { length, kind, flags, port: 0, ..header }.as_bytes(), body].concat());
        };
        let status = |code: i32| [(-code).as_bytes(), header.as_bytes()].concat();
        let is_dump = header.flags & IS_DUMP != 0;
        match (header.flags & IS_REQUEST != 0).then(|| serve(cards, header.kind, is_dump, fields)) {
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

fn serve(cards: &[CardInfo], kind: u16, is_dump: bool, request: &[u8]) -> Result<Vec<Fields>, Errno> {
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
        _ => return Err(Errno::INVAL),
    })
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

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(status(&answer(&[], &asked)[0]), (ERROR, -libc::ENOENT));
    }

    #[test]
    fn an_unknown_device_is_invalid() {
        let asked = request(GET, WANTS_ACK, Fields::default().with(Field::DeviceIndex, &3u32));
        assert_eq!(
            answer(&[], &asked).iter().map(|reply| status(reply)).collect::<Vec<_>>(),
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
            assert!(answer(&[], &damaged).len() <= 2);
        }
    }
}
