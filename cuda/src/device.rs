//! The node's GPUs, and what they say about themselves.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use softefa_device_model::profile::PciAddress;
use softefa_fabric::gpus::{CUDA_VERSION, NodeGpus};
use softefa_os::stderr::say;

use crate::api::{In, Out};
use crate::memory;
use crate::status::{Error, Result, require};

const RUNTIME_VERSION: c_int = 12_090;
static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);

pub fn node() -> Result<&'static NodeGpus> {
    static GPUS: OnceLock<Option<NodeGpus>> = OnceLock::new();
    let find = || {
        NodeGpus::current().inspect_err(|error| say(format_args!("this process has no GPU: {error}"))).ok()
    };
    GPUS.get_or_init(find).as_ref().ok_or(Error::NoDevice)
}

/// From CUDA's ordinals to positions on the node.
fn visible() -> Result<&'static [usize]> {
    static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();
    let node = node()?;
    Ok(VISIBLE.get_or_init(|| match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(|word| node.find(word)).collect(),
        Err(_) => (0..node.addresses.len()).collect(),
    }))
}

pub fn initialize() -> Result {
    if !IS_INITIALIZED.load(Acquire) {
        visible()?.first().ok_or(Error::NoDevice)?;
        memory::initialize(node()?.model.gpudirect)?;
        IS_INITIALIZED.store(true, Release);
    }
    Ok(())
}

fn initialized() -> Result<&'static [usize]> {
    if IS_INITIALIZED.load(Acquire) { visible() } else { Err(Error::NotInitialized) }
}

/// A position on the node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub usize);

impl Device {
    pub fn of(ordinal: c_int) -> Result<Self> {
        initialized()?.get(ordinal as usize).map(|&position| Self(position)).ok_or(Error::InvalidDevice)
    }

    pub fn ordinal(self) -> Result<c_int> {
        initialized()?.iter().position(|&it| it == self.0).map(|it| it as c_int).ok_or(Error::InvalidDevice)
    }

    fn address(self) -> Result<PciAddress> {
        Ok(node()?.addresses[self.0])
    }

    /// Numbered as in `CUdevice_attribute`. What is not listed, the stand-in lacks.
    fn attribute(self, attribute: c_int) -> Result<c_int> {
        let (model, address) = (&node()?.model, self.address()?);
        require((1..200).contains(&attribute))?;
        Ok(match attribute {
            WARP_SIZE => 32,
            PCI_BUS => address.bus.into(),
            PCI_DEVICE => address.device.into(),
            MAJOR => model.compute_capability[0].into(),
            MINOR => model.compute_capability[1].into(),
            MAPS_HOST_MEMORY
            | UNIFIED_ADDRESSING
            | REGISTERS_HOST_MEMORY
            | VIRTUAL_MEMORY
            | EXPORTS_DESCRIPTORS => 1,
            GPUDIRECT_WITH_VIRTUAL_MEMORY | GPUDIRECT | GPUDIRECT_FLUSH | DMA_BUF => model.gpudirect.into(),
            _ => 0,
        })
    }

    /// The `cudaDeviceProp` of CUDA 12.
    fn properties(self) -> Result<[u8; 1032]> {
        let (node, mut bytes) = (node()?, [0; 1032]);
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        put(0, node.model.name.as_bytes());
        put(256, &node.uuid(self.0));
        put(288, &node.memory().to_ne_bytes());
        for (at, attribute) in [
            (308, WARP_SIZE),
            (360, MAJOR),
            (364, MINOR),
            (400, MAPS_HOST_MEMORY),
            (584, PCI_BUS),
            (588, PCI_DEVICE),
            (604, UNIFIED_ADDRESSING),
        ] {
            put(at, &self.attribute(attribute)?.to_ne_bytes());
        }
        Ok(bytes)
    }
}

const WARP_SIZE: c_int = 10;
const MAPS_HOST_MEMORY: c_int = 19;
const PCI_BUS: c_int = 33;
const PCI_DEVICE: c_int = 34;
const UNIFIED_ADDRESSING: c_int = 41;
const MAJOR: c_int = 75;
const MINOR: c_int = 76;
const REGISTERS_HOST_MEMORY: c_int = 99;
const VIRTUAL_MEMORY: c_int = 102;
const EXPORTS_DESCRIPTORS: c_int = 103;
const GPUDIRECT_WITH_VIRTUAL_MEMORY: c_int = 110;
const GPUDIRECT: c_int = 116;
const GPUDIRECT_FLUSH: c_int = 117;
const DMA_BUF: c_int = 124;

api! {
    fn [cuInit](flags: c_uint) {
        require(flags == 0).and_then(|()| initialize())
    }
    fn [cuDriverGetVersion, cudaDriverGetVersion](version: Out<c_int>) {
        version.set(CUDA_VERSION)
    }
    fn [cudaRuntimeGetVersion](version: Out<c_int>) {
        version.set(RUNTIME_VERSION)
    }
    fn [cuDeviceGetCount, cudaGetDeviceCount](count: Out<c_int>) {
        count.set(initialized()?.len() as c_int)
    }
    fn [cuDeviceGet](device: Out<c_int>, ordinal: c_int) {
        device.set(Device::of(ordinal).map(|_| ordinal)?)
    }
    fn [cuDeviceGetName](name: Out<c_char>, room: c_int, device: c_int) {
        name.set_text(room, &Device::of(device).and(node())?.model.name)
    }
    fn [cuDeviceGetUuid, cuDeviceGetUuid_v2](uuid: Out<[u8; 16]>, device: c_int) {
        uuid.set(node()?.uuid(Device::of(device)?.0))
    }
    fn [cuDeviceTotalMem_v2](bytes: Out<u64>, device: c_int) {
        bytes.set(Device::of(device).and(node())?.memory())
    }
    fn [cuDeviceGetAttribute, cudaDeviceGetAttribute](value: Out<c_int>, attribute: c_int, device: c_int) {
        value.set(Device::of(device)?.attribute(attribute)?)
    }
    fn [cudaGetDeviceProperties_v2](properties: Out<[u8; 1032]>, device: c_int) {
        properties.set(Device::of(device)?.properties()?)
    }
    fn [cuDeviceGetPCIBusId, cudaDeviceGetPCIBusId](id: Out<c_char>, room: c_int, device: c_int) {
        id.set_text(room, &Device::of(device)?.address()?.to_string().to_uppercase())
    }
    fn [cuDeviceGetByPCIBusId, cudaDeviceGetByPCIBusId](device: Out<c_int>, id: In<u8>) {
        device.set(Device(node()?.find(&id.text()?).ok_or(Error::InvalidDevice)?).ordinal()?)
    }
    fn [cuDeviceCanAccessPeer, cudaDeviceCanAccessPeer](can: Out<c_int>, device: c_int, peer: c_int) {
        can.set((Device::of(device)? != Device::of(peer)?).into())
    }
}
