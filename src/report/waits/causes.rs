//! Finds the reason behind each wait. A card knows only that a request has had no ACK; whether the peer is
//! stopped, a link is cut or a rule is to blame shows only when all the samples are put together.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use softefa_device_model::abi::{CqNumber, QpNumber, Transport};
use softefa_device_model::card::{Arming, Obstacle, Pending, PendingRequest};
use softefa_fabric::fault::Rule;
use softefa_fabric::telemetry::waits::{Item, LastPoll, Liveness, ProcessWaits};
use softefa_fabric::topology::{CardInfo, NodeUse};
use softefa_os::process_state::Ending;

use super::view::FabricView;
use super::{Completions, Reason, Request, Wait};
use crate::report::symbols::Symbols;
use crate::report::text::{counted, process_name, seconds};

pub fn of(view: &FabricView, symbols: &mut Symbols) -> Vec<Wait> {
    let mut waits = Vec::new();
    // These QPs have a request on its way to them, so their processes are not waiting in vain.
    let mut targets = HashSet::new();
    let mut unoccupied = Vec::new();
    for process in &view.live {
        let before = waits.len();
        let items = view.stuck_items(process);
        for item in items.iter().filter(|item| !is_superseded(item, &items)) {
            let wait = of_item(view, process, item);
            if let (Some(_), Pending::Request(request)) = (&wait, item.pending) {
                targets.insert((request.destination, request.dest_qp));
            }
            waits.extend(wait);
        }
        waits.extend(halted(view, process));
        let has_young_request = process.sample.items.iter().any(
            |it| matches!(it.pending, Pending::Request(request) if request.obstacle != Obstacle::RnrFailure),
        );
        if waits[before..].iter().all(|it| it.is_doubtful) && !has_young_request && view.is_quiet(process) {
            unoccupied.push(process);
        }
    }
    unoccupied.retain(|process| !process.qps.iter().any(|qp| targets.contains(qp)));

    let (idle, polling): (Vec<_>, Vec<_>) =
        unoccupied.into_iter().partition(|it| idleness(view, it).is_some());
    for process in polling {
        waits.extend(lost_input(view, process));
        waits.push(polls_in_vain(process, symbols));
    }
    let is_anyone_waiting = !waits.is_empty();
    if is_anyone_waiting || view.scope.overdue_run.is_some() {
        waits.extend(idle.into_iter().filter_map(|process| is_idle(view, process, is_anyone_waiting)));
        waits.extend(view.departed.iter().filter_map(has_left));
    }
    waits
}

fn name(ProcessWaits { info, .. }: &ProcessWaits) -> String {
    process_name(&info.node, &info.program, info.pid, info.node_use == NodeUse::Exclusive)
}

fn wait(ProcessWaits { info, .. }: &ProcessWaits, reason: Reason, age: Duration, cause: String) -> Wait {
    Wait {
        reason,
        cause,
        node: info.node.clone(),
        program: info.program.clone(),
        pid: info.pid,
        guest: info.node_use == NodeUse::Exclusive,
        seconds: age.as_millis() as f64 / 1000.0,
        device: None,
        qp: None,
        request: None,
        completions: None,
        exit_status: None,
        frames: Vec::new(),
        plural: None,
        is_doubtful: false,
    }
}

/// An old RNR failure says nothing more of a QP whose next request is stuck too.
fn is_superseded(item: &Item, all: &[Item]) -> bool {
    let Pending::Request(PendingRequest { obstacle: Obstacle::RnrFailure, qp, .. }) = item.pending else {
        return false;
    };
    all.iter().any(|other| {
        other.card == item.card
            && matches!(other.pending, Pending::Request(it) if it.qp == qp && it.obstacle != Obstacle::RnrFailure)
    })
}

fn of_item(view: &FabricView, process: &ProcessWaits, item: &Item) -> Option<Wait> {
    let card = view.cards_of(&process.info.node).nth(item.card)?;
    let who = name(process);
    let on_qp =
        |qp: QpNumber, reason, cause| Wait { qp: Some(qp.0), ..wait(process, reason, item.age, cause) };
    let wait = match item.pending {
        Pending::Request(request) => {
            let peer = view.card(request.destination)?;
            let (reason, cause) = of_request(view, &request, (card, item.card), peer)?;
            let described = Request {
                number: request.ordinal,
                wr_id: request.wr_id,
                operation: request.operation.to_string(),
                bytes: request.length,
                peer: peer.0.node.clone(),
                peer_qp: request.dest_qp.0,
                outstanding: request.outstanding,
            };
            Wait { request: Some(described), ..on_qp(request.qp, reason, cause) }
        }
        Pending::NotReady { qp, state } => {
            let cause =
                format!("{qp} of {who} has requests, and is in state {state}; only in RTS does it send");
            on_qp(qp, Reason::QpNotReady, cause)
        }
        Pending::NoDoorbell { qp } => {
            let cause = format!(
                "{who} has written requests for {qp} and has rung no doorbell for {}; end a batch with \
                 ibv_wr_complete, or with a request that lacks FI_MORE",
                seconds(item.age)
            );
            on_qp(qp, Reason::NoDoorbell, cause)
        }
        Pending::DroppedDatagram { qp, reason } => {
            let cause =
                format!("a datagram for {qp} of {who} was dropped, and UD does not send it again: {reason}");
            on_qp(qp, Reason::DroppedDatagram, cause)
        }
        Pending::Unread { cq, count, arming } => unread(view, process, item.age, cq, count, arming),
    };
    Some(Wait { device: Some(card.device_name()), ..wait })
}

