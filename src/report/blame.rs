//! Sorts findings into groups of those that are alike, and the groups by how likely each is to have caused a
//! failure.

use std::collections::HashMap;

use softefa_device_model::error::{FindingKind, Severity};
use softefa_fabric::telemetry::{Aftermath, Finding, MAX_OBJECTS_OF_SITE, Relevance};
use softefa_fabric::topology::NodeName;

/// What a finding had to do with a failure. The likeliest cause comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Nothing shows that its process got past it.
    Cause,
    /// Libraries often cope with it, but nothing shows that this one did, or what else is behind it.
    Suspect,
    /// Its process went on to other work.
    Outlived,
    /// It follows from an error of its peer.
    Consequence,
    Note,
    /// It is never shown.
    Harmless,
}

/// A finding, with what others add to it.
pub struct Case<'a> {
    pub finding: &'a Finding,
    pub peer: Option<&'a NodeName>,
    /// This is the target's side of a remote access error, if there is one, and otherwise the finding.
    pub with_sites: &'a Finding,
    pub role: Role,
}

impl<'a> Case<'a> {
    pub fn new(finding: &'a Finding, peer: Option<&'a NodeName>, all: &'a [Finding]) -> Self {
        let with_sites = target_side(finding, peer, all).unwrap_or(finding);
        Self { finding, peer, with_sites, role: role(finding, peer, all) }
    }
}

fn target_side<'a>(finding: &Finding, peer: Option<&NodeName>, all: &'a [Finding]) -> Option<&'a Finding> {
    let key = finding.note.key.filter(|_| finding.note.sites.is_empty() && finding.group.site == 0)?;
    let sides = all
        .iter()
        .filter(|it| (it.group.relevance, it.group.kind) == (Relevance::TargetSide, finding.group.kind));
    sides.clone().find(|it| it.note.key == Some(key)).or_else(|| {
        // The target describes only a few of the MRs from each site.
        let mut on_peer = sides.filter(|it| Some(&it.node) == peer);
        on_peer.next().filter(|first| on_peer.all(|it| it.group.site == first.group.site))
    })
}

fn is_harmless(Finding { group, aftermath, .. }: &Finding) -> bool {
    group.relevance >= Relevance::Routine
        || group.relevance != Relevance::Always && *aftermath == Aftermath::Recovered
}

/// Says whether this is what a process sees when its peer has ended, closed its QP or stopped polling.
fn is_about_absent_peer(Finding { group, .. }: &Finding) -> bool {
    use FindingKind::*;
    // A library gives each QP another qkey, so a wrong one means that the QP's number has been reused.
    matches!(group.kind, PeerFailed | NoSuchQp | ReceiverNotReady)
        || group.kind == WrongQkey && group.relevance != Relevance::Always
}

fn role(finding: &Finding, peer: Option<&NodeName>, all: &[Finding]) -> Role {
    let Finding { group, .. } = finding;
    let is_peers_error = |other: &Finding| {
        Some(&other.node) == peer
            && (&other.node, other.pid) != (&finding.node, finding.pid)
            && other.first_at <= finding.last_at
            && other.group.kind.severity() == Severity::Error
            && !is_harmless(other)
            && !is_about_absent_peer(other)
    };
    if is_harmless(finding) {
        Role::Harmless
    } else if group.kind.severity() == Severity::Note {
        Role::Note
    } else if group.kind == FindingKind::BadReceive
        || is_about_absent_peer(finding) && all.iter().any(is_peers_error)
    {
        Role::Consequence
    } else if finding.aftermath != Aftermath::Stopped {
        Role::Outlived
    } else if group.relevance != Relevance::Always && finding.note.qp.is_some() {
        Role::Suspect
    } else {
        Role::Cause
    }
}

/// Returns the groups, and the cases in each, with the likeliest cause first. The findings of one site make
/// one group, unless they are a few objects of one process.
pub fn groups(mut cases: Vec<Case>) -> Vec<Vec<Case>> {
    cases.sort_by_key(|it| (it.role, it.finding.first_at));
    let (mut sites, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for case in cases {
        let Finding { group, note, .. } = case.finding;
        let is_harmless = case.role == Role::Harmless;
        let site = (group.kind, group.relevance, &group.topic, case.with_sites.group.site, &note.rule);
        let position = *positions.entry((site, is_harmless)).or_insert(sites.len());
        if position == sites.len() {
            sites.push(Vec::new());
        }
        sites[position].push(case);
    }
    let mut groups = Vec::new();
    for site in sites {
        let first = site[0].finding;
        let is_one_process =
            site.iter().all(|it| (&it.finding.node, it.finding.pid) == (&first.node, first.pid));
        if is_one_process && site.len() < MAX_OBJECTS_OF_SITE {
            groups.extend(site.into_iter().map(|case| vec![case]));
        } else {
            groups.push(site);
        }
    }
    groups.sort_by_key(|group| (group[0].role, group[0].finding.first_at));
    groups
}
