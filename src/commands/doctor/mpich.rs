//! Whether the settings of MPICH, or of an MPI that derives from it, keep it off the cards.

use std::fs;
use std::path::Path;

use memchr::memmem;

use softefa_fabric::topology::host_list;

use super::command_line::CommandLine;
use super::verdict::{Grade, Verdict};

/// `grade` is that of a setting with which no data would cross a card.
pub fn examine(library: &Path, command: CommandLine, grade: Grade) -> Vec<Verdict> {
    let bytes = fs::read(library).unwrap_or_default();
    let has = |text: &str| memmem::find(&bytes, text.as_bytes()).is_some();
    let Some(device) = device_in(&bytes) else { return Vec::new() };
    let (name, prefix, no_local) = if has("Intel(R) MPI Library") {
        ("Intel MPI", "MPIR_CVAR", "I_MPI_FABRICS=ofi")
    } else if has("MVP_CH4_NETMOD") {
        ("MVAPICH", "MVP", "MVP_NOLOCAL=1")
    } else {
        ("MPICH", "MPIR_CVAR", "MPIR_CVAR_NOLOCAL=1")
    };
    let setting =
        |name| [prefix, "MPIR_CVAR", "MPICH"].iter().find_map(|it| command.variable(&format!("{it}_{name}")));

    let mut verdicts = Vec::new();
    // The device lists its network modules, with the default first.
    let modules: Vec<_> = device.split([':', ' ', ',']).skip(1).collect();
    let module = setting("CH4_NETMOD").unwrap_or_else(|| modules[0].into()).to_lowercase();
    let is_on_srd = module == "ucx" && command.variable("UCX_TLS").is_some_and(|it| it.contains("srd"));
    if module != "ofi" && !is_on_srd {
        // A recent UCX can use the card too.
        let grade = if module == "ucx" { Grade::Warning } else { grade };
        let remedy = if modules.contains(&"ofi") {
            format!("set {prefix}_CH4_NETMOD=ofi")
        } else {
            format!("this one was built for {device} alone, so use one that was built for ch4:ofi")
        };
        verdicts
            .push((grade, format!("{name} will send through {module}, and not through libfabric; {remedy}")));
    }

    let has_hosts = host_list::is_in(command.0);
    let avoids_shared_memory =
        ["NOLOCAL", "NO_LOCAL"].into_iter().any(|it| setting(it).is_some_and(|it| it != "0"))
            || command.variable("I_MPI_FABRICS").is_some_and(|it| it == "ofi");
    if !has_hosts && !avoids_shared_memory {
        verdicts.push((
            Grade::Warning,
            format!("{name} uses shared memory between all ranks unless mpiexec has a list of hosts; give it `-hosts node0,node1`, or set {no_local}"),
        ));
    }
    verdicts
}

/// Returns the library's `MPII_Version_device`, such as `ch4:ucx ofi`.
fn device_in(library: &[u8]) -> Option<&str> {
    let start = memmem::find(library, b"\0ch4:").or_else(|| memmem::find(library, b"\0ch3:"))?;
    str::from_utf8(library[start + 1..].split(|&byte| byte == 0).next()?).ok()
}