/// Each card comes with its position on its node.
fn of_request(
    view: &FabricView,
    request: &PendingRequest,
    own: (&CardInfo, usize),
    peer: (&CardInfo, usize),
) -> Option<(Reason, String)> {
    if let Some(host) = view.cut_host(peer.0) {
        return Some((Reason::CutLink, link_is_down(host, peer.0)));
    }
    let [from, to] = [own, peer].map(|(card, position)| (&card.node, position));
    if request.obstacle == Obstacle::Loss {
        return Some(
            match worst_rule(view, |it| it.loses_between(from, to) && it.covers_operation(request.operation))
            {
                Some(rule) => {
                    (Reason::Rule, format!("the rule `{}` drops the packets or their ACKs", rule.text))
                }
                None => {
                    let cause =
                        format!("the security groups do not let {} and {} reach each other", from.0, to.0);
                    (Reason::SecurityGroup, cause)
                }
            },
        );
    }
    let owner = view.owner(request.destination, request.dest_qp);
    if let Some(cause) = owner.and_then(is_stopped) {
        return Some((Reason::Stopped, cause));
    }
    let target = format!("{} of {}", request.dest_qp, owner.map_or(to.0.to_string(), name));
    let is_still_empty = owner.is_some_and(|owner| {
        owner
            .sample
            .qps
            .iter()
            .any(|(card, qp)| (*card, qp.number) == (to.1, request.dest_qp) && !qp.has_receives)
    });
    if request.obstacle == Obstacle::Rnr || request.obstacle == Obstacle::RnrFailure && is_still_empty {
        let idle = owner.and_then(|owner| idleness(view, owner)).map(|it| format!(", and its process {it}"));
        return Some((
            Reason::NoReceive,
            format!("{target} has no receive posted{}", idle.unwrap_or_default()),
        ));
    }
    if request.obstacle == Obstacle::RnrFailure {
        return None;
    }
    Some(match worst_rule(view, |it| it.delays_between(from, to) && it.covers_operation(request.operation)) {
        Some(rule) => (Reason::Rule, format!("the rule `{}` delays the packets or their ACKs", rule.text)),
        None => {
            (Reason::NoAck, format!("{target} sends no ACK, although it runs; the machine may be overloaded"))
        }
    })
}

fn worst_rule<'v>(view: &'v FabricView, applies: impl Fn(&Rule) -> bool) -> Option<&'v Rule> {
    view.rules
        .iter()
        .filter(|it| applies(&it.rule))
        .max_by_key(|it| it.rule.suspicion(it.matches))
        .map(|it| &it.rule)
}

fn link_is_down(host: &str, card: &CardInfo) -> String {
    format!("the link to {host}, the host of {}, is down", card.node)
}

fn is_stopped(process: &ProcessWaits) -> Option<String> {
    match process.liveness {
        Liveness::Stopped => Some(format!("{} is stopped, by a signal or a debugger", name(process))),
        Liveness::Frozen => Some(format!("{} is stopped or frozen, as in a paused container", name(process))),
        Liveness::Running | Liveness::Left { .. } => None,
    }
}

/// Reports a process that cannot go on, whether or not a request waits for it.
fn halted(view: &FabricView, process: &ProcessWaits) -> Option<Wait> {
    if let Some(cause) = is_stopped(process) {
        return Some(wait(process, Reason::Stopped, process.sample_age, cause));
    }
    let command = process.sample.calls.stalled_command.as_ref()?;
    let rule = worst_rule(view, |it| it.stalls(&process.info.node))?;
    let cause = format!("the rule `{}` stalls the command {command} of {}", rule.text, name(process));
    Some(wait(process, Reason::Rule, FabricView::quiet_for(process), cause))
}

