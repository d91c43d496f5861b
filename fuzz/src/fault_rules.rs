//! The text of a fault rule. One that is accepted means the same in any order, and in the hub.

use softefa_fabric::fault::Rule;

use crate::input::Input;

const CHANCES: &[&str] = &["5%", "100%", "0.001 %", "0%"];
const TIMES: &[&str] = &["20us", "1.5ms", "86400s", "1min", "3µs", "0ns"];
const COUNTS: &[&str] = &["1", "0", "31", "18446744073709551615"];
const SPANS: &[&str] = &["100", "2s"];
const NODES: &[&str] = &["node0", "a.b-c"];
const MISHAPS: &[&str] = &["lost", "repeated", "malformed"];
const NOTHING: &[&str] = &[""];
const PARTS: [(&str, &[&str]); 41] = [
    ("kill", NOTHING),
    ("late=", TIMES),
    ("completion=", MISHAPS),
    ("admin-timeout=", TIMES),
    ("interrupt=", MISHAPS),
    ("remove", NOTHING),
    ("silent", NOTHING),
    ("all-ones", NOTHING),
    ("reset", NOTHING),
    ("no-keep-alive", NOTHING),
    ("event=", &["fatal", "warning"]),
    ("loss=", CHANCES),
    ("duplicate=", CHANCES),
    ("reorder=", CHANCES),
    ("delay=", TIMES),
    ("jitter=", TIMES),
    ("rate=", &["10Gbps", "1kbps"]),
    ("block", NOTHING),
    ("chaos", NOTHING),
    ("timeout=", TIMES),
    ("status=", &["7", "18"]),
    ("admin=", &["any", "reg_mr"]),
    ("fail", NOTHING),
    ("fail=", &["EINVAL", "enomem"]),
    ("stall=", TIMES),
    ("max-qp=", COUNTS),
    ("max-cq=", COUNTS),
    ("max-pd=", COUNTS),
    ("max-ah=", COUNTS),
    ("max-mr=", COUNTS),
    ("max-pages=", COUNTS),
    ("memlock", NOTHING),
    ("from=", NODES),
    ("to=", NODES),
    ("node=", NODES),
    ("between=", &["node0:node1"]),
    ("card=", COUNTS),
    ("op=", &["send", "Read", "write"]),
    ("after=", SPANS),
    ("for=", SPANS),
    ("nth=", COUNTS),
];

pub fn run(bytes: &[u8]) {
    check(&String::from_utf8_lossy(bytes));
    let mut input = Input::new(bytes);
    check(&(0..=input.below(5)).map(|_| part(&mut input)).collect::<Vec<_>>().join(","));
}

fn part(input: &mut Input) -> String {
    let (key, values) = input.pick(&PARTS);
    let mut part = format!("{key}{}", input.pick(values)).into_bytes();
    if input.one_in(8) {
        let (at, length) = (input.below(part.len()), input.any::<u8>());
        part.splice(at..at, input.bytes(length.into()).iter().copied());
    }
    input.damage(&mut part[..]);
    String::from_utf8_lossy(&part).into_owned()
}

fn check(text: &str) {
    let rule = text.parse::<Rule>().ok();
    let reversed = text.rsplit(',').collect::<Vec<_>>().join(",").parse::<Rule>().ok();
    let meaning = |rule: Option<Rule>| {
        rule.map(|mut rule| {
            rule.text.clear();
            rule
        })
    };
    assert_eq!(meaning(rule.clone()), meaning(reversed), "the order matters in {text:?}");
    if let Some(rule) = rule {
        assert_eq!(rule.text.parse::<Rule>().unwrap(), rule, "it is listed as another rule");
        let sent = postcard::to_stdvec(&rule).unwrap();
        assert_eq!(postcard::from_bytes::<Rule>(&sent).unwrap(), rule, "the hub gets another rule");
    }
}
