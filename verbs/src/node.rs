//! The node that this process is on, as its environment says.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softefa_fabric::control::{Client, ClientError};
use softefa_fabric::environment;
use softefa_fabric::environment::{Progress, Settings};
use softefa_fabric::topology::{CardInfo, FabricDir};
use softefa_os::stderr::say;

pub struct Node {
    pub(crate) fabric: FabricDir,
    pub(crate) settings: Settings,
    /// This directory holds the node's `sys` and `dev`.
    pub root: PathBuf,
    pub cards: Vec<CardInfo>,
}

impl Node {
    /// Asks the hub on first use. Returns `None` outside a fabric, or after saying why the hub is unreachable.
    pub fn current() -> Option<&'static Self> {
        static NODE: OnceLock<Option<Node>> = OnceLock::new();
        static HAS_SAID: AtomicBool = AtomicBool::new(false);
        if let Some(node) = NODE.get() {
            return node.as_ref();
        }
        let found = Self::look_up();
        if let Err(error) = &found
            && !HAS_SAID.swap(true, Relaxed)
        {
            say(format_args!("this process has no EFA card: {error}"));
        }
        match found {
            // The process may have a descriptor to spare next time.
            Err(error) if error.downcast_ref().and_then(ClientError::shortage).is_some() => None,
            found => NODE.get_or_init(|| found.unwrap_or(None)).as_ref(),
        }
    }

    fn look_up() -> Result<Option<Self>, Box<dyn std::error::Error>> {
        // In a container no variable is set, and the path of this library names the fabric and the node.
        let settings = match own_path().and_then(FabricDir::of_shim) {
            Some((fabric, node)) => Settings::with_defaults(Some(fabric), node)?,
            None => Settings::from_environment()?,
        };
        let Some(fabric) = settings.fabric.clone() else { return Ok(None) };
        environment::start_logging()?;
        let cards = Client::connect(&fabric)?.describe(&settings.node)?;
        Ok(Some(Self { root: fabric.node_root(&settings.node), fabric, settings, cards }))
    }

    /// Says whether the threads that post and poll should move packets too.
    pub fn callers_make_progress(&self) -> bool {
        self.settings.progress == Progress::Callers
    }

    pub fn refresh_counters(&self) {
        let refreshed =
            Client::connect(&self.fabric).and_then(|mut hub| hub.refresh_counters(&self.settings.node));
        if let Err(error) = refreshed {
            say(format_args!("hw_counters are out of date: {error}"));
        }
    }
}

/// Returns the path of this library, as it was given to the loader.
#[allow(unsafe_code, reason = "asks the loader about this library")]
fn own_path() -> Option<&'static Path> {
    // SAFETY: `dladdr` fills in the structure, whose name lasts as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(own_path as *const _, &mut found) != 0 && !found.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).as_ref())
    }
}
