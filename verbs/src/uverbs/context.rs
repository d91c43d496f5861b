//! An opened device: the objects that the program has made, by handle.

use slab::Slab;
use softefa_device_model::abi::{
    AhNumber, CounterNumber, CqNumber, Key, PdNumber, QpNumber, QpState, Transport, UarNumber,
};
use softefa_fabric::telemetry::ResEntry;

use super::device_file::Area;
use super::pinned::Pinned;
use super::queue_pair::QpCapacity;
use crate::Error;

#[derive(Clone, Copy)]
pub(crate) struct Qp {
    pub number: QpNumber,
    pub transport: Transport,
    pub pd: PdNumber,
    pub cqs: [CqNumber; 2],
    pub psn: u32,
    /// The driver's own record, against which it checks a transition.
    pub state: QpState,
    pub capacity: QpCapacity,
    pub area: Area,
    /// The address of the library's `ibv_qp`, by convention.
    pub cookie: u64,
    /// The operations that have a completion counter, as the kernel numbers them.
    pub counted: u64,
}

impl Qp {
    pub fn item(self) -> ResEntry {
        let Self { number, pd, cqs, transport, state, psn, .. } = self;
        ResEntry::Qp { number, pd, cqs, transport, state, psn }
    }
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
    /// Each before those that it depends on.
    pub const IN_ORDER_OF_TEARDOWN: [Self; 6] =
        [Self::Qp, Self::Ah, Self::Mr, Self::Cq, Self::Counter, Self::Pd];
}

#[derive(Clone, Copy)]
pub(crate) enum Object {
    Qp(Qp),
    Ah(PdNumber, AhNumber),
    Mr(Key, Pinned),
    /// With the ring, if it is in the program's own memory.
    Cq(CqNumber, Area, Option<Pinned>),
    /// For successes, and for errors.
    Counter([(CounterNumber, Pinned); 2]),
    Pd(PdNumber),
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Qp(_) => Kind::Qp,
            Self::Ah(..) => Kind::Ah,
            Self::Mr(..) => Kind::Mr,
            Self::Cq(..) => Kind::Cq,
            Self::Counter(_) => Kind::Counter,
            Self::Pd(_) => Kind::Pd,
        }
    }
}

/// As the program gives it, so not yet known to be valid.
#[derive(Clone, Copy)]
pub(crate) struct Handle(pub u64);

pub(crate) struct Context {
    pub card: usize,
    /// `None` until GET_CONTEXT.
    pub uar: Option<UarNumber>,
    /// Its own, in the inventory.
    pub slot: Option<usize>,
    /// Each with its place.
    objects: Slab<(Object, usize)>,
}

impl Context {
    pub fn new(card: usize) -> Self {
        Self { card, uar: None, slot: None, objects: Slab::new() }
    }

    pub fn uar(&self) -> Result<UarNumber, Error> {
        self.uar.ok_or(Error::Misuse("the device has no context yet"))
    }

    pub fn insert(&mut self, object: Object, slot: usize) -> Handle {
        Handle(self.objects.insert((object, slot)) as u64)
    }

    /// Of a valid handle.
    pub fn slot(&self, handle: Handle) -> usize {
        self.objects[handle.0 as usize].1
    }

    pub fn remove(&mut self, handle: Handle) {
        self.objects.try_remove(handle.0 as usize);
    }

    pub fn handles(&self, kind: Kind) -> Vec<Handle> {
        self.objects
            .iter()
            .filter(|(_, (object, _))| object.kind() == kind)
            .map(|(index, _)| Handle(index as u64))
            .collect()
    }

    /// Such as "2 queue pairs, 1 protection domain".
    pub fn census(&self) -> String {
        let counts = Kind::IN_ORDER_OF_TEARDOWN.map(|kind| (self.handles(kind).len(), <&str>::from(kind)));
        let present = counts.iter().filter(|(count, _)| *count > 0);
        present
            .map(|(count, noun)| format!("{count} {noun}{}", if *count == 1 { "" } else { "s" }))
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn get(&mut self, Handle(handle): Handle, kind: Kind) -> Result<&mut Object, Error> {
        crate::error::require(i64::try_from(handle).is_ok(), "handle", handle)?;
        let (object, _) = self.objects.get_mut(handle as usize).ok_or(Error::NoSuchHandle(handle))?;
        if object.kind() == kind { Ok(object) } else { Err(Error::WrongKind { handle, wanted: kind.into() }) }
    }

    pub fn pd(&mut self, handle: Handle) -> Result<PdNumber, Error> {
        let Object::Pd(pd) = self.get(handle, Kind::Pd)? else { unreachable!("its kind was checked") };
        Ok(*pd)
    }

    pub fn cq(&mut self, handle: Handle) -> Result<CqNumber, Error> {
        let Object::Cq(cq, ..) = self.get(handle, Kind::Cq)? else { unreachable!("its kind was checked") };
        Ok(*cq)
    }

    pub fn counters(&mut self, handle: Handle) -> Result<[CounterNumber; 2], Error> {
        let Object::Counter(pair) = self.get(handle, Kind::Counter)? else {
            unreachable!("its kind was checked")
        };
        Ok(pair.map(|(counter, _)| counter))
    }

    pub fn qp(&mut self, handle: Handle) -> Result<&mut Qp, Error> {
        let Object::Qp(qp) = self.get(handle, Kind::Qp)? else { unreachable!("its kind was checked") };
        Ok(qp)
    }
}
