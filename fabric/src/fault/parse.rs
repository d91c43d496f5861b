//! Reads a rule: words and `key=value` pairs, with commas between them.

use std::str::FromStr;
use std::time::Duration;

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Operation, Status};
use softefa_device_model::error::Errno;
use softefa_device_model::profile::Resource;
use softefa_os::quantity::{self, percentage, rate};
use softefa_os::spelling::unknown_word;

use super::rule::{AdminEffects, CardEffect, Incident, Interval, PathEffects, Rule};
use crate::topology::MAX_CARDS_PER_NODE;
use softefa_device_model::platform::{Condition, Mishap};

const MAX_LENGTH: usize = 256;
const LONGEST_TIME: Duration = Duration::from_secs(86_400);
const LOWEST_RATE: f64 = 1e3;
/// `chaos` stands for the faults that correct EFA software must survive.
const CHAOS: PathEffects = PathEffects {
    loss: 0.02,
    duplicate: 0.02,
    reorder: 0.3,
    delay: Duration::ZERO,
    jitter: Duration::from_micros(20),
    bits_per_second: None,
};
const LIMITS: [(&str, Resource); 6] = [
    ("max-qp", Resource::Qp),
    ("max-cq", Resource::Cq),
    ("max-pd", Resource::Pd),
    ("max-ah", Resource::Ah),
    ("max-mr", Resource::Mr),
    ("max-pages", Resource::Page),
];
/// Lists each key with a rule that shows its use.
const EXAMPLES: [(&str, &str); 40] = [
    ("loss", "loss=5%"),
    ("duplicate", "duplicate=1%"),
    ("reorder", "reorder=50%"),
    ("delay", "delay=20us"),
    ("jitter", "jitter=5us"),
    ("rate", "rate=10Gbps"),
    ("block", "block,from=node0,to=node1"),
    ("chaos", "chaos"),
    ("timeout", "timeout=500ms"),
    ("status", "status=7,nth=100"),
    ("kill", "kill,node=node1,nth=100"),
    ("late", "late=10ms,node=node1"),
    ("admin", "admin=create_qp,fail"),
    ("fail", "admin=reg_mr,fail=EINVAL"),
    ("stall", "admin=any,stall=2s"),
    ("completion", "admin=reg_mr,completion=lost"),
    ("admin-timeout", "admin-timeout=1s"),
    ("interrupt", "interrupt=lost,nth=20"),
    ("remove", "remove,node=node1,after=5s,for=1s"),
    ("silent", "silent,node=node1,after=100"),
    ("all-ones", "all-ones,node=node1,after=5s"),
    ("reset", "reset,node=node1,after=5s"),
    ("no-keep-alive", "no-keep-alive,for=10s"),
    ("event", "event=fatal or event=warning"),
    ("max-qp", "max-qp=4"),
    ("max-cq", "max-cq=4"),
    ("max-pd", "max-pd=4"),
    ("max-ah", "max-ah=4"),
    ("max-mr", "max-mr=4"),
    ("max-pages", "max-pages=1000"),
    ("memlock", "memlock"),
    ("from", "loss=5%,from=node0"),
    ("to", "loss=5%,to=node1"),
    ("node", "block,node=node1"),
    ("between", "block,between=node0:node1"),
    ("card", "block,node=node1,card=0"),
    ("op", "delay=1ms,op=write"),
    ("after", "block,after=100 or block,after=2s"),
    ("for", "block,for=10 or block,for=500ms"),
    ("nth", "status=7,nth=100"),
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRule(String);

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        if text.len() > MAX_LENGTH {
            return Err(BadRule(format!("a rule has at most {MAX_LENGTH} bytes")));
        }
        let mut rule = Self { text: text.trim().into(), ..Self::default() };
        let mut keys = Vec::new();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (key, value) =
                part.split_once('=').map_or((part, None), |(key, value)| (key.trim(), Some(value.trim())));
            let Some(&(key, example)) = EXAMPLES.iter().find(|(known, _)| known.eq_ignore_ascii_case(key))
            else {
                return Err(BadRule(
                    unknown_word("key", key, &EXAMPLES.map(|(key, _)| key))
                        + " (a rule looks like loss=5%,from=node0)",
                ));
            };
            if keys.contains(&key) {
                return Err(BadRule(format!("{key} is given twice; make two rules of it")));
            }
            keys.push(key);
            rule.set(key, value).ok_or_else(|| {
                BadRule(format!("cannot read `{part}`; write it as in {example}{}", choices(key)))
            })?;
        }
        check_together(&keys, &rule).map_err(|problem| BadRule(problem.into()))?;
        // A card belongs to the one end that is named.
        if rule.from.node.is_none() && rule.to.node.is_some() {
            rule.to.card = rule.from.card.take();
        }
        rule.both_ways |= rule.from.node.is_none() && rule.from.card.is_some();
        Ok(rule)
    }
}