fn unread(
    view: &FabricView,
    process: &ProcessWaits,
    age: Duration,
    cq: CqNumber,
    count: u16,
    arming: Arming,
) -> Wait {
    // Many polls leave the doorbell as it is, so without the hooks they cannot be told from none at all.
    let is_doubtful = process.sample.calls.last_poll == LastPoll::Unknown;
    let verb = match (is_doubtful, count) {
        (true, 1) => "seems to have lain",
        (true, _) => "seem to have lain",
        (false, 1) => "has lain",
        (false, _) => "have lain",
    };
    let (armed, state) = match arming {
        Arming::NoEvents => (None, "has no completion channel"),
        Arming::Armed => (Some(true), "is armed, but only a new completion raises an event"),
        Arming::Unarmed => (Some(false), "is not armed, so no event will come"),
    };
    let doing = match process.sample.calls.last_poll {
        LastPoll::Ago(ago) if ago < view.scope.min_age => ", although the process polls".into(),
        LastPoll::Unknown => String::new(),
        LastPoll::Never | LastPoll::Ago(_) => format!(", and the process {}", silence(process)),
    };
    let completions = counted(count.into(), "completion");
    let cause = format!(
        "{completions} {verb} unread in {cq} of {} for {}{doing}; the CQ {state}",
        name(process),
        seconds(age)
    );
    let completions = Some(Completions { cq: cq.0, unread: count, armed });
    Wait { completions, is_doubtful, ..wait(process, Reason::UnreadCompletions, age, cause) }
}

/// Says for how long a process has not polled.
fn silence(process: &ProcessWaits) -> String {
    match process.sample.calls.last_poll {
        LastPoll::Ago(ago) => {
            format!("has not polled for {}", seconds(ago.saturating_add(process.sample_age)))
        }
        LastPoll::Never | LastPoll::Unknown => "has never polled".into(),
    }
}

/// Returns [`silence`] if the process is known neither to poll nor to wait for an event.
fn idleness(view: &FabricView, process: &ProcessWaits) -> Option<String> {
    let is_idle = match process.sample.calls.last_poll {
        LastPoll::Unknown => false,
        LastPoll::Never => true,
        LastPoll::Ago(ago) => ago >= view.scope.min_age,
    };
    (is_idle && !process.sample.has_armed_cq).then(|| silence(process))
}

fn is_idle(view: &FabricView, process: &ProcessWaits, is_anyone_waiting: bool) -> Option<Wait> {
    let remark = if is_anyone_waiting { "" } else { ", and no process is waiting for a card" };
    let cause =
        format!("{} {}, so it is busy or blocked elsewhere{remark}", name(process), idleness(view, process)?);
    let plural = Some(format!("do not poll, so they are busy or blocked elsewhere{remark}"));
    Some(Wait { plural, ..wait(process, Reason::Idle, FabricView::quiet_for(process), cause) })
}

fn polls_in_vain(process: &ProcessWaits, symbols: &mut Symbols) -> Wait {
    let calls = &process.sample.calls;
    let (one, many) = match calls.last_poll {
        LastPoll::Ago(ago) if ago.is_zero() || !process.sample.has_armed_cq => ("polls", "poll"),
        _ if process.sample.has_armed_cq => ("waits for an event", "wait for events"),
        _ => ("may be polling", "may be polling"),
    };
    let cause = format!("{} {one} with nothing on its way to it", name(process));
    Wait {
        plural: Some(format!("{many} with nothing on its way to them")),
        frames: calls.poll_site.iter().flat_map(|site| symbols.site(site, true)).collect(),
        ..wait(process, Reason::Polling, FabricView::quiet_for(process), cause)
    }
}

/// Finds what may have swallowed the message that a process polls for, and left no request behind.
fn lost_input(view: &FabricView, process: &ProcessWaits) -> Option<Wait> {
    let age = FabricView::quiet_for(process);
    let node = &process.info.node;
    if let Some(peer) = view.lost_peer_of(node) {
        return Some(wait(process, Reason::CutLink, age, link_is_down(view.cut_host(peer)?, peer)));
    }
    let &(position, qp) = process.sample.qps.iter().find(|(_, qp)| qp.transport == Transport::Ud)?;
    let loses =
        |rule: &Rule| view.cards().any(|(card, at)| rule.loses_between((node, position), (&card.node, at)));
    let rule = &view.rules.iter().find(|it| it.matches > 0 && loses(&it.rule))?.rule;
    let cause = format!("the rule `{}` drops datagrams, and UD does not send them again", rule.text);
    Some(Wait { qp: Some(qp.number.0), ..wait(process, Reason::Rule, age, cause) })
}

fn has_left(process: &ProcessWaits) -> Option<Wait> {
    let Liveness::Left { ago, ending } = process.liveness else { return None };
    let (reason, exit_status, one, many) = match ending {
        Some(Ending::Exited(status)) => {
            let reason = if status == 0 { Reason::Ended } else { Reason::Failed };
            (reason, Some(status), format!("ended with status {status}"), None)
        }
        Some(Ending::Killed { signal }) => {
            let name =
                Signal::try_from(i32::from(signal)).map_or(format!("signal {signal}"), |it| it.to_string());
            (
                Reason::Failed,
                signal.checked_add(128),
                format!("was killed by {name}"),
                Some(format!("were killed by {name}")),
            )
        }
        Some(Ending::Unknown) => (Reason::Ended, None, "ended with an unknown status".into(), None),
        None => (Reason::Ended, None, "closed its cards".into(), Some("closed their cards".into())),
    };
    let cause = format!("{} {one} {} ago", name(process), seconds(ago));
    Some(Wait { exit_status, plural: many.or(Some(one)), ..wait(process, reason, ago, cause) })
}
