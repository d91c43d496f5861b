//! What `rdma resource` lists.

use softefa_device_model::abi::Transport;
use softefa_fabric::telemetry::{ResEntry, ResRow};

use super::{Field, Fields};

/// With the number of the command that lists it.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u16)]
pub(super) enum Class {
    Qp = 10,
    CmId = 11,
    Cq = 12,
    Mr = 13,
    Pd = 14,
    Ctx = 22,
    Srq = 23,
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

    /// Its table, an entry of that, and the id by which one entry is asked for.
    pub fn fields(self) -> Option<[Field; 3]> {
        Some(match self {
            Self::Qp => [Field::Qps, Field::Qp, Field::QpNumber],
            Self::Cq => [Field::Cqs, Field::Cq, Field::CqId],
            Self::Mr => [Field::Mrs, Field::Mr, Field::MrId],
            Self::Pd => [Field::Pds, Field::Pd, Field::PdId],
            Self::Ctx => [Field::Contexts, Field::Context, Field::ContextId],
            Self::CmId | Self::Srq => return None,
        })
    }
}

pub(super) fn summary(card: &[ResRow]) -> Fields {
    use Class::*;
    [Pd, Cq, Qp, CmId, Mr, Ctx, Srq].into_iter().fold(Fields::default(), |table, class| {
        let count = card.iter().filter(|it| Class::of(it.item) == Some(class)).count() as u64;
        let entry =
            Fields::default().with_text(Field::SummaryName, class.into()).with(Field::SummaryCount, &count);
        table.with_nested(Field::SummaryEntry, &entry)
    })
}

pub(super) fn entries(card: &[ResRow], class: Class) -> impl Iterator<Item = Fields> {
    let listed = card.iter().filter(move |it| Class::of(it.item) == Some(class));
    listed.map(|listing| describe(card, listing).with(Field::Pid, &listing.pid.unwrap_or(0)))
}

fn describe(card: &[ResRow], &ResRow { owner, item, .. }: &ResRow) -> Fields {
    const UD: u8 = 4;
    const DRIVER: u8 = 0xff;
    // The first process has the small ids that the kernel would give.
    let id = |number: u16| owner.wrapping_sub(1) << 16 | u32::from(number);
    let siblings = card.iter().filter(|it| it.owner == owner).map(|it| it.item);
    match item {
        ResEntry::Context(uar) => Fields::default().with(Field::ContextId, &id(uar.0)),
        ResEntry::Pd { number, uar } => {
            let users = siblings.filter(
                |it| matches!(*it, ResEntry::Qp { pd, .. } | ResEntry::Mr { pd, .. } | ResEntry::Ah(pd) if pd == number),
            );
            Fields::default()
                .with(Field::Users, &(users.count() as u64))
                .with(Field::PdId, &id(number.0))
                .with(Field::ContextId, &id(uar.0))
        }
        ResEntry::Cq { number, uar, depth } => {
            let cqs =
                siblings.filter_map(|it| if let ResEntry::Qp { cqs, .. } = it { Some(cqs) } else { None });
            let users = cqs.flatten().filter(|&cq| cq == number).count() as u64;
            Fields::default()
                .with(Field::CqDepth, &depth)
                .with(Field::Users, &users)
                .with(Field::CqId, &id(number.0))
                .with(Field::ContextId, &id(uar.0))
        }
        ResEntry::Qp { number, pd, transport, state, psn, .. } => Fields::default()
            .with(Field::Port, &1u32)
            .with(Field::QpNumber, &u32::from(number.0))
            .with(Field::SendPsn, &psn)
            .with(Field::QpType, &if transport == Transport::Ud { UD } else { DRIVER })
            .with(Field::QpState, &(state as u8))
            .with(Field::PdId, &id(pd.0)),
        ResEntry::Mr { key, pd, length } => Fields::default()
            .with(Field::MrLength, &length)
            .with(Field::MrId, &key)
            .with(Field::PdId, &id(pd.0)),
        ResEntry::Ah(_) => Fields::default(),
    }
}
