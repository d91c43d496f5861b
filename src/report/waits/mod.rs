//! What everyone is waiting for: at a timeout, at an interrupt, and in `status` and `top`.

mod causes;
mod view;

use std::cmp::Ordering;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use softefa_fabric::control::Client;
use softefa_fabric::topology::{NodeName, RunId};

use self::view::FabricView;
use super::symbols::{SourceLocation, Symbols, chain};
use super::text::{counted, process_name, seconds, size};

/// Work that has stood still for less time than this is not reported.
pub const USUAL_MIN_AGE: Duration = Duration::from_secs(1);
/// Processes that only poll or are idle get a line for each of this many places in the program.
const MAX_SITES: usize = 3;

/// Why something waits. The likelier root causes come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    CutLink,
    Rule,
    SecurityGroup,
    Stopped,
    /// A process has ended with an error.
    Failed,
    QpNotReady,
    NoDoorbell,
    NoReceive,
    DroppedDatagram,
    NoAck,
    UnreadCompletions,
    /// A process has ended without a known error, or has closed its cards.
    Ended,
    Idle,
    Polling,
}

/// Users store this and script against it: add fields, and change none.
#[derive(Clone, Serialize)]
pub struct Wait {
    reason: Reason,
    cause: String,
    node: NodeName,
    program: String,
    pid: Option<u32>,
    guest: bool,
    seconds: f64,
    device: Option<String>,
    qp: Option<u16>,
    request: Option<Request>,
    completions: Option<Completions>,
    exit_status: Option<u8>,
    pub frames: Vec<SourceLocation>,
    /// Says what `cause` does of several processes, after their number.
    #[serde(skip)]
    plural: Option<String>,
    /// The evidence may be out of date, so this is the least likely cause, whatever its reason.
    #[serde(skip)]
    is_doubtful: bool,
}

#[derive(Clone, Serialize)]
struct Request {
    number: u64,
    wr_id: Option<u64>,
    operation: String,
    bytes: u32,
    peer: NodeName,
    peer_qp: u16,
    outstanding: u32,
}

#[derive(Clone, Serialize)]
struct Completions {
    cq: u16,
    unread: u16,
    /// This is `None` for a CQ without a completion channel.
    armed: Option<bool>,
}

/// Chooses what a look at the fabric reports.
pub struct Scope<'a> {
    pub min_age: Duration,
    /// These nodes are of interest, and so are those that they have sent to or received from.
    pub is_ours: &'a dyn Fn(&NodeName) -> bool,
    /// The processes of other runs on those nodes are left out, unless one of this run's waits for them.
    pub run: Option<RunId>,
    /// A run has lasted this long and is expected to be over, so idle and ended processes matter too.
    pub overdue_run: Option<Duration>,
    /// A process that has left within this time was ended by the interrupt, and counts as still there.
    pub interrupted_within: Duration,
}

impl Scope<'_> {
    pub const WHOLE_FABRIC: Self = Self {
        min_age: USUAL_MIN_AGE,
        is_ours: &|_| true,
        run: None,
        overdue_run: None,
        interrupted_within: Duration::ZERO,
    };
}

#[derive(Default)]
pub struct Waits {
    /// The likeliest root cause comes first.
    pub list: Vec<Wait>,
    /// Some process has lately sent or received data.
    pub is_data_moving: bool,
    /// Every process is known to poll or to wait for an event, and nothing else is amiss.
    is_deadlock: bool,
}

impl Waits {
    pub fn find(client: &mut Client, symbols: &mut Symbols, scope: &Scope) -> Result<Self> {
        let view = FabricView::fetch(client, scope)?;
        let mut list = causes::of(&view, symbols);
        list.sort_by(Wait::by_likelihood);
        let is_deadlock =
            view.sees_all_calls() && list.len() > 1 && list.iter().all(|it| it.reason == Reason::Polling);
        Ok(Self { list, is_data_moving: view.is_data_moving(), is_deadlock })
    }

    /// Says whether the first wait is a cause in itself, and not just what is left after some other cause.
    pub fn has_definite_cause(&self) -> bool {
        self.list.first().is_some_and(|it| it.rank().0 <= Reason::NoAck)
    }

    /// Returns the lines of a run that has not ended by itself. `event` says what has ended it, and
    /// `earlier_error` is the finding to blame if nothing is stuck.
    pub fn verdict(&self, event: &str, earlier_error: Option<String>) -> Vec<String> {
        let mut lines = self.lines().into_iter();
        let lead = if self.has_definite_cause() {
            lines.next()
        } else if self.is_data_moving {
            Some("nothing is stuck, and data was still moving, so the run may only need more time".into())
        } else {
            let deadlock =
                "every process waits for a message, and none is on its way through a card, as in a deadlock";
            earlier_error.or_else(|| if self.is_deadlock { Some(deadlock.into()) } else { lines.next() })
        };
        let first = lead.map_or(event.into(), |cause| format!("{event}; the likeliest cause: {cause}"));
        [first].into_iter().chain(lines.map(|line| format!("  {line}"))).collect()
    }

