//! Keeps track of the objects that the driver has made, to tell when it forgets one.

use az::WrappingAs;
use rustc_hash::FxHashMap;

use super::commands::{Command, Response};
use super::{Bus, PciDevice};
use crate::abi::admin::{self, Opcode};
use crate::abi::{AhNumber, CounterNumber, CqNumber, EqNumber, Key, PdNumber, QpNumber, UarNumber};
use crate::card::fast_mr::key_index;
use crate::error::{Origin, Violation};
use crate::platform::{Address, Extent, Observer};
use zerocopy::{FromBytes, IntoBytes};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Object {
    Uar(UarNumber),
    Pd(PdNumber),
    Eq(EqNumber),
    Ah(AhNumber),
    Mr(Key),
    Cq(CqNumber),
    Qp(QpNumber),
    Counter(CounterNumber),
}

impl Object {
    /// The response that makes an object starts with its number, and so does the command that destroys it.
    fn named(opcode: Opcode, bytes: &[u8]) -> Option<Self> {
        use Opcode::*;
        let (word, _) = u32::read_from_prefix(bytes).ok()?;
        let number = word.wrapping_as();
        Some(match opcode {
            AllocUar | DeallocUar => Self::Uar(UarNumber(number)),
            AllocPd | DeallocPd => Self::Pd(PdNumber(number)),
            CreateEq | DestroyEq => Self::Eq(EqNumber(number)),
            CreateAh | DestroyAh => Self::Ah(AhNumber(number)),
            RegMr | AllocMr | DeregMr => Self::Mr(Key(word)),
            CreateCq | DestroyCq => Self::Cq(CqNumber(number)),
            CreateQp | DestroyQp => Self::Qp(QpNumber(number)),
            CreateEventCounter | DestroyEventCounter => Self::Counter(CounterNumber(number)),
            _ => return None,
        })
    }

    fn describe(self) -> String {
        match self {
            Self::Uar(it) => it.to_string(),
            Self::Pd(it) => it.to_string(),
            Self::Eq(it) => it.to_string(),
            Self::Ah(it) => it.to_string(),
            Self::Mr(key) => format!("the MR with {key}"),
            Self::Cq(it) => it.to_string(),
            Self::Qp(it) => it.to_string(),
            Self::Counter(it) => it.to_string(),
        }
    }
}

pub(super) fn destroys(opcode: Opcode) -> bool {
    use Opcode::*;
    matches!(
        opcode,
        DeallocUar
            | DeallocPd
            | DestroyEq
            | DestroyAh
            | DeregMr
            | DestroyCq
            | DestroyQp
            | DestroyEventCounter
    )
}

struct Record {
    opcode: Opcode,
    ordinal: u64,
    /// The card may use this memory for as long as the object exists.
    memory: Vec<Extent>,
}

#[derive(Default)]
pub(super) struct Audit {
    /// An AH that is made twice has one number, and two records.
    objects: FxHashMap<Object, Vec<Record>>,
    commands: u64,
    /// A reset of the machine unmaps everything too, so these count only once the driver is seen to go on.
    suspicions: Vec<Violation>,
    /// A fault rule has kept the driver from destroying an object, or from knowing what the card has.
    pub is_excused: bool,
}

impl Record {
    fn origin(&self, object: Object) -> Origin {
        Origin { object: object.describe(), opcode: self.opcode, ordinal: self.ordinal }
    }
}

impl Audit {
    fn raise_suspicions(&mut self, bus: &impl Bus) {
        self.suspicions.drain(..).for_each(|it| bus.observer().warn(it));
    }

    /// A driver may name a fast MR by any generation of its key.
    fn as_created(&self, object: Object) -> Object {
        let Object::Mr(key) = object else { return object };
        if self.objects.contains_key(&object) {
            return object;
        }
        let is_same = |it: &&Object| matches!(it, Object::Mr(first) if key_index(*first) == key_index(key));
        let fast_mrs =
            self.objects.iter().filter(|(_, records)| records.iter().any(|it| it.opcode == Opcode::AllocMr));
        fast_mrs.map(|(it, _)| it).find(is_same).copied().unwrap_or(object)
    }

