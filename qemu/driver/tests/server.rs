//! The driver against the vfio-user server, with no QEMU between them.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::Result;
use az::Az;
use softefa_device_model::abi::admin::{AdminStatus, Opcode, REGISTER_BAR};
use softefa_device_model::abi::regs::Register;
use softefa_device_model::profile::{Profile, Resource};
use softefa_driver::{Backing, DMA_BASE, DMA_BYTES, Driver, Endpoint, Platform, probe};
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_hub::{Hub, HubConfig, NoFiles};
use softefa_qemu::server::{AdminApi, Server};
use tempfile::TempDir;
use vfio_bindings::bindings::vfio::*;
use vmm_sys_util::eventfd::EventFd;
use zerocopy::IntoBytes;

struct VfioUser(RefCell<vfio_user::Client>);

impl Backing for VfioUser {
    fn read(&self, region: u32, offset: u64, into: &mut [u8]) {
        self.0.borrow_mut().region_read(region, offset, into).unwrap();
    }

    fn write(&self, region: u32, offset: u64, data: &[u8]) {
        self.0.borrow_mut().region_write(region, offset, data).unwrap();
    }

    fn share(&mut self, memory: &File, address: u64) -> Result<()> {
        Ok(self.0.get_mut().dma_map(0, address, memory.metadata()?.len(), memory.as_raw_fd())?)
    }

    fn connect_interrupts(&mut self, triggers: &[EventFd]) -> Result<()> {
        let (flags, fds) = (
            VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
            triggers.iter().map(AsRawFd::as_raw_fd),
        );
        Ok(self.0.get_mut().set_irqs(
            VFIO_PCI_MSIX_IRQ_INDEX,
            flags,
            0,
            triggers.len().az(),
            &fds.collect::<Vec<_>>(),
        )?)
    }
}

struct Bench {
    server: Server,
    _hub: Hub,
    directory: TempDir,
}

impl Bench {
    fn new(api: AdminApi) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let fabric = FabricDir::new(directory.path());
        let _hub = Hub::start(&fabric, NoFiles, &HubConfig::default()).unwrap();
        let server =
            Server::start(&fabric, &NodeName::numbered(0), api, &[directory.path().join("card")]).unwrap();
        Self { server, _hub, directory }
    }

    fn connect(&self) -> Platform {
        let client = vfio_user::Client::new(&self.directory.path().join("card")).unwrap();
        Platform::new(Box::new(VfioUser(client.into()))).unwrap()
    }
}

#[test]
fn the_probe_passes_in_each_admin_format() {
    for api in [AdminApi::Plain, AdminApi::CheckedCompletions, AdminApi::LongCommands] {
        let bench = Bench::new(api);
        let platform = bench.connect();
        assert_eq!(Driver::start(&platform).unwrap().api, api as u32);
        assert_eq!(bench.server.violations(), 0);
        probe::run(&platform, |_| ()).unwrap();
        // Six page lists, six commands and two doorbells, and the checksum where there is one. A correct
        // driver may ask for a feature that the card lacks, so that refusal does not count.
        assert_eq!(bench.server.violations(), 6 + 6 + 2 + u64::from(api == AdminApi::LongCommands));
    }
}

fn allocate_all_domains(driver: &mut Driver) -> u64 {
    std::iter::repeat_with(|| driver.attempt(Opcode::AllocPd, 0, ()).unwrap().0)
        .take_while(|&it| it == AdminStatus::Success)
        .count() as u64
}

#[test]
fn a_reset_and_a_disconnection_each_free_everything() {
    let (bench, limit) = (Bench::new(AdminApi::default()), Profile::default().limit(Resource::Pd));
    for _ in 0..2 {
        let platform = bench.connect();
        let mut caps = u32::MAX;
        platform.function.read(REGISTER_BAR, Register::AqCaps as u64, caps.as_mut_bytes());
        assert_eq!(caps, 0);
        for _ in 0..2 {
            assert_eq!(allocate_all_domains(&mut Driver::start(&platform).unwrap()), limit);
        }
    }
}

/// Returns mostly plausible values, so that commands get past their first check.
fn word(random: &mut fastrand::Rng) -> u32 {
    match random.u8(..8) {
        0..3 => 0,
        3 => random.u32(..4),
        4 => 1 << random.u32(..32),
        5 => random.u32(..DMA_BYTES.az::<u32>()) & !0xfff,
        6 => (DMA_BASE >> 32) as u32,
        _ => random.u32(..),
    }
}

#[test]
fn nothing_that_a_guest_writes_harms_the_server() {
    let (bench, mut random) = (Bench::new(AdminApi::default()), fastrand::Rng::with_seed(1));
    let platform = bench.connect();
    let mut accepted = 0;
    for _ in 0..100 {
        let mut driver = Driver::start(&platform).unwrap();
        let mut endpoint = Endpoint::create(&mut driver).unwrap().make_ready(&mut driver).unwrap();
        for _ in 0..12 {
            let data: [u32; 8] =
                std::array::from_fn(|at| if at % 4 == 1 { endpoint.key.0 } else { word(&mut random) });
            endpoint.post(random.u8(..6), 0, data.as_bytes());
        }
        for _ in 0..100 {
            let arguments: [u32; 15] = std::array::from_fn(|_| word(&mut random));
            let entry = driver.frame(random.u8(..31), random.u8(..4) << 1, arguments.as_bytes());
            accepted += u32::from(driver.submit(&entry).unwrap().0 == AdminStatus::Success);
        }
        for _ in 0..200 {
            let region = [0, 0, 0, 2, 4, 7, random.u32(..8)][random.usize(..7)];
            let offset = [random.u64(..0x1c) * 4, word(&mut random).into(), u64::MAX - random.u64(..8)]
                [random.usize(..3)];
            let mut data = [word(&mut random), word(&mut random)];
            let data = &mut data.as_mut_bytes()[..[4, 4, 4, 1, 8, 0][random.usize(..6)]];
            platform.function.write(region, offset, data);
            platform.function.read(region, offset, data);
        }
    }
    assert!(accepted > 100);
    probe::run(&platform, |_| ()).unwrap();
}
