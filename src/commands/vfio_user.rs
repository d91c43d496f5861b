//! `softefa vfio-user`: cards for a QEMU that the user starts.

use std::io::Write;
use std::path::{self, PathBuf};

use anyhow::Result;
use clap::Args;
use softefa_fabric::topology::NodeName;
use softefa_os::stderr::say;
use softefa_qemu::server::{Server, qemu_options};

use crate::options::{AdminApiOption, RunOptions};
use crate::session::variables::quoted;
use crate::session::{self, Session};

/// This is the size of `sun_path` in `struct sockaddr_un`, which is `UNIX_PATH_MAX` in `linux/un.h`.
const SUN_PATH_SIZE: usize = 108;

#[derive(Args)]
pub struct VfioUser {
    /// Where to listen; give it once for each card
    #[arg(long, value_name = "PATH", required = true)]
    pub socket: Vec<PathBuf>,

    /// The guest's node, which it has to itself
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub api: AdminApiOption,

    #[command(flatten)]
    pub common: RunOptions,
}

pub fn run(arguments: &VfioUser) -> Result<u8> {
    let mut common = arguments.common.clone();
    let cards = &mut common.hub.node_spec.cards;
    *cards = cards.or(arguments.socket.len().try_into().ok());
    session::conduct(&common, std::slice::from_ref(&arguments.node), |session| serve(session, arguments))
}

fn serve(session: &mut Session, arguments: &VfioUser) -> Result<u8> {
    let server =
        Server::start(session.fabric(), &arguments.node, arguments.api.admin_api, &arguments.socket)?;
    // QEMU may run in another directory, but a socket's path must be short.
    let findable = |socket: &PathBuf| {
        path::absolute(socket)
            .ok()
            .filter(|it| it.as_os_str().len() < SUN_PATH_SIZE)
            .unwrap_or(socket.clone())
    };
    let options = qemu_options(
        softefa_qemu::Arch::HOST,
        "2G",
        &arguments.socket.iter().map(findable).collect::<Vec<_>>(),
    );
    if !arguments.common.quiet {
        say(format_args!(
            "serving {} until interrupted; add these options to QEMU 10.1 or later",
            arguments.node
        ));
    }
    writeln!(
        std::io::stdout(),
        "{}",
        options.iter().map(|option| quoted(option)).collect::<Vec<_>>().join(" ")
    )?;
    let status = session.await_interruption();
    drop(server);
    Ok(status)
}
