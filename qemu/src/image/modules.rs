//! Which modules a guest loads at boot, and in what order.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Kernel, Root, word_after};
use crate::channel::DRIVER;

/// Every guest needs these modules. One for which the kernel has no file may be built in.
const NEEDED: [&str; 7] =
    ["virtio_pci", "virtio_console", "virtiofs", "overlay", "virtio_net", "ib_uverbs", DRIVER];

pub struct Module {
    pub name: String,
    pub bytes: Vec<u8>,
    /// It is efa.ko, or one of the user's, so a report of the kernel's is likely about it.
    pub is_under_test: bool,
    /// The module replaces this file of the kernel's modules directory.
    pub replaces: Option<String>,
}

impl Module {
    fn read(path: &Path, tools: &Root) -> Result<Self> {
        let is_packed = path.extension().is_some_and(|it| it == "xz" || it == "zst" || it == "gz");
        let bytes = if is_packed { tools.decompress(path)? } else { fs::read(path)? };
        let name = word_after(&bytes, "\0name=").filter(|name| !name.contains('/'));
        Ok(Self {
            name: name.with_context(|| format!("{} is not a kernel module", path.display()))?.into(),
            is_under_test: name == Some(DRIVER),
            bytes,
            replaces: None,
        })
    }

    /// Writes the module, unpacked, into the current directory.
    pub fn write_here(&self) -> std::io::Result<PathBuf> {
        let path = std::path::absolute(format!("{}.ko", self.name))?;
        fs::write(&path, &self.bytes).map(|()| path)
    }

    fn dependencies(&self) -> Vec<String> {
        word_after(&self.bytes, "\0depends=")
            .unwrap_or_default()
            .split_terminator(',')
            .map(|name| name.replace('-', "_"))
            .collect()
    }
}

/// The user's `own` modules stand in for the kernel's of the same name.
pub fn in_order_of_loading(kernel: &Kernel, tools: &Root, own: &[PathBuf]) -> Result<Vec<Module>> {
    let directory = kernel.modules.clone().unwrap_or_default();
    let listing = kernel
        .modules
        .as_ref()
        .map(|it| fs::read_to_string(it.join("modules.dep")))
        .transpose()?
        .unwrap_or_default();
    let files = listing.lines().filter_map(|line| Some(line.split_once(':')?.0));
    let installed = files
        .filter_map(|file| Some((file.rsplit('/').next()?.split('.').next()?.replace('-', "_"), file)))
        .collect();
    let own = own.iter().map(|path| Module::read(path, tools)).collect::<Result<Vec<_>>>()?;
    let wanted: Vec<_> =
        NEEDED.map(String::from).into_iter().chain(own.iter().map(|module| module.name.clone())).collect();
    let own = own.into_iter().map(|module| (module.name.clone(), module)).collect();
    let mut order = LoadOrder { tools, directory, installed, own, seen: HashSet::new(), ordered: Vec::new() };
    for name in wanted {
        order.add(name)?;
    }
    Ok(order.ordered)
}

struct LoadOrder<'a> {
    tools: &'a Root,
    directory: PathBuf,
    installed: HashMap<String, &'a str>,
    own: HashMap<String, Module>,
    seen: HashSet<String>,
    ordered: Vec<Module>,
}

impl LoadOrder<'_> {
    fn add(&mut self, name: String) -> Result<()> {
        if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let module = match (self.own.remove(&name), self.installed.get(&name).copied()) {
            (Some(module), file) => Module { replaces: file.map(Into::into), is_under_test: true, ..module },
            (None, Some(file)) => Module::read(&self.directory.join(file), self.tools)?,
            (None, None) => return Ok(()),
        };
        for dependency in module.dependencies() {
            self.add(dependency)?;
        }
        self.ordered.push(module);
        Ok(())
    }
}
