//! Writes a node's `/sys` and `/dev/infiniband`, as real files in the fabric's directory.

pub mod classes;
mod pci;
mod pci_regs;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use softefa_device_model::profile::{Instance, Version};
use softefa_fabric::gpus::DRIVER_VERSION;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::topology::CardInfo;
use softefa_fabric::topology::ibdev::{
    EFA_UVERBS_ABI_VERSION, IB_PORT_ACTIVE, IB_PORT_PHYS_STATE_LINK_UP, IB_USER_VERBS_ABI_VERSION, PortRate,
    RDMA_NODE_UNSPECIFIED, device_number,
};
use softefa_os::public_files::{make_public_directory, write_public_file};

/// The kernel keeps a counter's value for 10 ms, which it rounds up to three ticks of 4 ms.
const LIFESPAN_MS: u32 = 12;
/// A node that was given no driver and no kernel has every feature, and so shows the release that is taken to have them.
const NEWEST_DRIVER: Version = Version(3, 2);
/// This is the size of Linux 7.3's `efa.ko` in memory.
const MODULE_BYTES: u32 = 118_784;
const DMA_BITS: u32 = 48;
const PEERMEM_VERSION: &str = "1.2.3";

/// Writes the nodes' files for the hub.
#[derive(Default)]
pub struct Writer {
    /// This is what each counter's file holds, so that only the files that change are written again. The
    /// outer key is the node's directory.
    counters: FxHashMap<PathBuf, FxHashMap<PathBuf, u64>>,
}

fn write(path: &Path, text: impl std::fmt::Display) -> io::Result<()> {
    write_public_file(path, format!("{text}\n"))
}

/// Links two paths below `sys`. The link is relative, so it holds wherever the tree is seen.
fn link<'a>(sys: &Path, from: &'a str, to: &'a str) -> io::Result<()> {
    if let Some(parent) = sys.join(from).parent() {
        make_public_directory(parent)?;
    }
    // Like the kernel, it goes up only as far as the parent of `to` requires.
    let parents = |path: &'a str| Path::new(path).parent().into_iter().flatten();
    let shared = parents(from).zip(parents(to)).take_while(|(one, other)| one == other).count();
    let up = std::iter::repeat_n("..".as_ref(), parents(from).count() - shared);
    symlink(up.chain(Path::new(to).iter().skip(shared)).collect::<PathBuf>(), sys.join(from))
}

