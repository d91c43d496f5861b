//! A node's GPUs, as the CUDA stand-in, `nvidia-smi` and the cards all know them.

mod export;
mod memory;
pub mod shim;

use std::error::Error;

use softefa_device_model::abi::Gid;
use softefa_device_model::profile::{Gpu, PciAddress};

pub use self::export::{Export, Purpose};
pub use self::memory::{GpuFile, Region};
use crate::control::Client;
use crate::topology::NodeName;

pub const CUDA_VERSION: i32 = 13_000;
/// This is the first driver that supports [`CUDA_VERSION`].
pub const DRIVER_VERSION: &str = "580.65.06";

pub struct NodeGpus {
    pub model: Gpu,
    pub addresses: Vec<PciAddress>,
    first_card: Gid,
}

impl NodeGpus {
    pub fn of(hub: &mut Client, node: &NodeName) -> Result<Self, Box<dyn Error>> {
        let instance = hub.instance(node)?;
        let first_card = hub.describe(node)?[0].gid;
        let addresses = instance.gpus().collect();
        Ok(Self {
            model: instance.gpu.ok_or(format!("the instance type of {node} has none"))?,
            addresses,
            first_card,
        })
    }

    /// Returns the size of each GPU's memory, in bytes.
    pub fn memory(&self) -> u64 {
        u64::from(self.model.memory_mib) << 20
    }

    pub fn uuid(&self, position: usize) -> [u8; 16] {
        (u128::from_be_bytes(self.first_card.0).rotate_left(64) | position as u128).to_be_bytes()
    }

    pub fn uuid_text(&self, position: usize) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid(position)));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    /// Returns the PCI address as NVIDIA's tools write it.
    pub fn bus_id(&self, position: usize) -> String {
        format!("0000{}", self.addresses[position]).to_uppercase()
    }

    /// Finds a GPU by its position, its UUID or its PCI address.
    pub fn find(&self, word: &str) -> Option<usize> {
        let word = word.trim();
        let is_address =
            |position| word.contains(':') && self.bus_id(position).ends_with(&word.to_uppercase());
        (0..self.addresses.len())
            .find(|&it| word.parse() == Ok(it) || word == self.uuid_text(it) || is_address(it))
    }
}
