//! What the guest's init is asked to do.

use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use rustix::termios::tcgetwinsize;
use softefa_fabric::topology::CardInfo;

use super::{Role, Spec, address_of};
use crate::channel::{Job, JobModule, Terminal};
use crate::image::Kernel;
use crate::image::modules::Module;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// These variables describe the host, so the guest does not inherit them.
const HOST_VARIABLES: [&str; 10] =
    ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "PWD", "OLDPWD", "HOSTNAME"];
const HOST_PREFIXES: [&str; 3] = ["SOFTEFA_", "XDG_", "LC_"];

pub fn describe(
    spec: &Spec,
    everyone: &[CardInfo],
    first_card: &CardInfo,
    kernel: &Kernel,
    modules: &[Module],
) -> Job {
    let nodes = everyone.chunk_by(|card, next| card.node == next.node).map(|cards| &cards[0]);
    Job {
        command: spec.command.clone(),
        environment: environment(spec),
        shares: spec.shares.clone(),
        has_modules_directory: kernel.modules.is_some(),
        modules: modules
            .iter()
            .map(|it| JobModule { name: it.name.clone(), replaces: it.replaces.clone() })
            .collect(),
        hostname: spec.node.to_string(),
        address: address_of(first_card),
        hosts: nodes.map(|card| (address_of(card), card.node.to_string())).collect(),
        has_outside_network: spec.outside_network,
        terminal: terminal(),
        reports_listening: spec.role == Role::Server,
        has_debugger: spec.gdb,
        audits: spec.check || kernel.is_debug,
        sends_coverage: spec.coverage.is_some(),
    }
}

fn terminal() -> Terminal {
    let size = tcgetwinsize(io::stdin())
        .or_else(|_| tcgetwinsize(io::stdout()))
        .or_else(|_| tcgetwinsize(io::stderr()));
    Terminal {
        rows: size.map_or(24, |size| size.ws_row),
        columns: size.map_or(80, |size| size.ws_col),
        is_stdin: io::stdin().is_terminal(),
        is_stdout: io::stdout().is_terminal(),
        is_stderr: io::stderr().is_terminal(),
    }
}

fn environment(spec: &Spec) -> Vec<(OsString, OsString)> {
    let is_kept =
        |name: &str| !HOST_VARIABLES.contains(&name) && !HOST_PREFIXES.iter().any(|it| name.starts_with(it));
    let is_shared =
        |directory: &PathBuf| spec.shares.iter().any(|share| share != "/" && directory.starts_with(share));
    let host_path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(env::split_paths(&host_path).filter(is_shared).chain(env::split_paths(PATH)));
    let own = [
        ("PATH", path.unwrap_or(PATH.into())),
        ("HOME", "/root".into()),
        ("USER", "root".into()),
        ("LANG", "C.UTF-8".into()),
    ];
    env::vars_os()
        .filter(|(name, _)| is_kept(&name.to_string_lossy()))
        .chain(own.map(|(name, value)| (name.into(), value)))
        .collect()
}
