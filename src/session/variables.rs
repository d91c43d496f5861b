//! The environment variables that attach a process to a node.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use softefa_fabric::environment;
use softefa_fabric::topology::{FabricDir, NodeName};

use super::scratch::{is_separator, is_shim};

/// The shim says the same to ASan, but a program may have defaults of its own.
const ASAN_BEHIND_THE_SHIM: &str = "verify_asan_link_order=0";

/// An empty value is as good as none.
pub fn attaching(shim: &Path, fabric: &FabricDir, placement: NodeChoice) -> Vec<(&'static str, OsString)> {
    let mut asan = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if !asan.to_string_lossy().contains(ASAN_BEHIND_THE_SHIM) {
        asan = [ASAN_BEHIND_THE_SHIM.into(), asan].join(OsStr::new(":"));
    }
    let mut variables = vec![
        ("LD_PRELOAD", ld_preload(shim)),
        ("ASAN_OPTIONS", asan),
        (environment::FABRIC, fabric.path().into()),
    ];
    let (node, nodes) = match placement {
        NodeChoice::On(node) => (node.to_string(), String::new()),
        NodeChoice::Dealt(nodes) => (String::new(), nodes.to_string()),
        NodeChoice::Inherited => return variables,
    };
    variables.extend([(environment::NODE, node.into()), (environment::NODES, nodes.into())]);
    variables
}

/// The user's own list with the shim after it, since some libraries insist on being first.
fn ld_preload(shim: &Path) -> OsString {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = inherited.as_bytes().split(is_separator).map(|entry| Path::new(OsStr::from_bytes(entry)));
    // An enclosing run's shim gives way: two in one process would each claim the device.
    let others = entries.filter(|entry| {
        entry.file_name().is_some() && !is_shim(entry) && FabricDir::of_shim(entry).is_none()
    });
    others.chain([shim]).map(Path::as_os_str).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// A list of directories, with one more at its start.
pub fn in_front(name: &'static str, directory: &Path) -> (&'static str, OsString) {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty());
    (name, [directory.into()].into_iter().chain(rest).collect::<Vec<OsString>>().join(OsStr::new(":")))
}

/// For a shell.
pub fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,=/".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Where a command runs.
pub enum NodeChoice<'a> {
    On(&'a NodeName),
    /// By its rank over this many nodes, or on `node0` if it has none.
    Dealt(u32),
    /// As in the enclosing run.
    Inherited,
}
