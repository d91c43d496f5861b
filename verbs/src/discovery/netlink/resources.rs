//! What `rdma resource` lists.

use softefa_device_model::abi::Transport;
use softefa_fabric::telemetry::{ResEntry, ResRow};
use softefa_fabric::topology::ibdev::PORT;

use super::attributes::Attributes;
use crate::abi::ib_user_ioctl_verbs::{IB_UVERBS_QPT_DRIVER, IB_UVERBS_QPT_UD};
use crate::abi::rdma_netlink::*;

/// A kind of resource. Its value is the command that lists the resources of that kind.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u16)]
pub(super) enum Class {
    Qp = RDMA_NLDEV_CMD_RES_QP_GET,
    CmId = RDMA_NLDEV_CMD_RES_CM_ID_GET,
    Cq = RDMA_NLDEV_CMD_RES_CQ_GET,
    Mr = RDMA_NLDEV_CMD_RES_MR_GET,
    Pd = RDMA_NLDEV_CMD_RES_PD_GET,
    Ctx = RDMA_NLDEV_CMD_RES_CTX_GET,
    Srq = RDMA_NLDEV_CMD_RES_SRQ_GET,
}

/// The types of the attributes in which one class of resource is listed.
pub(super) struct AttributeTypes {
    pub table: u16,
    pub entry: u16,
    /// A request for a single resource names it with this attribute.
    pub id: u16,
}

impl Class {
    fn of(item: ResEntry) -> Option<Self> {
        Some(match item {
            ResEntry::Context(_) => Self::Ctx,
            ResEntry::Pd { .. } => Self::Pd,
            ResEntry::Cq { .. } => Self::Cq,
            ResEntry::Qp { .. } => Self::Qp,
            ResEntry::Mr { .. } => Self::Mr,
            ResEntry::Ah(_) => return None,
        })
    }

    /// Returns `None` for the classes that EFA does not have.
    pub fn attribute_types(self) -> Option<AttributeTypes> {
        Some(match self {
            Self::Qp => AttributeTypes {
                table: RDMA_NLDEV_ATTR_RES_QP,
                entry: RDMA_NLDEV_ATTR_RES_QP_ENTRY,
                id: RDMA_NLDEV_ATTR_RES_LQPN,
            },
            Self::Cq => AttributeTypes {
                table: RDMA_NLDEV_ATTR_RES_CQ,
                entry: RDMA_NLDEV_ATTR_RES_CQ_ENTRY,
                id: RDMA_NLDEV_ATTR_RES_CQN,
            },
            Self::Mr => AttributeTypes {
                table: RDMA_NLDEV_ATTR_RES_MR,
                entry: RDMA_NLDEV_ATTR_RES_MR_ENTRY,
                id: RDMA_NLDEV_ATTR_RES_MRN,
            },
            Self::Pd => AttributeTypes {
                table: RDMA_NLDEV_ATTR_RES_PD,
                entry: RDMA_NLDEV_ATTR_RES_PD_ENTRY,
                id: RDMA_NLDEV_ATTR_RES_PDN,
            },
            Self::Ctx => AttributeTypes {
                table: RDMA_NLDEV_ATTR_RES_CTX,
                entry: RDMA_NLDEV_ATTR_RES_CTX_ENTRY,
                id: RDMA_NLDEV_ATTR_RES_CTXN,
            },
            Self::CmId | Self::Srq => return None,
        })
    }
}

pub(super) fn summary(rows: &[ResRow]) -> Attributes {
    use Class::*;
    [Pd, Cq, Qp, CmId, Mr, Ctx, Srq].into_iter().fold(Attributes::default(), |table, class| {
        let count = rows.iter().filter(|it| Class::of(it.item) == Some(class)).count() as u64;
        let entry = Attributes::default()
            .with_text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, class.into())
            .with(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, &count);
        table.with_nested(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY, &entry)
    })
}

pub(super) fn entries(rows: &[ResRow], class: Class) -> impl Iterator<Item = Attributes> {
    let listed = rows.iter().filter(move |it| Class::of(it.item) == Some(class));
    listed.map(|row| describe(rows, row).with(RDMA_NLDEV_ATTR_RES_PID, &row.pid.unwrap_or(0)))
}

fn describe(rows: &[ResRow], &ResRow { owner, item, .. }: &ResRow) -> Attributes {
    // The first process has the small ids that the kernel would give.
    let id = |number: u16| owner.wrapping_sub(1) << 16 | u32::from(number);
    let siblings = rows.iter().filter(|it| it.owner == owner).map(|it| it.item);
    match item {
        ResEntry::Context(uar) => Attributes::default().with(RDMA_NLDEV_ATTR_RES_CTXN, &id(uar.0)),
        ResEntry::Pd { number, uar } => {
            let users = siblings.filter(|it| match *it {
                ResEntry::Qp { pd, .. } | ResEntry::Mr { pd, .. } | ResEntry::Ah(pd) => pd == number,
                _ => false,
            });
            Attributes::default()
                .with(RDMA_NLDEV_ATTR_RES_USECNT, &(users.count() as u64))
                .with(RDMA_NLDEV_ATTR_RES_PDN, &id(number.0))
                .with(RDMA_NLDEV_ATTR_RES_CTXN, &id(uar.0))
        }
        ResEntry::Cq { number, uar, depth } => {
            let cqs =
                siblings.filter_map(|it| if let ResEntry::Qp { cqs, .. } = it { Some(cqs) } else { None });
            let users = cqs.flatten().filter(|&cq| cq == number).count() as u64;
            Attributes::default()
                .with(RDMA_NLDEV_ATTR_RES_CQE, &depth)
                .with(RDMA_NLDEV_ATTR_RES_USECNT, &users)
                .with(RDMA_NLDEV_ATTR_RES_CQN, &id(number.0))
                .with(RDMA_NLDEV_ATTR_RES_CTXN, &id(uar.0))
        }
        ResEntry::Qp { number, pd, transport, state, psn, .. } => Attributes::default()
            .with(RDMA_NLDEV_ATTR_PORT_INDEX, &u32::from(PORT))
            .with(RDMA_NLDEV_ATTR_RES_LQPN, &u32::from(number.0))
            .with(RDMA_NLDEV_ATTR_RES_SQ_PSN, &psn)
            .with(
                RDMA_NLDEV_ATTR_RES_TYPE,
                &if transport == Transport::Ud { IB_UVERBS_QPT_UD } else { IB_UVERBS_QPT_DRIVER },
            )
            .with(RDMA_NLDEV_ATTR_RES_STATE, &(state as u8))
            .with(RDMA_NLDEV_ATTR_RES_PDN, &id(pd.0)),
        ResEntry::Mr { key, pd, length } => Attributes::default()
            .with(RDMA_NLDEV_ATTR_RES_MRLEN, &length)
            .with(RDMA_NLDEV_ATTR_RES_MRN, &key)
            .with(RDMA_NLDEV_ATTR_RES_PDN, &id(pd.0)),
        ResEntry::Ah(_) => Attributes::default(),
    }
}
