//! `--mount`: puts a node's files into `/sys` and `/dev` for real, in a mount namespace of the command's own.
//!
//! The command starts as this program, which makes the mounts and then becomes the command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};
use clap::Args;
use softefa_os::namespace;
use softefa_os::overlay::Overlay;
use softefa_os::stderr::say;

use super::cannot_run;

const PRELOAD: &str = "LD_PRELOAD";

#[derive(Args)]
pub struct WithMounts {
    /// Run the command even if the system allows no mounts.
    #[arg(long)]
    if_allowed: bool,
    node_root: PathBuf,
    scratch: PathBuf,
    preload: OsString,
    #[arg(last = true, required = true)]
    words: Vec<OsString>,
}

/// Returns a command that runs `command` with the files of `node_root`.
pub fn wrap(command: &Command, node_root: &Path, scratch: &Path, if_allowed: bool) -> io::Result<Command> {
    let variables = || command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let mut wrapper = Command::new(env::current_exe()?);
    // The shim would hide the host's files from the process that must bind them.
    wrapper.envs(variables()).env_remove(PRELOAD);
    wrapper.arg("with-mounts").args(if_allowed.then_some("--if-allowed")).args([node_root, scratch]);
    wrapper.args(variables().find_map(|(name, value)| (name == PRELOAD).then_some(value)));
    wrapper.arg("--").arg(command.get_program()).args(command.get_args());
    Ok(wrapper)
}

pub fn run(WithMounts { if_allowed, node_root, scratch, preload, words }: WithMounts) -> Result<u8> {
    const REFUSED: &str = "cannot mount the cards' files, because this system allows no user namespace";
    match namespace::take_own_mounts() {
        Ok(()) => mount(&node_root, &scratch).context("cannot mount the cards' files")?,
        Err(error) if if_allowed => say(format_args!("warning: {REFUSED}: {error}")),
        Err(error) => return Err(error).context(REFUSED),
    }
    let error = Command::new(&words[0]).args(&words[1..]).env(PRELOAD, preload).exec();
    Ok(cannot_run(&words[0], &error, "install it, or give its path"))
}

fn mount(node_root: &Path, scratch: &Path) -> io::Result<()> {
    let workspace = &scratch.join("mounts");
    fs::create_dir_all(workspace)?;
    // The host's own cards stay hidden, as they are under the shim.
    let is_opaque = |name: &OsStr| name.as_bytes().starts_with(b"infiniband") || name == "efa";
    let overlay = Overlay { workspace, is_opaque };
    let mut trees = ["/sys", "/dev"].into_iter().map(|tree| (node_root.join(&tree[1..]), Path::new(tree)));
    trees.try_for_each(|(own, hosts)| if own.exists() { overlay.merge(&own, hosts) } else { Ok(()) })
}
