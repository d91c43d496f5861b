//! These cases run the arm64 build of a release in emulated guests, on Debian's arm64 packages.
//!
//! A guest is the only place with a real arm64 kernel, so the shim is tested inside one too.

use crate::sandbox::{self, Outcome};
use crate::scenarios::Property;
use crate::stack::Stack;
use crate::{Suite, Tier, cases, install, pyverbs, scenarios};

/// The x86-64 package finds the guest's softefa by itself.
const SOFTEFA: &str = "/mnt/x86_64/bin/softefa";
const PING_PONG: &str = "fi_pingpong -p efa -e rdm -c";

/// These make many thousands of objects, which takes minutes under emulation.
const TOO_SLOW: [&str; 2] =
    ["limits_hold_across_processes_and_return_at_death", "opening_and_closing_leaks_nothing"];

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
enum Through {
    Kernel,
    Shim,
}

pub fn add(suite: &mut Suite) {
    for through in [Through::Kernel, Through::Shim] {
        let name = |case| format!("arm64::{}::{case}", format!("{through:?}").to_lowercase());
        for (case, kernel, page) in [("verbs", "latest", 4096), ("verbs_on_16k_pages", "latest-16k", 16384)] {
            suite.add(Tier::Full, Stack::Host, &name(case), move || verbs(through, kernel, page));
        }
        suite.add(Tier::Full, Stack::Host, &name("pyverbs"), move || python_suite(through));
    }
    let cases: &[(_, fn())] = cases![
        fi_pingpong_between_guests,
        the_shim_is_as_transparent_and_explains_as_much,
        it_runs_on_glibc_2_17_with_its_gpus,
    ];
    suite.add_all(Tier::Full, Stack::Host, "arm64", cases);
    suite.add_all(Tier::Full, Stack::Debian13, "arm64", cases![hosts_of_both_kinds_share_a_fabric]);
}

/// Runs a line of bash, in which `vm` boots an arm64 guest.
fn run(line: &str) -> Outcome {
    install::make_release();
    sandbox::run(Stack::Host, &format!("vm() {{ {SOFTEFA} vm --arch arm64 --share /mnt \"$@\"; }}; {line}"))
}

fn build(name: &str, arguments: &str) -> String {
    let compile =
        format!("$SCRIPTS/arm64/gcc.sh -DRDMA_CORE=56 {arguments} -libverbs -lefa -lrdmacm -pthread");
    format!("/mnt/built/{}", sandbox::build(Stack::Host, &format!("{name}-arm64"), &compile))
}

fn verbs(through: Through, kernel: &str, page: u32) {
    let program = build(&format!("scenarios-{page}"), &format!("-DPAGE_BYTES={page} scenarios/*.c"));
    let scenarios =
        scenarios::all().into_iter().filter(|it| it.rdma_core <= 56 && !TOO_SLOW.contains(&it.name));
    let scenarios = scenarios.filter(|it| through == Through::Shim || !it.has(Property::NoGuest));
    let names = scenarios.map(|it| it.name).collect::<Vec<_>>().join(" ");
    let (options, script) = match through {
        Through::Kernel => ("--require-traffic --append module_blacklist=rdma_ucm", "guest/scenarios.sh"),
        Through::Shim => ("", "arm64/through_the_shim.sh"),
    };
    let command = format!("sh -c 'getconf PAGESIZE; exec \"$@\"' - $SCRIPTS/{script} {program} {names}");
    let outcome = run(&format!("vm --kernel {kernel} {options} -- {command}")).succeeded();
    outcome.printed(&format!("{page}\n")).said("node0 -> node0");
}

fn python_suite(through: Through) {
    let pinned = pyverbs::pinned(56).unwrap();
    let command = match through {
        Through::Kernel => "--require-traffic -- python3 list_passes.py --dev efa_0",
        Through::Shim => {
            "-- $SCRIPTS/arm64/softefa.sh run --require-traffic -- python3 list_passes.py --dev rdmap79s0"
        }
    };
    let outcome = run(&format!(
        "cp -r $SOFTEFA_CACHE/arm64-debian13.*/usr/share/doc/rdma-core/tests /mnt/programs/list_passes.py .
        gunzip -r tests; ONLY='{}' vm {command}",
        Vec::from_iter(pinned.clone()).join(" ")
    ));
    assert_eq!(pyverbs::listed_in(&outcome.succeeded().stdout), pinned);
}

fn fi_pingpong_between_guests() {
    let outcome =
        run(&format!("{SOFTEFA} pair --vm --arch arm64 --check --report report.json -- {PING_PONG}"));
    assert!(outcome.succeeded().bytes("node1", "node0", &["send"]) > 50_000);
}

/// The guest is the arm64 host. Its client runs through the shim, under a hub of its own. Both
/// hosts need the same libfabric.
fn hosts_of_both_kinds_share_a_fabric() {
    install::make_release();
    let outcome = sandbox::script(Stack::Debian13, &format!("arm64/two_hosts.sh {PING_PONG}")).succeeded();
    assert!(outcome.bytes("arm64", "x86", &["send"]) > 50_000);
}

fn the_shim_is_as_transparent_and_explains_as_much() {
    let threads =
        build("transparency", "transparency/{threads,process}.c scenarios/{main,endpoint}.c -rdynamic");
    let bugs = build("bugs", "bugs.c scenarios/endpoint.c");
    let scenarios = "a_thread_is_cancelled_through_the_shims_frames a_thread_may_block_every_signal \
        a_coroutine_may_have_a_small_stack the_process_ends_with_its_last_thread";
    let outcome = run(&format!(
        "vm -- sh -ec '\"$0\"/through_the_shim.sh {threads} {scenarios}
        \"$0\"/softefa.sh pair --check --chaos --require-traffic -- {PING_PONG}
        \"$0\"/softefa.sh run -q --require-traffic -- softefa conformance record /tmp/card.json
        \"$0\"/softefa.sh run --check -- {bugs} unmapped_memory || echo $?' $SCRIPTS/arm64"
    ));
    outcome
        .succeeded()
        .printed("125\n")
        .said("called in use_the_card")
        .said("registered in unmapped_memory (bugs.c:");
}

fn it_runs_on_glibc_2_17_with_its_gpus() {
    let probe = install::build_for_old_glibc("aarch64", "old-libc", "old_libc.c -ldl");
    run(&format!(
        "mkdir -p root/{{lib,lib64}}; cp -a $SOFTEFA_CACHE/../glibc/aarch64-*/sysroot/lib64/*.so* root/lib64
        cp root/lib64/ld-* root/lib -a
        vm --root root -- /mnt/aarch64/bin/softefa run --gpus --instance p5.4xlarge -- {probe}"
    ))
    .succeeded()
    .printed("glibc 2.17");
}
