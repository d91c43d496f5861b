//! These cases run perftest's benchmarks for their traffic and not for their figures.

use crate::sandbox::{self, CALLERS, THREAD};
use crate::stack::Stack;
use crate::{Suite, Tier};

const ITERATIONS: u64 = 500;

/// Each row has the operation, the rest of the program's name, its options, the size, and whether Debian
/// 12's perftest can run it. That one does not know the card's id, and so posts through an API that has
/// only sends.
const CASES: [(&str, &str, &str, u64, bool); 10] = [
    ("send", "bw", "-c SRD", 8928, true),
    ("send", "lat", "-c SRD", 8, true),
    ("read", "bw", "-c SRD", 1 << 20, false),
    ("read", "lat", "-c SRD", 8, false),
    ("write", "bw", "-c SRD", 1 << 20, false),
    ("write", "lat", "-c SRD", 8, false),
    ("send", "bw", "-c UD", 2048, true),
    ("send", "lat", "-c UD", 8, true),
    ("send", "bw", "-c SRD -e", 4096, false),
    ("send", "lat", "-c SRD -e", 8, false),
];

pub fn add(suite: &mut Suite) {
    for (operation, kind, options, size, on_any_stack) in CASES {
        for stack in [Stack::Host, Stack::Debian13]
            .into_iter()
            .filter(|&stack| on_any_stack || stack == Stack::Debian13)
        {
            for progress in [CALLERS, THREAD] {
                let program = format!("ib_{operation}_{kind}");
                let name = format!(
                    "perftest::{program}{}{}",
                    options.replace("-c ", "_").replace(" -e", "_events"),
                    progress.suffix
                );
                let tier = Tier::quick_if(progress == CALLERS || stack == Stack::Debian13 && kind == "bw");
                suite.add(tier, stack, &name, move || {
                    let needed = match operation {
                        // EFA completes every request, and UD drops what finds no receive.
                        "send" => format!("-Q 1 -r {ITERATIONS}"),
                        // Before wide WQEs, libefa puts inline data over the remote address.
                        "write" => "-I 0".into(),
                        _ => String::new(),
                    };
                    let script = format!(
                        "{} softefa pair --report report.json -- \
                         {program} {options} -x 0 -F -s {size} -n {ITERATIONS} {needed}",
                        progress.script
                    );
                    let outcome = sandbox::run(stack, &script).succeeded();
                    assert_eq!(outcome.bytes("node1", "node0", &[operation]), size * ITERATIONS);
                });
            }
        }
    }
}
