//! The few lines with which a run ends.

use std::collections::HashSet;

use softefa_fabric::telemetry::Volume;

use super::text::{counted, size};
use super::{GpuMemory, Report, Traffic, findings};

/// With more pairs of nodes than this, they are summed in one line.
const MAX_PAIRS: usize = 12;

pub fn lines(report: &Report, has_failed: bool) -> Vec<String> {
    let mut lines = traffic_lines(&report.traffic);
    lines.extend(gpu_line(&report.gpu_memory));
    lines.extend(findings::lines(&report.findings, has_failed || report.traffic.is_empty()));
    let retransmitted =
        report.cards.iter().map(|card| card.counters["retrans_pkts"]).fold(0, u64::saturating_add);
    if retransmitted > 0 {
        lines.push(format!("{} sent again", counted(retransmitted, "packet")));
    }
    let unmatched = report.faults.iter().filter(|fault| fault.matches == 0);
    lines.extend(unmatched.map(|fault| format!("the rule `{}` never matched", fault.rule)));
    lines
}

/// Guesses why a run that made QPs has moved no data.
pub fn no_traffic_line(report: &Report) -> Option<String> {
    let queue_pairs = report.cards.iter().map(|card| card.queue_pairs_created).sum();
    if queue_pairs == 0 || !report.traffic.is_empty() {
        return None;
    }
    let in_use = report.cards.iter().filter(|card| card.queue_pairs_created > 0);
    let nodes_in_use = in_use.map(|card| &card.node).collect::<HashSet<_>>().len();
    let hint = if report.cards.iter().any(|card| !card.errors.is_empty() || card.counters["tx_pkts"] > 0) {
        "no request succeeded"
    } else if nodes_in_use == 1 {
        "all were on one node, where libraries use shared memory instead (see --nodes and --no-shm)"
    } else {
        "the program may have fallen back to TCP or shared memory"
    };
    Some(format!("{} made, but nothing crossed a card: {hint}", counted(queue_pairs, "queue pair")))
}

/// Tells how to repeat a run that has failed, if a rule made random choices.
pub fn seed_line(report: &Report) -> Option<String> {
    Some(format!(
        "--seed {} makes the same random choices again",
        report.faults.iter().find_map(|fault| fault.seed)?
    ))
}

pub fn traffic_lines(traffic: &[Traffic]) -> Vec<String> {
    if traffic.len() > MAX_PAIRS {
        return vec![format!("between {} pairs of nodes: {}", traffic.len(), volumes(traffic))];
    }
    traffic.chunks(1).map(|pair| format!("{} -> {}: {}", pair[0].from, pair[0].to, volumes(pair))).collect()
}

pub fn gpu_line(nodes: &[GpuMemory]) -> Option<String> {
    if nodes.is_empty() {
        return None;
    }
    let total = |of: fn(&GpuMemory) -> u64| size(nodes.iter().map(of).fold(0, u64::saturating_add));
    let read = total(|it| it.read_by_cards);
    let written = total(|it| it.written_by_cards);
    let nvlink = total(|it| it.nvlink);
    let mut line = format!("GPU memory: cards read {read} and wrote {written}; {nvlink} went over NVLink");
    if nodes.iter().any(|it| it.staged > 0) {
        line += &format!(
            "; {} was staged through host memory, although there is GPUDirect",
            total(|it| it.staged)
        );
    }
    Some(line)
}

fn volumes(traffic: &[Traffic]) -> String {
    let mut sum = [Volume::default(); 3];
    for pair in traffic {
        sum.iter_mut().zip([pair.send, pair.read, pair.write]).for_each(|(total, more)| *total += more);
    }
    describe_volumes(sum)
}

/// Describes sends, reads and writes, which come in that order, and leaves out those of which there are none.
pub fn describe_volumes(volumes: [Volume; 3]) -> String {
    let present = ["send", "read", "write"].into_iter().zip(volumes).filter(|(_, it)| it.operations > 0);
    present
        .map(|(noun, it)| format!("{} ({})", counted(it.operations, noun), size(it.bytes)))
        .collect::<Vec<_>>()
        .join(", ")
}