/// Refuses combinations of keys that have no meaning.
fn check_together(keys: &[&str], rule: &Rule) -> Result<(), &'static str> {
    let count = |wanted: &[&str]| keys.iter().filter(|key| wanted.contains(key)).count();
    let on_path = count(&["loss", "duplicate", "reorder", "delay", "jitter", "rate", "block", "chaos"]);
    let limits = count(&LIMITS.map(|(key, _)| key)) + count(&["memlock"]);
    let status = count(&["status"]);
    let admin = count(&["admin", "fail", "stall", "completion"]);
    let (kill, late) = (count(&["kill"]), count(&["late"]));
    let on_card = count(&["remove", "silent", "all-ones", "reset", "no-keep-alive", "event"]);
    let interrupt = count(&["interrupt"]);
    let kinds = [on_path, status, admin, limits, kill, late, on_card, interrupt];
    let problems = [
        (
            kinds == [0; 8] && rule.timeout.or(rule.admin_timeout).is_none(),
            "the rule has no effect; give one, as in loss=5%,from=node0",
        ),
        (
            kinds.iter().filter(|&&keys| keys > 0).count() > 1 || on_card > 1,
            "the path, a status, commands, limits and each other effect need a rule of their own",
        ),
        (
            admin > 0 && (count(&["admin"]) == 0 || admin == 1),
            "name a command and its fault, as in admin=create_qp,fail",
        ),
        (
            count(&["node", "between"]) + count(&["from", "to"]).min(1) > 1,
            "choose among node=, between=, and from= with to=",
        ),
        (
            admin + limits > 0 && count(&["from", "to", "between", "op"]) > 0,
            "commands and limits take only node= and card=",
        ),
        (
            on_card + interrupt + count(&["admin-timeout"]) > 0
                && count(&["from", "to", "between", "op"]) > 0,
            "a fault of the card takes only node= and card=",
        ),
        (
            on_card > 0 && matches!(rule.lasting, Some(Interval::Count(_))),
            "a fault of the card starts with after=, and lasts for a time, as in for=2s",
        ),
        (kill > 0 && count(&["from", "to", "between"]) > 0, "kill takes only node=, card= and op="),
        (late > 0 && count(&["from", "to", "between", "op"]) > 0, "late takes only node= and card="),
        (
            on_path + status + admin + kill + late + on_card + interrupt == 0
                && count(&["after", "for", "nth"]) > 0,
            "limits and time-outs have no timing; use `softefa fault add` and `clear`",
        ),
        (
            count(&["nth"]) > 0 && count(&["after", "for"]) > 0,
            "nth= stands for after= and for=, so give one or the others",
        ),
        (count(&["chaos"]) > 0 && on_path > 1, "chaos needs a rule of its own"),
        (count(&["block", "loss"]) > 1, "block loses everything, so leave loss= out"),
    ];
    problems.into_iter().find_map(|(is_there, problem)| is_there.then_some(problem)).map_or(Ok(()), Err)
}

fn opcodes() -> impl Iterator<Item = Opcode> {
    (0..=u8::MAX).filter_map(Opcode::from_repr)
}

/// Returns the `vendor_err` of every [`Status`] that is an error, in ascending order.
fn error_codes() -> impl Iterator<Item = u8> {
    (0..=u8::MAX).filter(|&code| Status::from_repr(code).is_some_and(|status| status != Status::Ok))
}

