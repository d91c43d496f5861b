//! `softefa pair`: a server and a client, on two nodes.

use std::ffi::OsString;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use rustix::process::Pid;
use softefa_fabric::topology::NodeName;
use softefa_os::process_tree::{descendants, listening_address};
use softefa_os::stderr::say;
use softefa_qemu::launcher;
use softefa_qemu::launcher::Role;

use super::vm;
use super::vm::{Guest, GuestOptions};
use crate::exit;
use crate::options::RunOptions;
use crate::session::program::warn_if_closed_to_the_shim;
use crate::session::variables::NodeChoice;
use crate::session::{self, Session};

#[derive(Args)]
#[command(mut_args(|it| if it.get_help_heading() == Some(vm::HEADING) { it.requires("vm") } else { it }))]
pub struct Pair {
    /// The server's node, and if given again the client's [default: node0, node1]
    #[arg(long, value_name = "NAME")]
    pub node: Vec<NodeName>,

    /// A shell command for the server, in place of COMMAND
    #[arg(long, value_name = "CMD", requires = "client", conflicts_with = "words")]
    pub server: Option<String>,

    /// A shell command for the client, in which {server} stands for the server's address
    #[arg(long, value_name = "CMD", requires = "server")]
    pub client: Option<String>,

    /// End the server when the client has ended
    #[arg(long)]
    pub stop_server: bool,

    /// Run each side in a QEMU guest
    #[arg(long)]
    pub vm: bool,

    #[command(flatten)]
    pub common: RunOptions,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    #[arg(required_unless_present_any = ["server", "client"])]
    pub words: Vec<OsString>,

    #[command(flatten)]
    pub guest: GuestOptions,
}

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The user gets a hint if a server takes longer than this to listen.
const PROCESS_HINT_DELAY: Duration = Duration::from_secs(10);
const GUEST_HINT_DELAY: Duration = Duration::from_secs(60);
/// One side may go on this long after the other has failed, to print its own error.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub fn run(arguments: &Pair) -> Result<u8> {
    ensure!(
        arguments.node.len() <= 2,
        "pair takes --node twice at most: for the server, then for the client"
    );
    let server = arguments.node.first().cloned().unwrap_or(NodeName::numbered(0));
    let other = NodeName::numbered((server != NodeName::numbered(1)).into());
    let nodes = [server, arguments.node.get(1).cloned().unwrap_or(other)];
    ensure!(!arguments.vm || nodes[0] != nodes[1], "two guests cannot share {}", nodes[0]);
    session::conduct(&arguments.common, &nodes, |session| {
        let started = if arguments.vm {
            let guests = prepare_guests(session, arguments, &nodes)?;
            start_guests(session, guests)
        } else {
            start_processes(session, arguments, &nodes)
        };
        let ended = started.and_then(|client| await_both(session, arguments.stop_server.then_some(client)));
        Ok(ended.err().unwrap_or(0))
    })
}

impl Pair {
    fn server_words(&self) -> Vec<OsString> {
        self.server.as_deref().map_or(self.words.clone(), in_shell)
    }

    fn client_words(&self, server: IpAddr) -> Vec<OsString> {
        match &self.client {
            Some(line) => in_shell(&line.replace("{server}", &server.to_string())),
            None => self.words.iter().cloned().chain([server.to_string().into()]).collect(),
        }
    }
}

fn in_shell(line: &str) -> Vec<OsString> {
    ["sh", "-c", line].map(Into::into).into()
}

/// Returns the client. Here and below, the error is the exit status of the first thing to fail.
fn start_processes(
    session: &mut Session,
    arguments: &Pair,
    [server, client]: &[NodeName; 2],
) -> Result<Pid, u8> {
    warn_if_closed_to_the_shim(&arguments.server_words()[0], false);
    session.spawn(session.command(&arguments.server_words(), NodeChoice::On(server)).stdin(Stdio::null()))?;
    let address = await_listening(session, PROCESS_HINT_DELAY, || {
        listening_address(&descendants(rustix::process::getpid()))
    })?;
    session.spawn(&mut session.command(&arguments.client_words(address), NodeChoice::On(client)))
}

fn prepare_guests(
    session: &mut Session,
    arguments: &Pair,
    [server, client]: &[NodeName; 2],
) -> Result<[Guest; 2]> {
    let first = arguments.guest.prepare(session, server, Role::Server, arguments.server_words(), None)?;
    let words = arguments.client_words(launcher::address_of(&session.cards_of(server)?[0]).into());
    let second = arguments.guest.prepare(
        session,
        client,
        Role::ClientOf(first.directory.clone().into()),
        words,
        None,
    )?;
    Ok([first, second])
}

/// Both boot at once, and the client holds its command back.
fn start_guests(session: &mut Session, [mut server, mut client]: [Guest; 2]) -> Result<Pid, u8> {
    session.spawn(server.launcher.stdin(Stdio::null()))?;
    let client = session.spawn(&mut client.launcher)?;
    await_listening(session, GUEST_HINT_DELAY, || launcher::is_listening(&server.directory).then_some(client))
}

/// Waits for both sides, or only until `last` has ended.
fn await_both(session: &mut Session, last: Option<Pid>) -> Result<(), u8> {
    let mut result = Ok(());
    for others in [1, 0] {
        let Some((pid, status)) = session.next_exit(None)? else { continue };
        if status != 0 {
            result = result.and(Err(status));
        }
        // The point of a `kill` rule is to see what the other side then does.
        if status != 0 && others > 0 && !(status == exit::KILLED && session.has_killed()) {
            let _ = session.next_exit(Some(AFTER_FAILURE));
            break;
        }
        if Some(pid) == last {
            break;
        }
    }
    result
}

fn await_listening<T>(
    session: &mut Session,
    hint_delay: Duration,
    look: impl Fn() -> Option<T>,
) -> Result<T, u8> {
    let mut hint_at = Some(Instant::now() + hint_delay);
    loop {
        if let Some((_, status)) = session.next_exit(Some(POLL_INTERVAL))? {
            if !session.was_interrupted() {
                say(format_args!(
                    "the server ended with status {status} before it listened on a TCP port, \
                     so no client was started"
                ));
            }
            return Err(if status == 0 { exit::FAILED } else { status });
        }
        if let Some(found) = look() {
            return Ok(found);
        }
        if hint_at.is_some_and(|at| at <= Instant::now()) {
            hint_at = None;
            say("still waiting for the server to listen on a TCP port");
        }
    }
}