    /// Call it when the driver resets the card while the machine goes on.
    pub fn close(&mut self, bus: &impl Bus) {
        self.raise_suspicions(bus);
        let records = self
            .objects
            .iter()
            .flat_map(|(&object, records)| records.iter().map(move |it| it.origin(object)));
        let mut left: Vec<_> = records.filter(|_| !self.is_excused).collect();
        left.sort_by_key(|it| it.ordinal);
        left.into_iter().for_each(|origin| bus.observer().warn(Violation::LeftOnCard(origin)));
    }
}

impl PciDevice {
    /// Stops blaming the driver for what it does, until it resets the card.
    pub fn excuse_driver(&mut self) {
        self.audit.is_excused = true;
    }

    /// Reports that an IOMMU no longer lets the card reach this range.
    pub fn note_unmapping(&mut self, start: u64, length: u64) {
        let Audit { objects, suspicions, is_excused: false, .. } = &mut self.audit else { return };
        let overlap = |it: &Extent| {
            let address = it.start.offset.max(start);
            (address - start < length && address - it.start.offset < it.length).then_some(address)
        };
        for (&object, records) in objects {
            for record in records {
                if let Some(address) = record.memory.iter().find_map(overlap) {
                    record.memory.clear();
                    suspicions.push(Violation::UnmappedInUse { address, origin: record.origin(object) });
                }
            }
        }
    }

    /// `response` is `None` if the command has failed.
    pub(super) fn audit_command(&mut self, bus: &impl Bus, command: &Command, response: Option<&Response>) {
        self.audit.raise_suspicions(bus);
        self.audit.commands += 1;
        let (opcode, Some(response)) = (command.opcode, response) else { return };
        if !destroys(opcode) {
            if let Some(object) = Object::named(opcode, response.0.as_bytes()) {
                let record =
                    Record { opcode, ordinal: self.audit.commands, memory: self.memory_of(object, command) };
                self.audit.objects.entry(object).or_default().push(record);
            }
        } else if let Some(object) =
            Object::named(opcode, command.payload).map(|it| self.audit.as_created(it))
            && self
                .audit
                .objects
                .get_mut(&object)
                .is_some_and(|records| records.pop().is_some() && records.is_empty())
        {
            self.audit.objects.remove(&object);
        }
    }

    fn memory_of(&self, object: Object, command: &Command) -> Vec<Extent> {
        let (start, length) = match object {
            // An MR without translation names whatever memory is mapped.
            Object::Mr(_)
                if command.opcode == Opcode::RegMr
                    && command.arguments::<admin::RegMrCmd>().flags
                        & admin::RegMrCmd::MEM_ADDR_PHY_MODE_EN
                        != 0 =>
            {
                return Vec::new();
            }
            Object::Mr(key) => return self.card.mrs.by_key.get(&key).map_or(Vec::new(), |mr| mr.extents()),
            Object::Cq(cq) => {
                let config = self.card.cqs[&cq].config;
                (config.ring, u64::from(config.capacity()) * u64::from(config.entry_size))
            }
            Object::Qp(qp) => {
                let ring = self.card.qps[&qp].config.receive_ring;
                (ring.start, u64::from(ring.entries) * u64::from(ring.entry_size))
            }
            Object::Eq(_) => {
                let admin::CreateEqCmd { ba, depth, .. } = command.arguments();
                (Address::host(ba), u64::from(depth) * size_of::<admin::Eqe>() as u64)
            }
            Object::Counter(_) => {
                (Address::host(command.arguments::<admin::CreateEventCounterCmd>().paddr), 8)
            }
            Object::Uar(_) | Object::Pd(_) | Object::Ah(_) => return Vec::new(),
        };
        vec![Extent { start, length }]
    }
}
