//! Replies to requests on the RDMA netlink socket, through which libibverbs and `rdma` list devices.

mod attributes;
mod resources;

use az::Az;
use rustix::io::Errno;
use softefa_device_model::profile::Feature;
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::ResRow;
use softefa_fabric::topology::CardInfo;
use softefa_fabric::topology::ibdev::{
    EFA_UVERBS_ABI_VERSION, IB_PORT_ACTIVE, IB_PORT_PHYS_STATE_LINK_UP, PORT, RDMA_NODE_UNSPECIFIED,
    device_number,
};
use zerocopy::{FromBytes, IntoBytes};

use self::attributes::{Attributes, find, find_u32};
use self::resources::{AttributeTypes, Class};
use crate::abi::ib_user_ioctl_verbs::RDMA_DRIVER_EFA;
pub use crate::abi::netlink::NETLINK_RDMA;
use crate::abi::netlink::*;
use crate::abi::rdma_netlink::*;
use crate::node::Node;

/// libmnl reads this much at a time.
const MAX_DATAGRAM: usize = 4096;

/// What the kernel would know about a node's cards. A method returns `None` if the hub does not reply.
pub trait Devices {
    fn cards(&self) -> &[CardInfo];
    /// Returns the names and values of the port counters of each card.
    fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>>;
    fn restrack(&self) -> Option<Vec<ResRow>>;
}

/// Returns the datagrams with which the kernel would reply to the messages in `requests`.
pub fn answer(devices: &impl Devices, mut requests: &[u8]) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    while let Ok((header, _)) = nlmsghdr::read_from_prefix(requests)
        && let Some(attributes) = requests.get(size_of::<nlmsghdr>()..header.nlmsg_len as usize)
    {
        datagrams.extend(reply(devices, header, attributes));
        let length = (header.nlmsg_len as usize).next_multiple_of(NLMSG_ALIGNTO);
        requests = requests.get(length..).unwrap_or_default();
    }
    datagrams
}

fn reply(devices: &impl Devices, request: nlmsghdr, attributes: &[u8]) -> Vec<Vec<u8>> {
    let message = |nlmsg_type, nlmsg_flags, body: &[u8]| {
        let nlmsg_len = (size_of::<nlmsghdr>() + body.len()).az();
        [nlmsghdr { nlmsg_len, nlmsg_type, nlmsg_flags, nlmsg_pid: 0, ..request }.as_bytes(), body].concat()
    };
    let status = |errno: i32| message(NLMSG_ERROR, 0, nlmsgerr { error: -errno, msg: request }.as_bytes());
    let mut datagrams = Vec::new();
    if request.nlmsg_flags & NLM_F_REQUEST != 0 {
        let is_dump = request.nlmsg_flags & NLM_F_DUMP != 0;
        let bodies = match serve(devices, request.nlmsg_type, is_dump, attributes) {
            Ok(bodies) => bodies,
            Err(errno) => return vec![status(errno.raw_os_error())],
        };
        let flags = if is_dump { NLM_F_MULTI } else { 0 };
        datagrams = pack(bodies.iter().map(|body| message(request.nlmsg_type, flags, &body.0)));
        if is_dump {
            datagrams.push(message(NLMSG_DONE, NLM_F_MULTI, 0i32.as_bytes()));
            return datagrams;
        }
    }
    if request.nlmsg_flags & NLM_F_ACK != 0 {
        datagrams.push(status(0));
    }
    datagrams
}

/// Puts as many messages in each datagram as fit.
fn pack(messages: impl Iterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::<Vec<u8>>::new();
    for message in messages {
        match datagrams.last_mut() {
            Some(last) if last.len() + message.len() <= MAX_DATAGRAM => last.extend(message),
            _ => datagrams.push(message),
        }
    }
    datagrams
}

/// Returns the attributes with which every message about a card begins.
fn identify(index: usize, card: &CardInfo) -> Attributes {
    Attributes::default()
        .with(RDMA_NLDEV_ATTR_DEV_INDEX, &index.az::<u32>())
        .with_text(RDMA_NLDEV_ATTR_DEV_NAME, &card.device_name())
}