/// Lists the error codes as ranges, such as "1 to 15, or 18".
fn describe_error_codes() -> String {
    let codes: Vec<_> = error_codes().collect();
    let ranges = codes.chunk_by(|code, next| code + 1 == *next).map(|range| match range {
        [first, .., last] => format!("{first} to {last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(", or ")
}

/// Returns the end of an error message, which lists the values that `key` takes.
fn choices(key: &str) -> String {
    match key {
        "admin" => format!(
            ", with any or one of {}",
            opcodes().map(|it| it.to_string().to_lowercase()).collect::<Vec<_>>().join(" ")
        ),
        "fail" => ", with ENOMEM, EINVAL or EOPNOTSUPP".into(),
        "completion" | "interrupt" => {
            ", with lost, repeated, malformed, or a time by which it is late".into()
        }
        "admin-timeout" => ", with a time from 100ms to 1500ms".into(),
        "op" => ", with send, read or write".into(),
        "status" => format!(", with a vendor_err from {}", describe_error_codes()),
        _ => String::new(),
    }
}

impl Rule {
    fn set(&mut self, key: &str, value: Option<&str>) -> Option<()> {
        let Some(value) = value else {
            match key {
                "block" => self.path.loss = 1.0,
                "chaos" => self.path = CHAOS,
                "memlock" => self.memlock = true,
                "kill" => self.kill = true,
                "remove" => self.on_card = Some(CardEffect::Condition(Condition::Removed)),
                "silent" => self.on_card = Some(CardEffect::Condition(Condition::Silent)),
                "all-ones" => self.on_card = Some(CardEffect::Condition(Condition::AllOnes)),
                "reset" => self.on_card = Some(CardEffect::Once(Incident::Reset)),
                "no-keep-alive" => self.on_card = Some(CardEffect::NoKeepAlives),
                "fail" => self.admin().fail = Some(Errno::ENOMEM),
                _ => return None,
            }
            return Some(());
        };
        match key {
            "loss" => self.path.loss = percentage(value)?,
            "duplicate" => self.path.duplicate = percentage(value)?,
            "reorder" => self.path.reorder = percentage(value)?,
            "delay" => self.path.delay = time(value)?,
            "jitter" => self.path.jitter = time(value)?,
            "rate" => self.path.bits_per_second = Some(rate(value).filter(|&rate| rate >= LOWEST_RATE)?),
            "late" => self.late = Some(time(value)?),
            "timeout" => self.timeout = Some(time(value)?),
            "status" => {
                self.status = Some(value.parse().ok().filter(|&code| error_codes().any(|it| it == code))?)
            }
            "admin" if value.eq_ignore_ascii_case("any") => self.admin().opcode = None,
            "admin" => {
                self.admin().opcode =
                    Some(opcodes().find(|it| it.to_string().eq_ignore_ascii_case(value))? as u8)
            }
            "fail" => self.admin().fail = Some(value.parse().ok()?),
            "completion" => self.admin().completion = Some(mishap(value)?),
            "interrupt" => self.interrupt = Some(mishap(value)?),
            // The card's register has four bits for it, in tenths of a second.
            "admin-timeout" => {
                self.admin_timeout = Some(time(value).filter(|it| (100..=1500).contains(&it.as_millis()))?)
            }
            "event" => {
                self.on_card = Some(CardEffect::Once(match &*value.to_lowercase() {
                    "fatal" => Incident::FatalError,
                    "warning" => Incident::Warning,
                    _ => return None,
                }))
            }
            "stall" => self.admin().stall = time(value)?,
            "from" => self.from.node = Some(value.parse().ok()?),
            "to" => self.to.node = Some(value.parse().ok()?),
            "node" => {
                self.from.node = Some(value.parse().ok()?);
                self.both_ways = true;
            }
            "between" => {
                let (one, other) = value.split_once(':')?;
                self.from.node = Some(one.parse().ok()?);
                self.to.node = Some(other.parse().ok()?);
                self.both_ways = true;
            }
            "card" => self.from.card = Some(value.parse().ok().filter(|&card| card < MAX_CARDS_PER_NODE)?),
            "op" => self.operation = Some(value.parse::<Operation>().ok()?),
            "after" => self.after = Some(interval(value)?),
            "for" => self.lasting = Some(interval(value)?),
            "nth" => {
                self.after = Some(Interval::Count(value.parse::<u64>().ok()?.checked_sub(1)?));
                self.lasting = Some(Interval::Count(1));
            }
            _ => {
                self.limits[LIMITS.iter().find(|(known, _)| *known == key)?.1 as usize] =
                    Some(value.parse().ok()?)
            }
        }
        Some(())
    }

    fn admin(&mut self) -> &mut AdminEffects {
        self.admin.get_or_insert_default()
    }
}

fn time(text: &str) -> Option<Duration> {
    quantity::duration(text).filter(|&time| time <= LONGEST_TIME)
}

fn mishap(text: &str) -> Option<Mishap> {
    match &*text.to_lowercase() {
        "lost" => Some(Mishap::Lost),
        "repeated" => Some(Mishap::Repeated),
        "malformed" => Some(Mishap::Malformed),
        _ => time(text).map(Mishap::Late),
    }
}

fn interval(text: &str) -> Option<Interval> {
    text.parse().ok().map(Interval::Count).or_else(|| time(text).map(Interval::Time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_is_a_rule() {
        for rule in EXAMPLES.iter().flat_map(|(_, examples)| examples.split(" or ")) {
            assert_eq!(rule.parse::<Rule>().unwrap().text, rule);
        }
    }

    #[test]
    fn units_and_scopes_mean_what_they_say() {
        let rule: Rule =
            " Loss = 0.5%, delay=1.5 ms,rate=10Gbps, card=3,to=b,after=2s,for=7,".parse().unwrap();
        assert_eq!(
            (rule.path.loss, rule.path.delay, rule.path.bits_per_second),
            (0.005, Duration::from_micros(1500), Some(1e10))
        );
        assert_eq!((rule.from.card, rule.to.card, rule.both_ways), (None, Some(3), false));
        assert_eq!(
            (rule.after, rule.lasting),
            (Some(Interval::Time(Duration::from_secs(2))), Some(Interval::Count(7)))
        );
    }

    #[test]
    fn times_and_rates_take_their_usual_spellings() {
        let rule: Rule = "rate=1.6Tbps,delay=0,timeout=1h".parse().unwrap();
        assert_eq!(
            (rule.path.bits_per_second, rule.path.delay, rule.timeout),
            (Some(1.6e12), Duration::ZERO, Some(Duration::from_secs(3600)))
        );
    }

    #[test]
    fn a_bad_rule_is_told_what_to_write() {
        for (rule, advice) in [
            ("los=5%", "did you mean `loss`?"),
            ("loss=0.05", "as in loss=5%"),
            ("loss=101%", "as in loss=5%"),
            ("delay=-1ms", "as in delay=20us"),
            ("rate=1GB", "as in rate=10Gbps"),
            ("block=1", "as in block,"),
            ("status=0", "from 1 to 15, or 18"),
            ("status=16", "from 1 to 15, or 18"),
            ("admin=make_qp,fail", "create_qp modify_qp"),
            ("admin=any", "name a command and its fault"),
            ("from=a", "no effect"),
            ("remove,silent", "a rule of their own"),
            ("remove,nth=3", "lasts for a time"),
            ("reset,to=a", "takes only node="),
            ("admin-timeout=2s", "from 100ms to 1500ms"),
            ("admin=any,completion=gone", "lost, repeated, malformed"),
            ("kill,from=a", "kill takes only node="),
            ("kill,late=1ms", "a rule of their own"),
            ("late", "as in late=10ms"),
            ("max-qp=1,after=3", "no timing"),
            ("block,node=a,to=b", "choose among"),
        ] {
            let message = rule.parse::<Rule>().unwrap_err().to_string();
            assert!(message.contains(advice), "{rule}: {message}");
        }
    }
}