/// Formats a GID or a GUID as sysfs does, in groups of four hexadecimal digits.
fn colon_hex(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn write_card(root: &Path, pci: &str, index: usize, card: &CardInfo) -> io::Result<()> {
    let sys = root.join("sys");
    let name = card.device_name();
    let device = format!("{pci}/infiniband/{name}");
    let port = format!("{device}/ports/1");
    let verbs = format!("{pci}/infiniband_verbs/uverbs{index}");
    let (major, minor) = device_number(index);
    let files: &[(&str, &str, &dyn std::fmt::Display)] = &[
        (&device, "node_type", &format!("{RDMA_NODE_UNSPECIFIED}: unspecified")),
        (&device, "node_guid", &colon_hex(&card.node_guid().to_be_bytes())),
        (&device, "sys_image_guid", &colon_hex(&[0; 8])),
        (&device, "node_desc", &""),
        (&device, "fw_ver", &""),
        (&device, "uevent", &format!("NAME={name}")),
        (&device, "hw_counters/lifespan", &LIFESPAN_MS),
        (&port, "state", &format!("{IB_PORT_ACTIVE}: ACTIVE")),
        (&port, "phys_state", &format!("{IB_PORT_PHYS_STATE_LINK_UP}: LinkUp")),
        (&port, "rate", &PortRate::of(&card.shown_profile()).text),
        (&port, "link_layer", &"Unknown"),
        (&port, "lid", &"0x0"),
        (&port, "lid_mask_count", &1),
        (&port, "sm_lid", &"0x0"),
        (&port, "sm_sl", &0),
        (&port, "cap_mask", &"0x00000000"),
        (&port, "gids/0", &colon_hex(&card.gid.0)),
        (&port, "gid_attrs/types/0", &"IB/RoCE v1"),
        (&port, "pkeys/0", &"0xffff"),
        (&port, "hw_counters/lifespan", &LIFESPAN_MS),
        (&verbs, "ibdev", &name),
        (&verbs, "abi_version", &EFA_UVERBS_ABI_VERSION),
        (&verbs, "dev", &format!("{major}:{minor}")),
        (
            &verbs,
            "uevent",
            &format!("MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/uverbs{index}\nDEVMODE=0666"),
        ),
        (pci, "enable", &1),
        (pci, "dma_mask_bits", &DMA_BITS),
        (pci, "consistent_dma_mask_bits", &DMA_BITS),
        (pci, "driver_override", &"(null)"),
        (pci, "power_state", &"D0"),
    ];
    for (directory, file, text) in files {
        write(&sys.join(directory).join(file), text)?;
    }
    for (from, to) in [
        (format!("class/infiniband/{name}"), &*device),
        (format!("class/infiniband_verbs/uverbs{index}"), &verbs),
        (format!("bus/pci/drivers/efa/{}", card.pci), pci),
        (format!("{pci}/driver"), "bus/pci/drivers/efa"),
        (format!("{device}/device"), pci),
        (format!("{verbs}/device"), pci),
        (format!("{device}/subsystem"), "class/infiniband"),
        (format!("{verbs}/subsystem"), "class/infiniband_verbs"),
        (format!("dev/char/{major}:{minor}"), &verbs),
    ] {
        link(&sys, &from, to)?;
    }
    Ok(())
}

/// Writes the files that the shim shows as character devices, and opens as such.
pub fn write_devices(root: &Path, instance: &Instance) -> io::Result<()> {
    let present = (0..instance.cards().count()).filter(|&index| !instance.system.is_missing(index));
    present.map(|index| root.join(format!("dev/infiniband/uverbs{index}"))).try_for_each(|device| {
        write_public_file(&device, "")?;
        fs::set_permissions(device, Permissions::from_mode(0o666))
    })
}

fn write_module(root: &Path, Instance { system, .. }: &Instance) -> io::Result<()> {
    let (sys, module) = (root.join("sys"), root.join("sys/module/efa"));
    let version = system.efa_driver.or(system.linux.is_none().then_some(NEWEST_DRIVER));
    let files = [
        ("initstate", "live".into()),
        ("coresize", MODULE_BYTES.to_string()),
        ("initsize", "0".into()),
        ("refcnt", "0".into()),
    ];
    let of_aws = version.into_iter().flat_map(|it| [("version", format!("{it}.0g")), ("taint", "OE".into())]);
    files.into_iter().chain(of_aws).try_for_each(|(name, text)| write(&module.join(name), text))?;
    make_public_directory(&module.join("holders"))?;
    link(&sys, "module/efa/drivers/pci:efa", "bus/pci/drivers/efa")?;
    link(&sys, "bus/pci/drivers/efa/module", "module/efa")?;
    // The extra dot keeps an enclosing run's shim from answering.
    let hosts = fs::read_to_string("/proc/./modules").unwrap_or_default();
    let others: String = hosts.split_inclusive('\n').filter(|line| !line.starts_with("efa ")).collect();
    write_public_file(
        &root.join("proc/modules"),
        format!("efa {MODULE_BYTES} 0 - Live 0x{:016x}\n{others}", 0),
    )
}

fn write_dmi(sys: &Path, instance_type: &str, first_card: &CardInfo) -> io::Result<()> {
    const ID: &str = "devices/virtual/dmi/id";
    let instance_id = format!("i-0{:012x}{:04x}", first_card.serial_number() >> 16, first_card.id.index());
    let files = [
        ("product_name", instance_type),
        ("board_asset_tag", &instance_id),
        ("sys_vendor", "Amazon EC2"),
        ("board_vendor", "Amazon EC2"),
    ];
    for (name, text) in files {
        write(&sys.join(ID).join(name), text)?;
    }
    link(sys, "class/dmi/id", ID)
}

impl Writer {
    pub fn create(&mut self, root: &Path, instance: &Instance, cards: &[CardSnapshot]) -> io::Result<()> {
        let sys = root.join("sys");
        // An earlier attempt may have failed halfway.
        for directory in ["bus", "class", "dev", "devices", "module"]
            .map(|it| sys.join(it))
            .iter()
            .filter(|it| it.exists())
        {
            fs::remove_dir_all(directory)?;
        }
        self.forget(root);
        write(&sys.join("class/infiniband_verbs/abi_version"), IB_USER_VERBS_ABI_VERSION)?;
        write_module(root, instance)?;
        let gpu = instance.gpu.as_ref();
        let has_peermem = gpu.is_some_and(|it| it.gpudirect && !it.dmabuf_only);
        for (module, version, is_loaded) in
            [("nvidia", DRIVER_VERSION, gpu.is_some()), ("efa_nv_peermem", PEERMEM_VERSION, has_peermem)]
        {
            if is_loaded {
                write(&sys.join("module").join(module).join("version"), version)?;
                write(&sys.join("module").join(module).join("initstate"), "live")?;
            }
        }
        let host_nodes = pci::host_nodes();
        for function in pci::functions(instance) {
            let index = cards.iter().position(|it| it.card.pci == function.address);
            function.write(&sys, &host_nodes, index.map(|_| "efa"))?;
            if let Some(index) = index {
                write_card(root, &function.directory, index, &cards[index].card)?;
                // This is `efa_p2p_provider_string`, which only AWS's own build of the driver has.
                write(
                    &sys.join(&function.directory).join("p2p"),
                    if has_peermem { "NVIDIA peermem" } else { "" },
                )?;
            }
        }
        pci::add_hosts_devices(&sys, instance)?;
        if let Some(name) = &instance.name {
            write_dmi(&sys, name, &cards[0].card)?;
        }
        self.refresh_counters(root, cards)
    }

    pub fn forget(&mut self, root: &Path) {
        self.counters.remove(root);
    }

    pub fn refresh_counters(&mut self, root: &Path, cards: &[CardSnapshot]) -> io::Result<()> {
        let written = self.counters.entry(root.into()).or_default();
        for snapshot in cards {
            let device = root.join("sys/class/infiniband").join(snapshot.card.device_name());
            let port = snapshot.port_counters().map(|counter| ("ports/1/hw_counters", counter));
            for (directory, (name, value)) in
                port.chain(snapshot.driver_counters().map(|counter| ("hw_counters", counter)))
            {
                let path = device.join(directory).join(name);
                if written.insert(path.clone(), value) != Some(value) {
                    write(&path, value)?;
                }
            }
        }
        Ok(())
    }
}
