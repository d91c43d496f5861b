//! `softefa pair`: a server and a client of the same program, on two nodes.

use std::net::IpAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use softefa_fabric::NodeName;

use crate::cli::Pair;
use crate::process_tree::{descendants, listening_address};
use crate::session::{Placement, Session};
use crate::{exit, say};

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const SLOW_TO_LISTEN: Duration = Duration::from_secs(10);
/// How long one side may go on after the other has failed, to print its own account of it.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub fn run(arguments: &Pair) -> Result<u8> {
    ensure!(
        arguments.node.len() <= 2,
        "pair takes --node twice at most: for the server, then for the client"
    );
    let server = arguments.node.first().cloned().unwrap_or(NodeName::numbered(0));
    let other = NodeName::numbered((server != NodeName::numbered(1)).into());
    let nodes = [server, arguments.node.get(1).cloned().unwrap_or(other)];
    let mut session = Session::start(&arguments.common, &nodes)?;
    let status = run_both(&mut session, &nodes).err().unwrap_or(0);
    session.finish(status)
}

/// The error is the exit status of the first thing to fail.
fn run_both(session: &mut Session, [server, client]: &[NodeName; 2]) -> Result<(), u8> {
    session.spawn(session.command(Placement::On(server)).stdin(Stdio::null()))?;
    let address = await_listening(session)?;
    session.spawn(session.command(Placement::On(client)).arg(address.to_string()))?;
    for others in [1, 0] {
        if let Some((_, status @ 1..)) = session.next_exit(None)? {
            if others > 0 {
                let _ = session.next_exit(Some(AFTER_FAILURE));
            }
            return Err(status);
        }
    }
    Ok(())
}

fn await_listening(session: &mut Session) -> Result<IpAddr, u8> {
    let mut hint_at = Some(Instant::now() + SLOW_TO_LISTEN);
    loop {
        if let Some((_, status)) = session.next_exit(Some(LOOK_INTERVAL))? {
            if !session.was_interrupted() {
                say(format_args!(
                    "the server ended with status {status} before it listened on a TCP port, so no client was started"
                ));
            }
            return Err(if status == 0 { exit::FAILED } else { status });
        }
        if let Some(address) = listening_address(&descendants(rustix::process::getpid())) {
            return Ok(address);
        }
        if hint_at.take_if(|at| *at <= Instant::now()).is_some() {
            say("still waiting for the server to listen on a TCP port");
        }
    }
}
