//! Findings as users see them: in the summary, in `status` and `top`, and as JSON.

use std::collections::HashMap;

use serde::Serialize;
use softefa_device_model::error::{FindingKind, Severity};
use softefa_fabric::telemetry::{CardSnapshot, Finding, Relevance};
use softefa_fabric::topology::{NodeName, NodeUse};

use super::blame::{self, Case, Role};
use super::symbols::{SourceLocation, Symbols, chain};
use super::text::{counted, process_name};

/// The summary shows this many groups of one kind, and counts the rest.
const MAX_GROUPS_OF_KIND: usize = 8;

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
    wr_id: Option<u64>,
    peer: Option<NodeName>,
    pub message: String,
    fix: String,
    sites: Vec<SiteReport>,
    routine: bool,
    pub allowed: bool,
    #[serde(skip)]
    relevance: Relevance,
    #[serde(skip)]
    role: Role,
    /// Findings that are alike have the same number. The likeliest cause of a failure has the lowest.
    #[serde(skip)]
    group: usize,
    #[serde(skip)]
    is_guest: bool,
    /// These are the times at which it first and last happened.
    #[serde(skip)]
    pub times: [u64; 2],
}

#[derive(Serialize)]
struct SiteReport {
    what: String,
    node: NodeName,
    frames: Vec<SourceLocation>,
}

/// Returns `findings` with the gravest first, and those that are alike adjacent. `all` are those of the whole
/// fabric, which may explain them.
pub fn reports(
    findings: &[Finding],
    all: &[Finding],
    stats: &[CardSnapshot],
    symbols: &mut Symbols,
) -> Vec<FindingReport> {
    let nodes: HashMap<_, _> = stats.iter().map(|it| (it.card.gid, &it.card.node)).collect();
    let cases = findings
        .iter()
        .filter(|it| it.group.relevance != Relevance::TargetSide)
        .map(|it| Case::new(it, it.note.peer.and_then(|gid| nodes.get(&gid).copied()), all));
    let mut reports = Vec::new();
    for (group, cases) in blame::groups(cases.collect()).iter().enumerate() {
        reports.extend(cases.iter().map(|case| FindingReport::new(case, group, stats, symbols)));
    }
    reports.sort_by_key(|it| (it.role == Role::Harmless, it.severity));
    reports
}

/// Orders the findings of a command that has failed. What may have ended it no longer counts as routine.
pub fn put_cause_first(reports: &mut [FindingReport]) {
    reports.sort_by_key(|it| it.group);
    for report in reports {
        report.routine &= report.role > Role::Suspect;
    }
}

impl FindingReport {
    fn new(case: &Case, group: usize, stats: &[CardSnapshot], symbols: &mut Symbols) -> Self {
        let &Case { finding, peer, with_sites, role } = case;
        let Finding { group: key, note, node, .. } = finding;
        // Reading a library's symbols takes longer than a short run.
        let wants_names = role != Role::Harmless;
        let sites = with_sites.note.sites.iter().map(|site| SiteReport {
            what: site.call_kind.to_string(),
            node: with_sites.node.clone(),
            frames: symbols.site(site, wants_names),
        });
        let mut cards = stats.iter().map(|it| &it.card).filter(|card| card.node == *node);
        Self {
            kind: key.kind,
            severity: key.kind.severity(),
            count: finding.count,
            node: node.clone(),
            device: cards.nth(note.card).map(|card| card.device_name()),
            program: finding.program.clone(),
            pid: finding.pid,
            qp: note.qp,
            wr_id: note.wr_id,
            peer: peer.cloned(),
            message: note.message.clone(),
            fix: note.fix.clone().unwrap_or_else(|| key.kind.fix().into()),
            sites: sites.filter(|site| !site.frames.is_empty()).collect(),
            routine: key.relevance != Relevance::Always,
            allowed: false,
            relevance: key.relevance,
            role,
            group,
            is_guest: finding.node_use == NodeUse::Exclusive,
            times: [finding.first_at, finding.last_at],
        }
    }

    /// Says whether `--check` fails a run that has this finding.
    pub fn fails_check(&self) -> bool {
        self.severity == Severity::Misuse && !self.allowed
    }

    /// Returns the stack of the call that brought it about, or else of the one that came nearest.
    pub fn frames(&self) -> &[SourceLocation] {
        self.sites.last().map_or(&[], |site| &site.frames)
    }
}

/// Returns the findings to show, in groups of those that are alike.
pub fn shown(reports: &[FindingReport], has_failed: bool) -> Vec<&[FindingReport]> {
    let is_shown = |it: &FindingReport| {
        !it.allowed && it.role != Role::Harmless && (has_failed || it.relevance == Relevance::Always)
    };
    reports.chunk_by(|one, next| one.group == next.group).filter(|alike| is_shown(&alike[0])).collect()
}

/// Returns the error that is likeliest to have left a run hanging. Call [`put_cause_first`] before it.
pub fn likeliest_error(reports: &[FindingReport]) -> Option<String> {
    // A process may go on after a request has failed, while its peer still waits for that request.
    let may_be_cause =
        |it: &FindingReport| it.role == Role::Cause || it.role == Role::Outlived && it.qp.is_some();
    shown(reports, false).into_iter().find(|alike| may_be_cause(&alike[0])).map(headline)
}

pub fn headline(alike: &[FindingReport]) -> String {
    let FindingReport { severity, kind, node, program, pid, peer, message, is_guest, .. } = &alike[0];
    let process = process_name(node, program, *pid, *is_guest);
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
    format!("{severity}[{kind}] {process}{peer}: {message}{times}")
}

pub fn lines(reports: &[FindingReport], has_failed: bool) -> Vec<String> {
    let shown = shown(reports, has_failed);
    let mut groups_seen = HashMap::new();
    let mut lines = Vec::new();
    for alike in &shown {
        let kind = alike[0].kind;
        let earlier: &mut usize = groups_seen.entry(kind).or_default();
        if *earlier < MAX_GROUPS_OF_KIND {
            lines.extend(group_lines(alike, has_failed));
        } else if *earlier == MAX_GROUPS_OF_KIND {
            let more = shown.iter().filter(|it| it[0].kind == kind).count() - MAX_GROUPS_OF_KIND;
            lines.push(format!("{}[{kind}]: {more} more of this kind, in the JSON only", kind.severity()));
        }
        *earlier += 1;
    }
    lines
}

pub fn group_lines(alike: &[FindingReport], has_failed: bool) -> Vec<String> {
    let FindingReport { kind, node: own_node, fix, sites, role, peer, .. } = &alike[0];
    // Nearly every MPI job has this note, and it is about the machine and not the program.
    if *kind == FindingKind::AboveMemlock {
        return vec![format!("{}; {fix}", headline(alike))];
    }
    let mut lines = vec![headline(alike)];
    for SiteReport { what, node, frames } in sites {
        let node = if node == own_node { String::new() } else { format!(" on {node}") };

        lines.push(format!("  {what}{node} in {}", chain(frames)));
    }
    if has_failed && *role == Role::Outlived {
        lines.push("  the process went on after this".into());
    }
    lines.push(match peer {
        Some(peer) if has_failed && *role == Role::Consequence && *kind != FindingKind::BadReceive => {
            format!("  fix: start with the error on {peer}, which came first")
        }
        _ => format!("  fix: {fix}"),
    });
    lines
}