/// Returns the body of each message in the reply.
fn serve(
    devices: &impl Devices,
    nlmsg_type: u16,
    is_dump: bool,
    request: &[u8],
) -> Result<Vec<Attributes>, Errno> {
    let command = nlmsg_type.checked_sub(NLDEV_TYPE_BASE).ok_or(Errno::INVAL)?;
    let cards = devices.cards();
    let objects_of = |card| {
        let all = devices.restrack().ok_or(Errno::IO);
        all.map(|all| all.into_iter().filter(|it| it.card == card).collect::<Vec<_>>())
    };
    let summary = |(index, card)| {
        Ok(identify(index, card)
            .with_nested(RDMA_NLDEV_ATTR_RES_SUMMARY, &resources::summary(&objects_of(index)?)))
    };
    let named_card = || {
        let index = find_u32(request, RDMA_NLDEV_ATTR_DEV_INDEX).ok_or(Errno::INVAL)? as usize;
        Ok((index, cards.get(index).ok_or(Errno::INVAL)?))
    };
    Ok(match command {
        RDMA_NLDEV_CMD_GET if is_dump => cards.iter().enumerate().map(device).collect(),
        RDMA_NLDEV_CMD_GET => vec![device(named_card()?)],
        RDMA_NLDEV_CMD_PORT_GET
            if is_dump || find_u32(request, RDMA_NLDEV_ATTR_PORT_INDEX) == Some(PORT.into()) =>
        {
            vec![port(named_card()?)]
        }
        // Without copy-on-fork, libfabric aborts a program that forks.
        RDMA_NLDEV_CMD_SYS_GET => {
            let system = Attributes::default().with(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, &1u8);
            let copies = cards.iter().all(|card| card.system.has(Feature::CopyOnFork));
            vec![if copies { system.with(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, &1u8) } else { system }]
        }
        RDMA_NLDEV_CMD_GET_CHARDEV => {
            match find(request, RDMA_NLDEV_ATTR_CHARDEV_TYPE).ok_or(Errno::INVAL)? {
                b"uverbs\0" => vec![chardev(named_card()?.0)],
                _ => return Err(Errno::NOENT),
            }
        }
        RDMA_NLDEV_CMD_RES_GET if is_dump => {
            cards.iter().enumerate().map(summary).collect::<Result<_, _>>()?
        }
        RDMA_NLDEV_CMD_RES_GET => vec![summary(named_card()?)?],
        // EFA cannot count for one QP or MR.
        RDMA_NLDEV_CMD_STAT_GET if find(request, RDMA_NLDEV_ATTR_STAT_RES).is_some() => Vec::new(),
        RDMA_NLDEV_CMD_STAT_GET => {
            let (index, card) = named_card()?;
            let counters =
                devices.port_counters().and_then(|all| all.into_iter().nth(index)).ok_or(Errno::IO)?;
            vec![statistics(identify(index, card), &counters)]
        }
        _ => {
            let class = Class::from_repr(command).ok_or(Errno::INVAL)?;
            let (index, card) = named_card()?;
            let Some(AttributeTypes { table, entry, id }) = class.attribute_types() else {
                return Ok(Vec::new());
            };
            let objects = objects_of(index)?;
            let mut entries = resources::entries(&objects, class);
            if is_dump {
                let nested = |it| {
                    identify(index, card).with_nested(table, &Attributes::default().with_nested(entry, &it))
                };
                entries.map(nested).collect()
            } else {
                let found = entries.find(|it| find(&it.0, id) == find(request, id)).ok_or(Errno::NOENT)?;
                vec![Attributes([identify(index, card).0, found.0].concat())]
            }
        }
    })
}

fn statistics(card: Attributes, counters: &[(&str, u64)]) -> Attributes {
    let table = counters.iter().fold(Attributes::default(), |table, (name, value)| {
        table.with_nested(
            RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY,
            &Attributes::default()
                .with_text(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, name)
                .with(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, value),
        )
    });
    card.with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(PORT))
        .with_nested(RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, &table)
}

