//! The environment variables that attach a process to a node.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use softefa_fabric::topology::{FabricDir, NodeName, RunId};
use softefa_fabric::{environment, placement};

use crate::scratch::{is_scratch, is_separator, is_shim};
use crate::stand_ins::gpus::PRELOAD;

/// The shim says the same to ASan, but a program may have defaults of its own.
const ASAN_BEHIND_THE_SHIM: &str = "verify_asan_link_order=0";

/// libfabric uses shared memory within a host unless this is 0.
pub const SHM_TRANSFER: &str = "FI_EFA_ENABLE_SHM_TRANSFER";

/// Returns the variables to set. An empty value is as good as none. `gpus` is the directory of their
/// stand-ins.
pub fn attaching(
    shim: &Path,
    gpus: Option<&Path>,
    fabric: &FabricDir,
    node_choice: NodeChoice,
) -> Vec<(String, OsString)> {
    let mut asan = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if !asan.to_string_lossy().contains(ASAN_BEHIND_THE_SHIM) {
        asan = [ASAN_BEHIND_THE_SHIM.into(), asan].join(OsStr::new(":"));
    }
    let mut variables = vec![
        ("LD_PRELOAD", ld_preload(shim, gpus)),
        ("ASAN_OPTIONS", asan),
        (environment::FABRIC, fabric.path().into()),
    ];
    if let Some(directory) = gpus {
        let paths = [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")];
        variables.extend(paths.map(|(name, folder)| (name, prepended(name, &directory.join(folder)))));
    }
    let record = match node_choice {
        NodeChoice::On(node) => {
            variables.extend([(environment::NODE, node.as_str().into()), (environment::NODES, "".into())]);
            Some(placement::record_of_run(Some(node)))
        }
        NodeChoice::ByRank(nodes) => {
            variables
                .extend([(environment::NODE, "".into()), (environment::NODES, nodes.to_string().into())]);
            Some(placement::record_of_run(None))
        }
        NodeChoice::Inherited if placement::has_record() => None,
        NodeChoice::Inherited => {
            Some(placement::record_of_run(environment::choice().unwrap_or_default().node.as_ref()))
        }
    };
    let variables = variables.into_iter().map(|(name, value)| (name.into(), value));
    variables.chain(record.map(|(name, value)| (name, value.into()))).collect()
}

/// Returns the variable that puts a process into a run, and keeps it in those that it is in.
pub fn joining(run: RunId) -> (String, OsString) {
    let runs = environment::runs().into_iter().chain([run]).map(|id| id.0.to_string());
    (environment::RUNS.into(), runs.collect::<Vec<_>>().join(",").into())
}

/// Returns the user's own list with the shim after it, since some libraries insist on being first.
fn ld_preload(shim: &Path, gpus: Option<&Path>) -> OsString {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    // An enclosing run's shim gives way: two in one process would each claim the device.
    let others = preload_entries(&inherited).filter(|entry| {
        entry.file_name().is_some()
            && !is_shim(entry)
            && FabricDir::of_shim(entry).is_none()
            && !(gpus.is_some() && entry.ends_with(PRELOAD))
    });
    let gpus = gpus.map(|directory| directory.join(PRELOAD));
    others.chain(gpus.as_deref()).chain([shim]).map(Path::as_os_str).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// Returns the scratch directory of the run whose shim this process has inherited.
pub fn enclosing_run() -> Option<PathBuf> {
    let inherited = env::var_os("LD_PRELOAD")?;
    preload_entries(&inherited)
        .filter_map(Path::parent)
        .find(|directory| is_scratch(directory))
        .map(Into::into)
}

fn preload_entries(list: &OsStr) -> impl Iterator<Item = &Path> {
    list.as_bytes().split(is_separator).map(|entry| Path::new(OsStr::from_bytes(entry)))
}

/// Returns the list of directories in the variable `name`, with one more at its start.
pub fn prepended(name: &str, directory: &Path) -> OsString {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty());
    [directory.into()].into_iter().chain(rest).collect::<Vec<OsString>>().join(OsStr::new(":"))
}

/// Quotes a word for a shell, if it needs that.
pub fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,=/%".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Says on which node a command runs.
pub enum NodeChoice<'a> {
    On(&'a NodeName),
    /// Ranks for which no launcher has chosen a node are dealt over this many.
    ByRank(u32),
    /// The choice of the enclosing run holds.
    Inherited,
}
