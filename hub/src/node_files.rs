//! What the hub writes for a node: its sysfs, and the shim for those who do not bring their own.

use std::fs;
use std::io;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use softefa_device_model::profile::Instance;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::topology::{CardInfo, FabricDir, NodeFileSet, NodeName};
use softefa_os::public_files::{make_public_directory, write_public_file};

use crate::sysfs;

/// A container sees the fabric here. Compose files name it.
const IN_CONTAINER: &str = "/softefa";
const LIBRARY: &str = "library";
/// The nodes of the first so many cards get all their files at once, for scripts that read them directly.
const EAGER_CARDS: usize = 32;

pub fn in_container() -> FabricDir {
    FabricDir::new(IN_CONTAINER)
}

/// Returns the file that a container mounts as its `/etc/ld.so.preload`.
pub fn preload_list(fabric: &FabricDir, node: &NodeName) -> PathBuf {
    fabric.shim(node).with_extension("preload")
}

/// Returns the file that a container mounts there to have GPUs too.
pub fn preload_list_with_gpus(fabric: &FabricDir, node: &NodeName) -> PathBuf {
    fabric.shim(node).with_extension("preload-gpus")
}

/// How containers get GPUs.
pub struct GpuStandIns {
    /// Writes the stand-ins into a directory.
    pub install: fn(&Path) -> io::Result<()>,
    /// This is the library to preload, within that directory.
    pub preload: &'static str,
    /// Every node that has GPUs gives them to its containers.
    pub is_default: bool,
}

pub struct HubFiles {
    fabric: FabricDir,
    /// These are the bytes of the preloaded library.
    shim: &'static [u8],
    sysfs: sysfs::Writer,
    /// Every node has its shim, and keeps it when the hub stops: a container that is still running
    /// then says that it has no hub, and finds the next one.
    is_lasting: bool,
    has_library: bool,
    gpus: Option<GpuStandIns>,
    has_gpus: bool,
    written: FxHashMap<NodeName, NodeFileSet>,
    mounted: FxHashSet<NodeName>,
}

impl HubFiles {
    pub fn for_a_run(fabric: &FabricDir, shim: &'static [u8]) -> Self {
        Self {
            fabric: fabric.clone(),
            shim,
            sysfs: Default::default(),
            is_lasting: false,
            has_library: false,
            gpus: None,
            has_gpus: false,
            written: FxHashMap::default(),
            mounted: FxHashSet::default(),
        }
    }

    pub fn for_containers(fabric: &FabricDir, shim: &'static [u8], gpus: GpuStandIns) -> Self {
        let mut files = Self::for_a_run(fabric, shim);
        (files.is_lasting, files.gpus) = (true, Some(gpus));
        files
    }

    fn write_preload_list(&self, list: &Path, node: &NodeName, gpus: Option<&GpuStandIns>) -> io::Result<()> {
        let libraries = [in_container().shim(node)]
            .into_iter()
            .chain(gpus.map(|it| in_container().gpus().join(it.preload)));
        write_public_file(list, libraries.map(|path| format!("{}\n", path.display())).collect::<String>())
    }
}

impl NodeFiles for HubFiles {
    fn create(&mut self, instance: &Instance, cards: &[CardSnapshot]) -> io::Result<()> {
        let CardInfo { id, node, .. } = &cards[0].card;
        if self.is_lasting || id.index() < EAGER_CARDS {
            self.provide(instance, cards, NodeFileSet::DevicesAndSysfs)?;
        }
        if self.is_lasting {
            self.provide_shim(node)?;
        }
        // A container may have outlived the last hub.
        if self.fabric.mounts(node).exists() {
            self.provide_mounts(node, instance)?;
        }
        let has_gpus = instance.gpu.is_some() && self.gpus.as_ref().is_some_and(|it| it.is_default);
        if has_gpus {
            self.provide_gpus(node)?;
        }
        // An earlier hub may have left a list that says otherwise.
        if self.is_lasting {
            self.write_preload_list(
                &preload_list(&self.fabric, node),
                node,
                self.gpus.as_ref().filter(|_| has_gpus),
            )?;
        }
        Ok(())
    }

    fn provide(
        &mut self,
        instance: &Instance,
        cards: &[CardSnapshot],
        wanted: NodeFileSet,
    ) -> io::Result<NodeFileSet> {
        let node = &cards[0].card.node;
        let root = self.fabric.node_root(node);
        let written = self.written.entry(node.clone()).or_insert(NodeFileSet::Identity);
        if *written < NodeFileSet::Devices && wanted >= NodeFileSet::Devices {
            sysfs::write_devices(&root, instance)?;
            *written = NodeFileSet::Devices;
        }
        if *written < wanted {
            self.sysfs.create(&root, instance, cards)?;
            *written = wanted;
        }
        Ok(*written)
    }

