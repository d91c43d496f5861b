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

    let queue_pairs = report.cards.iter().map(|card| card.queue_pairs_created).sum();
    if queue_pairs > 0 && report.traffic.is_empty() {
        let in_use = report.cards.iter().filter(|card| card.queue_pairs_created > 0);
        let nodes_in_use = in_use.map(|card| &card.node).collect::<HashSet<_>>().len();
        let hint = if report.cards.iter().any(|card| !card.errors.is_empty()) {
            "no request succeeded"
        } else if nodes_in_use == 1 {
            "all were on one node, where libraries use shared memory instead (see --nodes and --no-shm)"
        } else {
            "the program may have fallen back to TCP or shared memory"
        };
        lines
            .push(format!("{} made, but nothing crossed a card: {hint}", counted(queue_pairs, "queue pair")));
    }
    lines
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
    Some(format!("GPU memory: cards read {read} and wrote {written}; {nvlink} went over NVLink"))
}

fn volumes(traffic: &[Traffic]) -> String {
    let total = |noun, of: fn(&Traffic) -> Volume| {
        let mut sum = Volume::default();
        for pair in traffic {
            sum += of(pair);
        }
        (sum.operations > 0).then(|| format!("{} ({})", counted(sum.operations, noun), size(sum.bytes)))
    };
    let totals = [total("send", |it| it.send), total("read", |it| it.read), total("write", |it| it.write)];
    totals.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
