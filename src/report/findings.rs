//! Findings as users see them: in the summary, in `status` and `top`, and as JSON.

use std::cmp::Reverse;

use serde::Serialize;
use softefa_device_model::error::{FindingKind, Severity};
use softefa_fabric::telemetry::{CardSnapshot, Finding, Relevance};
use softefa_fabric::topology::NodeName;

use super::symbols::{SourceLocation, Symbols};
use super::text::counted;

/// Users store this and script against it: add fields, and change none.
#[derive(Serialize)]
pub struct FindingReport {
    pub kind: FindingKind,
    pub severity: Severity,
    pub count: u64,
    pub node: NodeName,
    device: Option<String>,
    program: String,
    pid: Option<u32>,
    qp: Option<u16>,
    peer: Option<NodeName>,
    pub message: String,
    fix: &'static str,
    sites: Vec<SiteReport>,
    routine: bool,
    pub allowed: bool,
    #[serde(skip)]
    relevance: Relevance,
    #[serde(skip)]
    topic: String,
}

#[derive(Serialize)]
struct SiteReport {
    what: String,
    node: NodeName,
    frames: Vec<SourceLocation>,
}

/// Leaves only what has happened since `earlier`.
pub fn subtract(findings: &mut Vec<Finding>, earlier: &[Finding]) {
    findings.retain_mut(|now| {
        now.count =
            now.count.saturating_sub(earlier.iter().find(|it| it.is_like(now)).map_or(0, |it| it.count));
        now.count > 0
    });
}

/// Returns the findings that are `of_interest`, the gravest first.
pub fn reports(
    findings: &[Finding],
    stats: &[CardSnapshot],
    symbols: &mut Symbols,
    of_interest: impl Fn(&Finding) -> bool,
) -> Vec<FindingReport> {
    let cards = || stats.iter().map(|it| &it.card);
    let is_target_side = |it: &&Finding| it.group.relevance == Relevance::TargetSide;
    let report = |finding @ Finding { group, note, .. }: &Finding| {
        let target_side = findings
            .iter()
            .filter(is_target_side)
            .find(|it| it.note.key == note.key && note.sites.is_empty());
        let Finding { node, note: with_sites, .. } = target_side.unwrap_or(finding);
        // Reading a library's symbols takes longer than a short run.
        let sites = with_sites.sites.iter().filter(|site| !site.frames.is_empty()).map(|site| SiteReport {
            what: site.call_kind.to_string(),
            node: node.clone(),
            frames: site
                .frames
                .iter()
                .flat_map(|frame| symbols.locations(frame, group.relevance == Relevance::Always))
                .collect(),
        });
        FindingReport {
            kind: group.kind,
            severity: group.kind.severity(),
            count: finding.count,
            node: finding.node.clone(),
            device: cards()
                .filter(|card| card.node == finding.node)
                .nth(note.card)
                .map(|card| card.device_name()),
            program: finding.program.clone(),
            pid: finding.pid,
            qp: note.qp,
            peer: cards().find(|card| Some(card.gid) == note.peer).map(|card| card.node.clone()),
            message: note.message.clone(),
            fix: group.kind.fix(),
            sites: sites.collect(),
            routine: group.relevance != Relevance::Always,
            allowed: false,
            relevance: group.relevance,
            topic: group.topic.clone(),
        }
    };
    let mut reports: Vec<_> =
        findings.iter().filter(|it| !is_target_side(it) && of_interest(it)).map(report).collect();
    reports.sort_by_cached_key(|it| {
        (it.severity, it.kind, it.topic.clone(), it.relevance, Reverse(it.count), it.node.to_string())
    });
    reports
}

/// Returns the findings to show, in groups of those that are alike.
pub fn shown(reports: &[FindingReport], has_failed: bool) -> Vec<&[FindingReport]> {
    let least = if has_failed { Relevance::OnFailure } else { Relevance::Always };
    let alike = reports.chunk_by(|one, next| {
        (one.kind, &one.topic, one.relevance) == (next.kind, &next.topic, next.relevance)
    });
    alike.filter(|all| all[0].relevance <= least && !all[0].allowed).collect()
}

pub fn headline(alike: &[FindingReport]) -> String {
    let FindingReport { severity, kind, node, program, pid, peer, message, .. } = &alike[0];
    let pid = pid.map_or(String::new(), |pid| format!(" {pid}"));
    let peer =
        peer.as_ref().filter(|&peer| peer != node).map_or(String::new(), |peer| format!(" with {peer}"));
    let mut nodes: Vec<_> = alike.iter().map(|it| it.node.as_str()).collect();
    nodes.sort_unstable();
    nodes.dedup();
    let times = match (alike.iter().map(|it| it.count).fold(0, u64::saturating_add), nodes.len()) {
        (1, _) => String::new(),
        (count, 1) => format!(" ({count} times)"),
        (count, nodes) => format!(" ({count} times on {})", counted(nodes as u64, "node")),
    };
    format!("{severity}[{kind}] {node} ({program}{pid}){peer}: {message}{times}")
}

pub fn lines(reports: &[FindingReport], has_failed: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for alike in shown(reports, has_failed) {
        lines.push(headline(alike));
        for SiteReport { what, node, frames } in &alike[0].sites {
            let node = if *node == alike[0].node { String::new() } else { format!(" on {node}") };
            lines.push(format!(
                "  {what}{node} in {}",
                frames.iter().map(SourceLocation::to_string).collect::<Vec<_>>().join(" < ")
            ));
        }
        lines.push(format!("  fix: {}", alike[0].fix));
    }
    lines
}

/// Returns the error that is likeliest to have left a run hanging.
pub fn likeliest_error(reports: &[FindingReport]) -> Option<String> {
    shown(reports, false).into_iter().find(|alike| alike[0].severity != Severity::Note).map(headline)
}
