//! An opened device: the objects that the program has made, by handle.

use std::ops::Range;

use az::SaturatingAs;
use slab::Slab;
use softefa_device_model::abi::{
    AhNumber, CounterNumber, CqNumber, Key, PdNumber, QpNumber, QpState, Transport, UarNumber,
};
use softefa_fabric::telemetry::ResEntry;

use super::device_file::Area;
use super::pinned::Pinned;
use crate::Error;
use crate::abi::ib_user_ioctl_verbs::ib_uverbs_qp_cap;
use crate::engine::EngineId;
use crate::error::require;
use crate::memory::gpu::GPU_PAGE_SIZE;

#[derive(Clone, Copy)]
pub(crate) struct Qp {
    pub number: QpNumber,
    pub transport: Transport,
    pub pd: PdNumber,
    pub send_cq: CqNumber,
    pub recv_cq: CqNumber,
    pub psn: u32,
    /// The driver checks a transition against this record of its own, and does not ask the card.
    pub state: QpState,
    pub capacity: ib_uverbs_qp_cap,
    pub area: Area,
    /// This is the QP's `user_handle`, in which libibverbs passes the address of its `ibv_qp`.
    pub cookie: u64,
    /// These operations have a completion counter. The bits are `ib_uverbs_qp_attach_comp_cntr_op`.
    pub counted_operations: u32,
}

impl Qp {
    pub fn res_entry(self) -> ResEntry {
        let Self { number, pd, send_cq, recv_cq, transport, state, psn, .. } = self;
        ResEntry::Qp { number, pd, cqs: [send_cq, recv_cq], transport, state, psn }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Cq {
    pub number: CqNumber,
    pub area: Area,
    /// The ring is here, and not in `area`, if the program has brought its own.
    pub own_ring: Option<Pinned>,
}

/// One of the card's event counters, with the program's memory that holds its value.
#[derive(Clone, Copy)]
pub(crate) struct EventCounter {
    pub number: CounterNumber,
    pub memory: Pinned,
}

/// A completion counter, which takes two of the card's event counters.
#[derive(Clone, Copy)]
pub(crate) struct CompCounter {
    pub completions: EventCounter,
    pub errors: EventCounter,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
pub(crate) enum Kind {
    #[strum(serialize = "queue pair")]
    Qp,
    #[strum(serialize = "address handle")]
    Ah,
    #[strum(serialize = "memory region")]
    Mr,
    #[strum(serialize = "completion queue")]
    Cq,
    #[strum(serialize = "completion counter")]
    Counter,
    #[strum(serialize = "protection domain")]
    Pd,
}

impl Kind {
    /// Each kind comes before those that it depends on.
    pub const IN_ORDER_OF_TEARDOWN: [Self; 6] =
        [Self::Qp, Self::Ah, Self::Mr, Self::Cq, Self::Counter, Self::Pd];
}

#[derive(Clone, Copy)]
pub(crate) enum Object {
    Qp(Qp),
    Ah(PdNumber, AhNumber),
    Mr(Key, Pinned),
    Cq(Cq),
    Counter(CompCounter),
    Pd(PdNumber),
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Qp(_) => Kind::Qp,
            Self::Ah(..) => Kind::Ah,
            Self::Mr(..) => Kind::Mr,
            Self::Cq(_) => Kind::Cq,
            Self::Counter(_) => Kind::Counter,
            Self::Pd(_) => Kind::Pd,
        }
    }
}

/// A handle as the program gave it, which may name no object.
#[derive(Clone, Copy)]
pub(crate) struct Handle(pub u64);

impl Handle {
    fn index(self) -> usize {
        self.0.saturating_as()
    }
}

struct Entry {
    object: Object,
    restrack_slot: usize,
}

/// The state of one opened device, which the kernel keeps in an `ib_ucontext`.
pub(crate) struct Context {
    pub card: usize,
    pub engine: EngineId,
    /// The context has no UAR until `UVERBS_METHOD_GET_CONTEXT` has been served.
    pub uar: Option<UarNumber>,
    /// This is where the context itself is listed in the resource table.
    pub restrack_slot: Option<usize>,
    objects: Slab<Entry>,
}

impl Context {
    pub fn new(card: usize, engine: EngineId) -> Self {
        Self { card, engine, uar: None, restrack_slot: None, objects: Slab::new() }
    }

    pub fn uar(&self) -> Result<UarNumber, Error> {
        self.uar.ok_or(Error::Misuse("the device has no context yet"))
    }

    pub fn insert(&mut self, object: Object, restrack_slot: usize) -> Handle {
        Handle(self.objects.insert(Entry { object, restrack_slot }) as u64)
    }

    /// Panics unless the handle is valid.
    pub fn restrack_slot_of(&self, handle: Handle) -> usize {
        self.objects[handle.index()].restrack_slot
    }

    pub fn remove(&mut self, handle: Handle) {
        self.objects.try_remove(handle.index());
    }

    pub fn handles(&self, kind: Kind) -> Vec<Handle> {
        self.objects
            .iter()
            .filter(|(_, entry)| entry.object.kind() == kind)
            .map(|(index, _)| Handle(index as u64))
            .collect()
    }

    /// Lists the ranges of the address space that are registered with huge pages.
    pub fn huge_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.objects.iter().filter_map(|(_, entry)| match entry.object {
            Object::Mr(_, Pinned { extent, page_size }) if page_size > GPU_PAGE_SIZE => {
                Some(extent.start.offset..extent.start.offset + extent.length)
            }
            _ => None,
        })
    }

    /// Describes the objects that are left, as in "2 queue pairs, 1 protection domain".
    pub fn census(&self) -> String {
        let counts = Kind::IN_ORDER_OF_TEARDOWN.map(|kind| (self.handles(kind).len(), <&str>::from(kind)));
        let present = counts.iter().filter(|(count, _)| *count > 0);
        present
            .map(|(count, noun)| format!("{count} {noun}{}", if *count == 1 { "" } else { "s" }))
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn get(&mut self, handle: Handle, kind: Kind) -> Result<&mut Object, Error> {
        require(i64::try_from(handle.0).is_ok(), "handle", handle.0)?;
        let Entry { object, .. } =
            self.objects.get_mut(handle.index()).ok_or(Error::NoSuchHandle(handle.0))?;
        if object.kind() != kind {
            return Err(Error::WrongKind { handle: handle.0, wanted: kind.into() });
        }
        Ok(object)
    }

    pub fn pd(&mut self, handle: Handle) -> Result<PdNumber, Error> {
        let Object::Pd(pd) = self.get(handle, Kind::Pd)? else { unreachable!("its kind was checked") };
        Ok(*pd)
    }

    pub fn cq(&mut self, handle: Handle) -> Result<CqNumber, Error> {
        let Object::Cq(cq) = self.get(handle, Kind::Cq)? else { unreachable!("its kind was checked") };
        Ok(cq.number)
    }

    pub fn counter(&mut self, handle: Handle) -> Result<CompCounter, Error> {
        let Object::Counter(pair) = self.get(handle, Kind::Counter)? else {
            unreachable!("its kind was checked")
        };
        Ok(*pair)
    }

    pub fn qp(&mut self, handle: Handle) -> Result<&mut Qp, Error> {
        let Object::Qp(qp) = self.get(handle, Kind::Qp)? else { unreachable!("its kind was checked") };
        Ok(qp)
    }
}