fn device((index, card): (usize, &CardInfo)) -> Attributes {
    identify(index, card)
        .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(PORT))
        .with(RDMA_NLDEV_ATTR_CAP_FLAGS, &0u64)
        .with(RDMA_NLDEV_ATTR_NODE_GUID, &card.node_guid())
        .with(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, &0u64)
        .with(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, &RDMA_NODE_UNSPECIFIED)
}

fn port((index, card): (usize, &CardInfo)) -> Attributes {
    identify(index, card)
        .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(PORT))
        .with(RDMA_NLDEV_ATTR_PORT_STATE, &IB_PORT_ACTIVE)
        .with(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, &IB_PORT_PHYS_STATE_LINK_UP)
}

fn chardev(index: usize) -> Attributes {
    let (major, minor) = device_number(index);
    Attributes::default()
        .with_text(RDMA_NLDEV_ATTR_CHARDEV_NAME, &format!("uverbs{index}"))
        .with(RDMA_NLDEV_ATTR_CHARDEV, &rustix::fs::makedev(major, minor))
        .with(RDMA_NLDEV_ATTR_CHARDEV_ABI, &EFA_UVERBS_ABI_VERSION)
        .with(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, &RDMA_DRIVER_EFA)
}

impl Devices for Node {
    fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    fn port_counters(&self) -> Option<Vec<Vec<(&'static str, u64)>>> {
        let snapshots = Client::connect(&self.fabric).and_then(|mut hub| hub.snapshot()).ok()?;
        Some(
            snapshots
                .iter()
                .filter(|it| self.cards.iter().any(|card| card.gid == it.card.gid))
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

    fn request(command: u16, flags: u16, attributes: Attributes) -> Vec<u8> {
        let header = nlmsghdr {
            nlmsg_len: (size_of::<nlmsghdr>() + attributes.0.len()).az(),
            nlmsg_type: NLDEV_TYPE_BASE + command,
            nlmsg_flags: flags | NLM_F_REQUEST,
            nlmsg_seq: 7,
            nlmsg_pid: 0,
        };
        [header.as_bytes(), &attributes.0].concat()
    }

    fn status(reply: &[u8]) -> (u16, i32) {
        let (header, body) = nlmsghdr::read_from_prefix(reply).unwrap();
        (header.nlmsg_type, i32::read_from_prefix(body).unwrap().0)
    }

    #[test]
    fn rdma_cm_has_no_character_device() {
        let asked = request(
            RDMA_NLDEV_CMD_GET_CHARDEV,
            0,
            Attributes::default().with_text(RDMA_NLDEV_ATTR_CHARDEV_TYPE, "rdma_cm"),
        );
        assert_eq!(status(&answer(&NoCards, &asked)[0]), (NLMSG_ERROR, -libc::ENOENT));
    }

    #[test]
    fn an_unknown_device_is_invalid() {
        let asked = request(
            RDMA_NLDEV_CMD_GET,
            NLM_F_ACK,
            Attributes::default().with(RDMA_NLDEV_ATTR_DEV_INDEX, &3u32),
        );
        assert_eq!(
            answer(&NoCards, &asked).iter().map(|reply| status(reply)).collect::<Vec<_>>(),
            [(NLMSG_ERROR, -libc::EINVAL)]
        );
    }

    #[test]
    fn a_request_with_any_byte_changed_gets_a_bounded_reply() {
        let whole = request(
            RDMA_NLDEV_CMD_GET_CHARDEV,
            NLM_F_ACK,
            Attributes::default().with_text(RDMA_NLDEV_ATTR_CHARDEV_TYPE, "uverbs"),
        );
        for (position, byte) in
            (0..whole.len()).flat_map(|position| (0..=255).map(move |byte| (position, byte)))
        {
            let mut damaged = whole.clone();
            damaged[position] = byte;
            assert!(answer(&NoCards, &damaged).len() <= 2);
        }
    }
}
