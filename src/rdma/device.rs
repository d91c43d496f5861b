//! An opened card, and the objects on it that are not queues.
#![allow(unsafe_code, reason = "passes objects to libibverbs")]

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicU8;

use anyhow::{Context, Result};
use az::Az;
use memmap2::{MmapOptions, MmapRaw};
use softefa_device_model::abi::Gid;
use softefa_fabric::topology::ibdev::PORT;
use zerocopy::{FromZeros, transmute};

use super::abi::*;
use super::library::{self, Object};

#[derive(Clone)]
pub struct Device {
    pub(super) context: Rc<Object>,
    pub sysfs: PathBuf,
    pub efa: efadv_device_attr,
}

fn efa_devices() -> Result<Vec<(Pointer, String)>> {
    let is_efa = |sysfs: &str| {
        std::fs::read_link(format!("{sysfs}/device/driver")).is_ok_and(|it| it.ends_with("efa"))
    };
    Ok(library::devices()?.into_iter().filter(|(_, sysfs)| is_efa(sysfs)).collect())
}

impl Device {
    pub fn count() -> Result<usize> {
        Ok(efa_devices()?.len())
    }

    /// Opens the machine's first EFA card.
    pub fn open() -> Result<Self> {
        let (device, sysfs) = efa_devices()?.into_iter().next().context("this machine has no EFA card")?;
        let mut efa = efadv_device_attr::new_zeroed();
        // SAFETY: the device is from the list, and the context is ours to close.
        let context = unsafe { Object::own(library::ibv_open_device(device)?, "ibv_close_device", &[]) };
        // SAFETY: it is a context, and the size is the structure's.
        unsafe {
            library::efadv_query_device(context.pointer, &mut efa, size_of::<efadv_device_attr>().az())
        }?;
        Ok(Self { context, sysfs: sysfs.into(), efa })
    }

    /// `capability` is one of `EFADV_DEVICE_ATTR_CAPS_*`.
    pub fn has(&self, capability: u32) -> bool {
        self.efa.device_caps & capability != 0
    }

    pub fn attributes(&self) -> Result<ibv_device_attr> {
        let mut attributes = FromZeros::new_zeroed();
        // SAFETY: it is a context.
        unsafe { library::ibv_query_device(self.context.pointer, &mut attributes) }.map(|_| attributes)
    }

    pub fn mtu(&self) -> Result<u32> {
        let mut port = ibv_port_attr::new_zeroed();
        // SAFETY: it is a context.
        unsafe { library::ibv_query_port(self.context.pointer, PORT, &mut port) }.map(|_| port.max_msg_sz)
    }

    pub fn gid(&self) -> Result<Gid> {
        let mut gid = [0; 2];
        // SAFETY: it is a context.
        unsafe { library::ibv_query_gid(self.context.pointer, PORT, 0, &mut gid) }?;
        Ok(transmute!(gid))
    }

    pub fn counter_limits(&self) -> Result<ibv_comp_cntr_caps> {
        let mut caps = ibv_comp_cntr_caps::new_zeroed();
        // SAFETY: it is a context, and the size is the structure's.
        unsafe {
            library::_ibv_query_comp_cntr_caps(
                self.context.pointer,
                &mut caps,
                size_of::<ibv_comp_cntr_caps>(),
            )
        }?;
        Ok(caps)
    }

    pub fn counter(&self) -> Result<Counter> {
        // SAFETY: it is a context, and the counter is ours to destroy.
        unsafe {
            let counter = library::ibv_create_comp_cntr(self.context.pointer, &FromZeros::new_zeroed())?;
            Ok(Counter(Object::own(counter, "ibv_destroy_comp_cntr", &[&self.context])))
        }
    }

    pub fn pd(&self) -> Result<Pd> {
        // SAFETY: it is a context, and the PD is ours to free.
        let object = unsafe {
            Object::own(library::ibv_alloc_pd(self.context.pointer)?, "ibv_dealloc_pd", &[&self.context])
        };
        Ok(Pd { object, device: self.clone() })
    }
}

#[derive(Clone)]
pub struct Counter(pub(super) Rc<Object>);

impl Counter {
    pub fn read(&self) -> Result<u64> {
        let mut value = 0;
        // SAFETY: it is a counter.
        unsafe { library::ibv_read_comp_cntr(self.0.pointer, &mut value) }.map(|_| value)
    }
}

#[derive(Clone)]
pub struct Pd {
    pub(super) object: Rc<Object>,
    pub device: Device,
}

impl Pd {
    pub fn ah(&self, destination: Gid) -> Result<Ah> {
        let attributes =
            ibv_ah_attr { dgid: destination.0, is_global: 1, port_num: PORT, ..FromZeros::new_zeroed() };
        // SAFETY: it is a PD, and the AH is ours to destroy.
        unsafe {
            let ah = library::ibv_create_ah(self.object.pointer, &attributes)?;
            Ok(Ah(Object::own(ah, "ibv_destroy_ah", &[&self.object])))
        }
    }

    /// Registers new memory of `length` bytes.
    pub fn region(&self, length: usize, access: u32) -> Result<Region> {
        let memory = MmapOptions::new().len(length).map_anon().context("cannot map memory")?;
        self.register(Rc::new(memory.into()), length, access)
    }

    /// Registers the first `length` bytes of a region's memory once more.
    pub fn alias(&self, region: &Region, length: usize, access: u32) -> Result<Region> {
        self.register(region.memory.clone(), length, access)
    }

    fn register(&self, memory: Rc<MmapRaw>, length: usize, access: u32) -> Result<Region> {
        assert!(length <= memory.len());
        // SAFETY: it is a PD, and the MR is ours to deregister. The memory outlives it, as the later field.
        unsafe {
            let mr = library::ibv_reg_mr(self.object.pointer, memory.as_ptr() as Pointer, length, access)?;
            let ibv_mr { lkey, rkey, .. } = (mr as *const ibv_mr).read();
            Ok(Region { _mr: Object::own(mr, "ibv_dereg_mr", &[&self.object]), memory, lkey, rkey })
        }
    }
}

#[derive(Clone)]
pub struct Ah(pub(super) Rc<Object>);

impl Ah {
    pub fn number(&self) -> Result<u16> {
        let mut attributes = efadv_ah_attr::new_zeroed();
        // SAFETY: it is an AH, and the size is the structure's.
        unsafe { library::efadv_query_ah(self.0.pointer, &mut attributes, size_of::<efadv_ah_attr>().az()) }?;
        Ok(attributes.ahn)
    }
}

/// An MR, with its memory.
pub struct Region {
    _mr: Rc<Object>,
    memory: Rc<MmapRaw>,
    pub lkey: u32,
    pub rkey: u32,
}

impl Region {
    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping lasts while `self` does, and atomics may be changed by the card.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len()) }
    }

    pub fn address(&self) -> u64 {
        self.memory.as_ptr() as u64
    }

    /// Names the first bytes of the region.
    pub fn first(&self, length: u32) -> ibv_sge {
        ibv_sge { addr: self.address(), length, lkey: self.lkey }
    }
}
