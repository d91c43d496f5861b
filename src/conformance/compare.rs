//! Puts a recording's questions to softefa, and lists where the answers differ.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use softefa_device_model::profile::Instance;

use super::questions;
use super::recording::Recording;

/// Records an emulated `own` machine, with the questions of `theirs`. `rules` are fault rules.
pub fn record_emulation(
    theirs: &Recording,
    own: &Instance,
    peer: Option<&Instance>,
    rules: &[String],
) -> Result<Recording> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    let directory = directory.path();
    let mut recorder = on_node(directory, "node0", own, rules)?;
    for extra in theirs.questions.keys().filter_map(|name| questions::find(name)?.extra) {
        recorder.args(["--also", &extra.to_string()]);
    }
    let mut listener = None;
    if let Some(peer) = peer {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
        let mut command = on_node(directory, "node1", peer, &[])?;
        listener = Some(command.args(["--listen", &address]).stderr(Stdio::null()).spawn()?);
        recorder.args(["--peer", &address]);
    }
    let path = directory.join("softefa.json");
    let output = recorder.arg(&path).output().context("cannot run softefa");
    if let Some(mut listener) = listener {
        // It has ended by itself, unless the recording has failed.
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&listener),
            rustix::process::Signal::TERM,
        )?;
        listener.wait()?;
    }
    let output = output?;
    ensure!(
        output.status.success(),
        "cannot record the emulated card:\n{}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Recording::read(&path)
}

/// Returns `softefa conformance record`, to be run on a node of a fabric in `directory`.
fn on_node(directory: &Path, node: &str, instance: &Instance, rules: &[String]) -> Result<Command> {
    let (program, profile) = (std::env::current_exe()?, directory.join(format!("{node}.toml")));
    fs::write(&profile, toml::to_string(instance)?).context("cannot write a temporary profile")?;
    let mut command = Command::new(&program);
    command
        .args(["run", "--quiet", "--node", node, "--instance"])
        .arg(profile)
        .arg("--fabric")
        .arg(directory.join("fabric"));
    command.args(rules.iter().map(|rule| format!("--fault={rule}")));
    command.arg("--").arg(program).args(["conformance", "record"]).stdin(Stdio::null());
    Ok(command)
}

#[derive(Default)]
pub struct Comparison {
    pub differences: Vec<String>,
    /// Each line has a measurement of both cards.
    pub measurements: Vec<String>,
    pub equal: usize,
    /// Only one side has these answers, as when its library is older or its card has more operations.
    pub unpaired: usize,
}

pub fn compare(theirs: &Recording, ours: &Recording) -> Comparison {
    let mut result = Comparison::default();
    for (question, recorded) in &theirs.questions {
        let Some(emulated) = ours.questions.get(question) else {
            result.unpaired += recorded.answers.len();
            continue;
        };
        // Each value is printed as JSON, so that a stranger's recording cannot drive the terminal.
        let line = |name: &str, recorded: &dyn std::fmt::Display, emulated: &dyn std::fmt::Display| {
            format!("{question}: {name}: recorded {recorded}, softefa {emulated}")
        };
        for (name, value) in &recorded.answers {
            match emulated.answers.get(name) {
                Some(own) if own == value => result.equal += 1,
                Some(own) => result.differences.push(line(name, value, own)),
                None => result.unpaired += 1,
            }
        }
        result.unpaired +=
            emulated.answers.keys().filter(|name| !recorded.answers.contains_key(*name)).count();
        if recorded.failure != emulated.failure {
            let [recorded, emulated] = [recorded, emulated].map(|it| serde_json::json!(it.failure));
            result.differences.push(line("failure", &recorded, &emulated));
        }
        let pairs = emulated
            .measurements
            .iter()
            .filter_map(|(name, own)| Some(line(name, recorded.measurements.get(name)?, own)));
        result.measurements.extend(pairs);
    }
    result
}