    fn refresh_counters(&mut self, cards: &[CardSnapshot]) -> io::Result<()> {
        self.sysfs.refresh_counters(&self.fabric.node_root(&cards[0].card.node), cards)
    }

    fn provide_shim(&mut self, node: &NodeName) -> io::Result<()> {
        if !self.has_library {
            write_public_file(&self.fabric.shims().join(LIBRARY), self.shim)?;
            self.has_library = true;
        }
        if !self.fabric.shim(node).exists() {
            self.write_preload_list(&preload_list(&self.fabric, node), node, None)?;
            symlink(LIBRARY, self.fabric.shim(node))?;
        }
        Ok(())
    }

    fn provide_gpus(&mut self, node: &NodeName) -> io::Result<()> {
        let gpus = self
            .gpus
            .as_ref()
            .ok_or_else(|| io::Error::other("only `softefa serve` gives GPUs to what it does not start"))?;
        if !self.has_gpus {
            (gpus.install)(&self.fabric.gpus())?;
            self.has_gpus = true;
        }
        self.write_preload_list(&preload_list_with_gpus(&self.fabric, node), node, Some(gpus))
    }

    fn provide_mounts(&mut self, node: &NodeName, instance: &Instance) -> io::Result<()> {
        if self.is_lasting && !self.mounted.contains(node) {
            make_public_directory(&self.fabric.mounts(node).join("dev/infiniband"))?;
            sysfs::write_devices(&self.fabric.mounts(node), instance)?;
            let roots = [&self.fabric, &in_container()].map(|fabric| fabric.node_root(node));
            sysfs::classes::write(&self.fabric.mounts(node), &roots)?;
        }
        self.mounted.insert(node.clone());
        Ok(())
    }

    fn mounted_nodes(&self) -> Vec<NodeName> {
        self.mounted.iter().cloned().collect()
    }

    fn remove(&mut self, node: &NodeName) {
        self.written.remove(node);
        self.mounted.remove(node);
        let _ = fs::remove_dir_all(self.fabric.mounts(node));
        self.sysfs.forget(&self.fabric.node_root(node));
        let _ = [FabricDir::shim, preload_list, preload_list_with_gpus]
            .map(|path| fs::remove_file(path(&self.fabric, node)));
    }
}

impl Drop for HubFiles {
    fn drop(&mut self) {
        if self.has_library && !self.is_lasting {
            let _ = fs::remove_dir_all(self.fabric.shims());
        }
    }
}

/// Writes the files that programs on a node need. `cards` are those of one node.
pub trait NodeFiles: Send + 'static {
    fn create(&mut self, instance: &Instance, cards: &[CardSnapshot]) -> io::Result<()>;
    /// Writes the `wanted` files unless they are there, and returns those that the node has.
    fn provide(
        &mut self,
        instance: &Instance,
        cards: &[CardSnapshot],
        wanted: NodeFileSet,
    ) -> io::Result<NodeFileSet>;
    fn refresh_counters(&mut self, cards: &[CardSnapshot]) -> io::Result<()>;
    fn provide_shim(&mut self, node: &NodeName) -> io::Result<()>;

    fn provide_gpus(&mut self, node: &NodeName) -> io::Result<()>;
    fn provide_mounts(&mut self, node: &NodeName, instance: &Instance) -> io::Result<()>;
    fn mounted_nodes(&self) -> Vec<NodeName>;
    /// Forgets a node whose directory is being removed, and removes its files that lie elsewhere.
    fn remove(&mut self, node: &NodeName);
}

/// Writes nothing, for a fabric on which no program uses the shim.
pub struct NoFiles;

impl NodeFiles for NoFiles {
    fn create(&mut self, _: &Instance, _: &[CardSnapshot]) -> io::Result<()> {
        Ok(())
    }

    fn provide(&mut self, _: &Instance, _: &[CardSnapshot], wanted: NodeFileSet) -> io::Result<NodeFileSet> {
        Ok(wanted)
    }

    fn refresh_counters(&mut self, _: &[CardSnapshot]) -> io::Result<()> {
        Ok(())
    }

    fn provide_shim(&mut self, _: &NodeName) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn provide_gpus(&mut self, _: &NodeName) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn provide_mounts(&mut self, _: &NodeName, _: &Instance) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn mounted_nodes(&self) -> Vec<NodeName> {
        Vec::new()
    }

    fn remove(&mut self, _: &NodeName) {}
}
