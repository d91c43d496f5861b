//! Puts the questions to this machine's card, each in a process of its own.

use std::fs;
use std::io::Seek;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use softefa_fabric::environment;
use softefa_os::stderr::say;

use super::peer::PeerLink;
use super::questions::{self, Extra, Question, rdma_core_version};
use super::recording::{FORMAT_VERSION, Machine, Recording, Reply};
use crate::rdma::Device;

pub fn describe_machine() -> Result<Machine> {
    // It stays open, so that libefa is loaded.
    let _device = Device::open()?;
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let is_ec2 = read("/sys/class/dmi/id/sys_vendor").is_some_and(|vendor| vendor == "Amazon EC2");
    // Under the shim, the host's kernel has no part in the answers.
    let is_emulated = std::env::var_os(environment::FABRIC).is_some_and(|it| !it.is_empty());
    Ok(Machine {
        instance_type: read("/sys/class/dmi/id/product_name").filter(|_| is_ec2),
        cards: Device::count()?,
        linux: read("/proc/sys/kernel/osrelease").filter(|_| !is_emulated).and_then(|it| it.parse().ok()),
        efa_driver: read("/sys/module/efa/version").and_then(|it| it.parse().ok()),
        rdma_core: rdma_core_version(),
    })
}

pub fn record(extras: &[Extra], peer: Option<&str>) -> Result<Recording> {
    let machine = describe_machine()?;
    let peer_machine = peer.map(|address| PeerLink::connect(address)?.describe()).transpose()?;
    let replies = questions::chosen(extras, peer.is_some()).map(|question| {
        let reply = ask_in_child(question, peer)
            .unwrap_or_else(|error| Reply { failure: Some(error.to_string()), ..Reply::default() });
        if let Some(failure) = &reply.failure {
            say(format_args!("the question `{}` is unfinished: {failure}", question.name));
        }
        (question.name.to_owned(), reply)
    });
    let questions = replies.collect();
    if let Some(Err(error)) = peer.map(|address| PeerLink::connect(address)?.finish()) {
        say(format_args!("{error:#}"));
    }
    let softefa = env!("CARGO_PKG_VERSION").into();
    Ok(Recording { format_version: FORMAT_VERSION, softefa, machine, peer: peer_machine, questions })
}

/// Whatever the child has taken from the card, the kernel gives back when the child ends.
fn ask_in_child(question: &Question, peer: Option<&str>) -> Result<Reply> {
    let mut output = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["conformance", "ask", question.name]).args(peer);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .spawn()
        .context("cannot start its process")?;
    let (limit, started) = (question.time_limit(), Instant::now());
    while child.try_wait()?.is_none() && started.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(5));
    }
    let has_ended = child.try_wait()?.is_some();
    child.kill()?;
    let status = child.wait()?;
    ensure!(has_ended, "it took more than {} s", limit.as_secs());
    ensure!(status.success(), "its process ended with {status}");
    output.rewind()?;
    serde_json::from_reader(output).context("its process printed no reply")
}
