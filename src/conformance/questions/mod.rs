//! The questions. `docs/fidelity.md` names each beside the behaviour that it settles.
//!
//! Recordings are compared by the names of questions and answers, so neither may change its meaning.

mod completions;
mod data_path;
mod exhaustion;
mod identity;
mod raw_queues;
mod remote;

use std::time::Duration;

use anyhow::Result;

pub use self::identity::{LINK_RATE, rdma_core_version};
use super::recording::Reply;
use crate::rdma::Absent;

/// A group of questions that is asked only on request.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Extra {
    /// Use up the card's contexts and pages, which other programs may then lack for a moment, and overflow a
    /// CQ
    Exhaustion,
    /// Write malformed descriptors and doorbells to a QP of our own
    RawQueues,
    /// Wait for a peer that does not answer
    TimeOut,
    /// Ask all of these
    All,
}

#[derive(Clone, Copy)]
enum Ask {
    Alone(fn(&mut Reply) -> Result<()>),
    /// The function also gets the address of the listener.
    WithPeer(fn(&mut Reply, &str) -> Result<()>),
}

pub struct Question {
    pub name: &'static str,
    pub extra: Option<Extra>,
    ask: Ask,
}

const fn usual(name: &'static str, ask: fn(&mut Reply) -> Result<()>) -> Question {
    Question { name, extra: None, ask: Ask::Alone(ask) }
}

const fn extra(extra: Extra, name: &'static str, ask: fn(&mut Reply) -> Result<()>) -> Question {
    Question { extra: Some(extra), ..usual(name, ask) }
}

pub const ALL: &[Question] = &[
    usual("limits", identity::limits),
    usual("capabilities", identity::capabilities),
    usual("send-queue", identity::send_queue),
    usual("service-levels", identity::service_levels),
    usual("numbering", identity::numbering),
    usual("counters", identity::counters),
    usual("empty-buffers", completions::empty_buffers),
    usual("bad-keys", completions::bad_keys),
    usual("bad-receives", completions::bad_receives),
    usual("bad-destinations", completions::bad_destinations),
    usual("foreign-handles", completions::foreign_handles),
    usual("unsolicited-mismatch", completions::unsolicited_mismatch),
    usual("flushes", completions::flushes),
    usual("datagrams", data_path::datagrams),
    usual("arming", data_path::arming),
    usual("rnr", data_path::rnr),
    usual("new-ah", data_path::new_ah),
    usual("order", data_path::order),
    Question { name: "peer", extra: None, ask: Ask::WithPeer(remote::transfers) },
    Question { name: "time-out", extra: Some(Extra::TimeOut), ask: Ask::WithPeer(remote::time_out) },
    extra(Extra::Exhaustion, "full-cq", data_path::full_cq),
    extra(Extra::Exhaustion, "contexts", exhaustion::contexts),
    extra(Extra::Exhaustion, "pages", exhaustion::pages),
    extra(Extra::Exhaustion, "longest-rdma", exhaustion::longest_rdma),
    extra(Extra::RawQueues, "malformed-wqe", raw_queues::malformed_wqe),
    extra(Extra::RawQueues, "doorbells", raw_queues::doorbells),
    extra(Extra::RawQueues, "long-batch", raw_queues::long_batch),
];

pub fn find(name: &str) -> Option<&'static Question> {
    ALL.iter().find(|question| question.name == name)
}

pub fn chosen(extras: &[Extra], has_peer: bool) -> impl Iterator<Item = &'static Question> {
    ALL.iter().filter(move |Question { extra, ask, .. }| {
        (has_peer || matches!(ask, Ask::Alone(_)))
            && extra.is_none_or(|it| extras.contains(&it) || extras.contains(&Extra::All))
    })
}

impl Question {
    pub fn time_limit(&self) -> Duration {
        Duration::from_secs(if self.extra.is_some() { 150 } else { 60 })
    }

    /// Asks in this process. The answers up to a failure are kept, and an old library is no failure.
    pub fn ask(&self, peer: Option<&str>) -> Reply {
        let mut reply = Reply::default();
        let result = match self.ask {
            Ask::Alone(ask) => ask(&mut reply),
            Ask::WithPeer(ask) => ask(&mut reply, peer.unwrap_or_default()),
        };
        reply.failure = result.err().filter(|error| !error.is::<Absent>()).map(|error| error.to_string());
        reply
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIDELITY: &str = include_str!("../../../docs/fidelity.md");

    #[test]
    fn every_question_is_beside_a_behaviour_and_in_the_manual() {
        for Question { name, .. } in ALL {
            assert!(FIDELITY.contains(&format!("`{name}`")), "{name}");
            assert!(
                include_str!("../../../docs/conformance.md").contains(&format!("| `{name}` |")),
                "{name}"
            );
        }
    }

    #[test]
    fn every_assumption_names_its_question_or_says_that_it_has_none() {
        let rows =
            FIDELITY.lines().filter(|line| line.starts_with('|') && line.to_lowercase().contains("assumed"));
        for row in rows {
            let is_asked =
                ALL.iter().any(|it| row.split("Question").nth(1).is_some_and(|rest| rest.contains(it.name)));
            assert!(is_asked || row.contains("No question"), "{row}");
        }
    }
}
