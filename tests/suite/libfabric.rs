//! These cases run `fi_info` and `fi_pingpong`. On conda-forge's stack they are Debian 13's programs over
//! libfabric 2.6.

use crate::sandbox::{self, CALLERS, Progress, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

const ITERATIONS: u64 = 4;

pub fn add(suite: &mut Suite) {
    for stack in stack::ALL {
        suite.add(Tier::Quick, stack, "discovery", move || the_card_is_listed(stack));
        let endpoints: &[_] = match stack {
            Stack::Host => &["-e dgram", "-e rdm"],
            Stack::Debian13 | Stack::Docker => &["-e dgram", "-e rdm -f efa", "-e rdm -f efa-direct"],
            _ => &["-e dgram", "-e rdm -f efa-direct"],
        };
        for &endpoint in endpoints {
            for progress in [CALLERS, THREAD] {
                let name = format!(
                    "fi_pingpong::{}{}",
                    endpoint.replace("-e ", "").replace(" -f ", "_"),
                    progress.suffix
                );
                let tier = Tier::quick_if(progress == CALLERS || stack == Stack::Conda);
                suite.add(tier, stack, &name, move || every_size_crosses(stack, endpoint, progress));
            }
        }
    }
    suite.add(
        Tier::Quick,
        Stack::Conda,
        "fi_pingpong::rdm_efa_fails_in_libfabric",
        the_prefix_fault_is_libfabrics,
    );
}

fn libraries(stack: Stack) -> String {
    if stack == Stack::Conda {
        format!("export LD_LIBRARY_PATH={}/lib;", stack::conda_prefix())
    } else {
        String::new()
    }
}

fn the_card_is_listed(stack: Stack) {
    let script =
        "softefa run -- sh -c 'ibv_devinfo -v && fi_info -p efa -v && rdma link show' | tr -s ' \\t' ' '";
    let listed = [
        "hca_id: rdmap79s0",
        "vendor_part_id: 61346",
        "PORT_ACTIVE",
        "max_msg_sz: 0x22e0",
        "name: rdmap79s0-rdm",
        "name: rdmap79s0-dgrm",
        "driver: efa",
        "state ACTIVE",
    ];
    let mut outcome = sandbox::run(stack, &format!("{} {script}", libraries(stack))).succeeded();
    for text in listed {
        outcome = outcome.printed(text);
    }
}

/// Reads a size as the program prints it, such as `1.5k`, and rounds it down.
fn size(text: &str) -> Option<u64> {
    let (number, unit) = if let Some(number) = text.strip_suffix('k') {
        (number, 1 << 10)
    } else if let Some(number) = text.strip_suffix('m') {
        (number, 1 << 20)
    } else {
        (text, 1)
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits * unit / 10u64.pow(fraction.len().try_into().ok()?))
}

fn every_size_crosses(stack: Stack, endpoint: &str, progress: Progress) {
    let mut witnesses = String::new();
    if stack == Stack::Conda {
        let witness = sandbox::build(stack, "witness", "gcc -shared -fPIC direct_path_witness.c");
        witnesses = format!("LD_DEBUG=libs LD_PRELOAD=/mnt/built/{witness}");
    }
    let script = format!(
        "{} {} {witnesses} softefa pair --require-traffic --report report.json -- \
         fi_pingpong -p efa {endpoint} -c -S all -I {ITERATIONS}",
        progress.script,
        libraries(stack)
    );
    let outcome = sandbox::run(stack, &script).succeeded();
    let sizes: std::collections::BTreeSet<_> =
        outcome.stdout.lines().filter_map(|line| size(line.split(' ').next()?)).collect();
    let is_segmented = endpoint.ends_with("rdm") || endpoint.ends_with("efa");
    assert!(sizes.last() >= Some(if is_segmented { &(4 << 20) } else { &8192 }), "{}", outcome.stdout);

    // The receiver of a large message reads it from the sender.
    let each_way = sizes.iter().sum::<u64>() * ITERATIONS;
    for (from, to) in [("node0", "node1"), ("node1", "node0")] {
        let crossed = outcome.bytes(from, to, &["send", "write"]) + outcome.bytes(to, from, &["read"]);
        assert!(crossed >= each_way, "{crossed} of {each_way} bytes crossed from {from}");
    }
    if stack == Stack::Conda {
        let library = format!("{}/lib/libfabric.so.1", stack::conda_prefix());
        outcome.said(&format!("calling init: {library}")).said("the direct data path is on");
        sandbox::run(stack, &format!("{} fi_info --version", libraries(stack))).printed("libfabric: 2.6.");
    }
}

/// This failure is pinned so that a libfabric that mends it is noticed. `docs/testing.md` has the cause.
fn the_prefix_fault_is_libfabrics() {
    let script = format!(
        "{} FI_LOG_LEVEL=warn softefa pair -- fi_pingpong -p efa -e rdm -f efa -c -S 64",
        libraries(Stack::Conda)
    );
    assert_ne!(sandbox::run(Stack::Conda, &script).said("Error processing non-tagged RTM").status, 0);
}