    /// Returns a line for each reason, and one more if requests wait for it.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for waits in self.list.chunk_by(|one, next| one.rank() == next.rank()) {
            if waits.iter().all(|it| it.plural.is_some()) {
                lines.extend(process_lines(waits));
            } else {
                lines.extend(cause_lines(waits));
            }
        }
        lines
    }
}

impl Wait {
    /// Among waits of one rank the oldest comes first. Which process began to poll first is a matter of
    /// chance, so those go by their nodes, and the same hang always reads the same.
    fn by_likelihood(&self, other: &Self) -> Ordering {
        let by_node = match self.rank() {
            (Reason::Polling, false) => node_order(self.node.as_str()).cmp(&node_order(other.node.as_str())),
            _ => Ordering::Equal,
        };
        self.rank().cmp(&other.rank()).then(by_node).then(other.seconds.total_cmp(&self.seconds))
    }

    fn rank(&self) -> (Reason, bool) {
        (if self.is_doubtful { Reason::Polling } else { self.reason }, self.is_doubtful)
    }
}

/// Groups waits by a key, in the order in which the keys first appear.
fn grouped<K: PartialEq>(waits: &[Wait], key: impl Fn(&Wait) -> K) -> Vec<Vec<&Wait>> {
    let mut groups = Vec::<(K, Vec<&Wait>)>::new();
    for wait in waits {
        let key = key(wait);
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, group)) => group.push(wait),
            None => groups.push((key, vec![wait])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// Names the cause for which most requests wait, and the oldest of those requests.
fn cause_lines(waits: &[Wait]) -> Vec<String> {
    let mut causes = grouped(waits, |it| it.cause.clone());
    causes.sort_by_key(|group| std::cmp::Reverse(group.len()));
    let others = match causes.len() - 1 {
        0 => String::new(),
        count => format!(" (and {count} more like it)"),
    };
    let mut lines = vec![format!("{}{others}", causes[0][0].cause)];
    let requests: Vec<_> = causes.iter().flatten().filter(|it| it.request.is_some()).collect();
    if let [Wait { request: Some(request), qp: Some(qp), node, program, pid, guest, .. }, rest @ ..] =
        &requests[..]
    {
        let Request { number, wr_id, operation, bytes, peer, peer_qp, .. } = request;
        let wr_id = wr_id.map_or(String::new(), |id| format!(" (wr_id {id})"));
        let rest = match rest.len() {
            0 => String::new(),
            count => format!(", as have the requests of {}", counted(count as u64, "more QP")),
        };
        lines.push(format!(
            "request {number}{wr_id} on QP {qp} of {}, a {operation} of {} for QP {peer_qp} on {peer}, has waited {}{rest}",
            process_name(node, program, *pid, *guest),
            size((*bytes).into()),
            seconds(Duration::from_secs_f64(requests[0].seconds)),
        ));
    }
    lines
}

/// Groups processes that do the same. The smallest group comes first, since the odd one out is the suspect.
fn process_lines(waits: &[Wait]) -> Vec<String> {
    let site = |wait: &Wait| chain(&wait.frames);
    let mut groups = grouped(waits, |it| (it.plural.clone(), site(it)));
    if waits[0].reason != Reason::Failed {
        groups.sort_by_key(Vec::len);
    }
    let rest: usize = groups.iter().skip(MAX_SITES).map(Vec::len).sum();
    let line = |group: &Vec<&Wait>| {
        let place =
            if group[0].frames.is_empty() { String::new() } else { format!(", in {}", site(group[0])) };
        match (&group[..], &group[0].plural) {
            ([_, _, ..], Some(plural)) => {
                format!("{} processes on {} {plural}{place}", group.len(), nodes_of(group))
            }
            _ => format!("{}{place}", group[0].cause),
        }
    };
    let mut lines: Vec<_> = groups.iter().take(MAX_SITES).map(line).collect();
    if let Some(last) = lines.last_mut().filter(|_| rest > 0) {
        *last += &format!(" (and {rest} more that differ from these)");
    }
    lines
}

/// Puts `node2` before `node10`.
fn node_order(node: &str) -> (usize, &str) {
    (node.len(), node)
}

fn nodes_of(waits: &[&Wait]) -> String {
    let mut nodes: Vec<_> =
        waits.iter().map(|it| it.node.as_str()).collect::<HashSet<_>>().into_iter().collect();
    nodes.sort_by_key(|node| node_order(node));
    match &nodes[..] {
        [one] => (*one).into(),
        [first @ .., last] if nodes.len() <= 3 => format!("{} and {last}", first.join(", ")),
        _ => format!("{} nodes", nodes.len()),
    }
}
