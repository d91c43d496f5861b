//! The node that this process is on.
//!
//! Until a process opens a card, it follows its environment, since a worker often sets its own rank. From
//! then on it stays on that card's node. A forked child follows its environment again. If the node is removed,
//! or its hub is replaced, the process asks for a node of the same name.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::environment::{BadVariable, Progress, Settings};
use softefa_fabric::topology::{CardInfo, FabricDir, NodeFileSet, NodeName};
use softefa_os::loader::{is_glibc, own_path};
use softefa_os::stderr::say;

pub struct Node {
    pub(crate) fabric: FabricDir,
    pub(crate) settings: Settings,
    /// This directory holds the node's `sys` and `dev`.
    pub root: PathBuf,
    pub cards: Vec<CardInfo>,
    /// Tells this node from a later one with the same name.
    birth: Option<Birth>,
    has_sysfs: AtomicBool,
    is_settled_on: AtomicBool,
    next: OnceLock<Box<Node>>,
}

/// The inode and the time of a file that the hub writes when it makes a node.
#[derive(PartialEq, Eq)]
struct Birth(u64, i64, u64);

impl Birth {
    fn of(fabric: &FabricDir, node: &NodeName) -> Option<Self> {
        let file = rustix::fs::stat(fabric.address_file(node)).ok()?;
        Some(Self(file.st_ino, file.st_mtime, file.st_mtime_nsec))
    }
}

/// Starts the list of the nodes that this process has been on. It only grows, so readers need no lock.
static FIRST: OnceLock<Box<Node>> = OnceLock::new();

fn known() -> impl Iterator<Item = &'static Node> {
    std::iter::successors(FIRST.get(), |node| node.next.get()).map(Box::as_ref)
}

pub fn settled() -> Option<&'static Node> {
    known().find(|node| node.is_settled_on.load(Relaxed))
}

/// Lets a forked child follow its environment.
pub(crate) fn unsettle() {
    known().for_each(|node| node.is_settled_on.store(false, Relaxed));
}

/// Returns the settings that name this process's node now, without asking the hub.
pub(crate) fn settings() -> Result<Settings, BadVariable> {
    if let Some(node) = settled() {
        return Ok(node.settings.clone());
    }
    // In a container no variable is set, and the path of this library names the fabric and the node.
    let settings = match own_path().and_then(FabricDir::of_shim) {
        Some((fabric, node)) => Settings::with_defaults(Some(fabric), node)?,
        None => Settings::from_environment()?,
    };
    // A program that clears its environment keeps the cards that it has seen.
    let seen = known().last().filter(|_| settings.fabric.is_none());
    Ok(seen.map_or(settings, |node| node.settings.clone()))
}

impl Node {
    /// Returns `None` outside a fabric, or after saying why the hub is unreachable.
    pub fn current() -> Option<&'static Self> {
        static HAS_SAID: AtomicBool = AtomicBool::new(false);
        if let Some(node) = settled().filter(|node| node.still_exists()) {
            return Some(node);
        }
        let found = Self::look_up();
        let has_said = HAS_SAID.swap(found.is_err(), Relaxed);
        if let Some(error) = found.as_ref().err().filter(|_| !has_said) {
            say(format_args!("this process has no EFA card: {error}"));
        }
        found.ok()?
    }

    fn still_exists(&self) -> bool {
        self.birth == Birth::of(&self.fabric, &self.settings.node)
    }

    /// Asks the hub only about a node that is new to this process.
    fn look_up() -> Result<Option<&'static Self>, Box<dyn Error>> {
        let settings = settings()?;
        let Some(fabric) = &settings.fabric else { return Ok(None) };
        if !is_glibc() {
            return Err("it does not use glibc; build it with that, or use `softefa vm`".into());
        }
        let mut link = &FIRST;
        loop {
            let node = match link.get() {
                Some(node) => node,
                None => {
                    let described = Self::describe(fabric.clone(), settings.clone())?;
                    link.get_or_init(|| Box::new(described))
                }
            };
            if node.fabric == *fabric && node.settings.node == settings.node && node.still_exists() {
                return Ok(Some(node));
            }
            link = &node.next;
        }
    }

    fn describe(fabric: FabricDir, settings: Settings) -> Result<Self, Box<dyn Error>> {
        environment::start_logging()?;
        let mut hub = Client::connect(&fabric)?;
        Ok(Self {
            cards: hub.describe(&settings.node)?,
            has_sysfs: (hub.provide_files(&settings.node, NodeFileSet::Devices)?
                == NodeFileSet::DevicesAndSysfs)
                .into(),
            root: fabric.node_root(&settings.node),
            birth: Birth::of(&fabric, &settings.node),
            fabric,
            settings,
            is_settled_on: AtomicBool::new(false),
            next: OnceLock::new(),
        })
    }

    /// Keeps this process on the node, whatever its environment says later.
    pub(crate) fn settle(&self) {
        self.is_settled_on.store(true, Relaxed);
        known().filter(|&it| !std::ptr::eq(it, self)).for_each(|it| it.is_settled_on.store(false, Relaxed));
    }

    /// Says whether the threads that post and poll should move packets too.
    pub fn callers_make_progress(&self) -> bool {
        self.settings.progress == Progress::Callers
    }

    /// Returns [`Node::root`], once the hub has written the part of it that has the absolute `path`.
    pub fn root_of(&self, path: &[u8]) -> &Path {
        if !path.starts_with(b"/dev/") && !self.has_sysfs.load(Relaxed) {
            let provide =
                |mut hub: Client| hub.provide_files(&self.settings.node, NodeFileSet::DevicesAndSysfs);
            if let Err(error) = Client::connect(&self.fabric).and_then(provide) {
                say(format_args!("this node has no sysfs: {error}"));
            }
            self.has_sysfs.store(true, Relaxed);
        }
        &self.root
    }

    pub fn refresh_counters(&self) {
        let refreshed =
            Client::connect(&self.fabric).and_then(|mut hub| hub.refresh_counters(&self.settings.node));
        if let Err(error) = refreshed {
            say(format_args!("hw_counters are out of date: {error}"));
        }
    }
}
