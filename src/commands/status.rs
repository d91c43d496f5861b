//! `softefa status`: a fabric's nodes, cards, processes and counters.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::topology::{NodeName, NodeUse, Peer, ProcessInfo};
use softefa_os::stderr::printable;

use crate::options::{FabricOption, seconds};
use crate::report::findings::FindingReport;
use crate::report::summary::{gpu_line, traffic_lines};
use crate::report::symbols::Symbols;
use crate::report::text::counted;
use crate::report::waits::{Scope, Wait, Waits};
use crate::report::{Card, GpuMemory, Report, Traffic, findings};
use crate::session::fabric_dir;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub fabric: FabricOption,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Wait this long for the hub to start, and to link with each --peer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub wait: Option<Duration>,
}

/// Users script against this: add fields, and change none.
#[derive(Serialize)]
struct FabricStatus {
    format_version: u32,
    peers: Vec<PeerStatus>,
    nodes: Vec<Node>,
    cards: Vec<Card>,
    traffic: Vec<Traffic>,
    gpu_memory: Vec<GpuMemory>,
    findings: Vec<FindingReport>,
    waits: Vec<Wait>,
}

#[derive(Serialize)]
struct PeerStatus {
    address: String,
    linked: bool,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Node {
    name: NodeName,
    host: Option<String>,
    instance: Option<String>,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    name: String,
    pid: Option<u32>,
    uid: u32,
    guest: bool,
    queue_pairs: usize,
}

impl Node {
    fn new(cards: &[CardSnapshot], processes: &[ProcessInfo]) -> Self {
        let card = &cards[0].card;
        let process = |it: &ProcessInfo| Process {
            name: it.program.clone(),
            pid: it.pid,
            uid: it.uid,
            guest: it.node_use == NodeUse::Exclusive,
            queue_pairs: it.queue_pairs,
        };
        let processes = processes.iter().filter(|process| process.node == card.node).map(process).collect();
        Self { name: card.node.clone(), host: card.host.clone(), instance: card.instance.clone(), processes }
    }
}

pub fn run(arguments: &Status) -> Result<u8> {
    let deadline = arguments.wait.map(|wait| Instant::now() + wait);
    let (_, mut client) = fabric_dir::connect(&arguments.fabric.path(), arguments.wait.unwrap_or_default())?;
    deadline.map_or(Ok(()), |deadline| fabric_dir::await_links(&mut client, deadline))?;
    let peers = client.peers()?;
    let link_lines: Vec<_> = peers.iter().map(|peer| printable(&peer.to_string())).collect();
    let peers = peers
        .into_iter()
        .map(|Peer { address, problem, .. }| PeerStatus { address, linked: problem.is_none(), problem })
        .collect();
    client.ask_hosts()?;
    let findings = client.findings()?;
    let processes = client.processes()?;
    let stats = client.snapshot()?;
    let mut symbols = Symbols::default();
    let findings = findings::reports(&findings, &findings, &stats, &mut symbols);
    let waits = Waits::find(&mut client, &mut symbols, &Scope::WHOLE_FABRIC)?;
    let wait_lines = waits.lines().iter().map(|line| format!("waiting: {}", printable(line))).collect();
    let Report { cards, traffic, gpu_memory, .. } = Report::new(&stats, |card| !card.is_removed);
    let nodes = CardSnapshot::by_node(&stats).map(|cards| Node::new(cards, &processes));
    let status = FabricStatus {
        format_version: 1,
        peers,
        nodes: nodes.collect(),
        cards,
        traffic,
        gpu_memory,
        findings,
        waits: waits.list,
    };
    let text = if arguments.json {
        serde_json::to_string_pretty(&status)?
    } else {
        [link_lines, status.lines(), wait_lines].concat().join("\n")
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(0)
}

impl FabricStatus {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.nodes.is_empty() {
            lines.push("no nodes yet".into());
        }
        for node in &self.nodes {
            lines.push(format!(
                "{}{}{}",
                node.name,
                node.instance.as_ref().map_or(String::new(), |it| format!(" ({})", printable(it))),
                node.host.as_ref().map_or(String::new(), |it| format!(" on {}", printable(it)))
            ));
            for card in self.cards.iter().filter(|card| card.node == node.name) {
                let counters =
                    card.counters.iter().filter(|(name, count)| **count > 0 && !name.ends_with("_cmds"));
                let counters: String = counters.map(|(name, count)| format!("  {name}={count}")).collect();
                lines.push(format!("  {}  {}{counters}", card.device, card.gid));
            }
            for Process { name, pid, uid, guest, queue_pairs } in &node.processes {
                let kind = if *guest { "guest" } else { "process" };
                let pid = pid.map_or("?".into(), |pid| pid.to_string());
                lines.push(format!(
                    "  {kind} {pid}  {}  uid {uid}  {}",
                    printable(name),
                    counted(*queue_pairs as u64, "queue pair")
                ));
            }
        }
        lines.extend(traffic_lines(&self.traffic).into_iter().chain(gpu_line(&self.gpu_memory)));
        lines.extend(findings::lines(&self.findings, false).iter().map(|line| printable(line)));
        lines
    }
}
