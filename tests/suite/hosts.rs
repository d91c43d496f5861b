//! These cases test that nodes look like hosts, and what other projects' test suites need of a run.

use std::process::Command;

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases, mpi, scenarios};

fn on_hosts(script: &str) -> Outcome {
    sandbox::run(Stack::Host, &format!("softefa run --nodes 2 -- $SCRIPTS/{script}"))
}

/// Open MPI 5 does not launch on another host over loopback.
pub const WITH_AN_INTERFACE: [&str; 3] = ["--cap-add", "ALL", "/mnt/scripts/hosts/with_an_interface.sh"];

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "hosts",
        cases![
            each_node_has_a_name_an_address_and_a_boot_id,
            ssh_gives_login_shells_and_passes_other_hosts_on,
            no_shm_sends_traffic_between_one_nodes_cards_through_them,
            pair_takes_any_server_and_client,
            the_pytest_fixture_gives_each_test_a_fabric,
            the_cargo_runner_gives_each_test_a_fabric,
            the_sanitizers_report_nothing,
            memcheck_reports_nothing,
            gdb_and_strace_see_nothing_amiss
        ],
    );
    for stack in stack::ALL {
        suite.add(Tier::quick_if(stack != Stack::Debian13), stack, "hosts::mpi_sees_two", move || {
            mpi_sees_two(stack)
        });
    }
}

fn mpi_sees_two(stack: Stack) {
    let program = sandbox::build(stack, "mpi_hosts", "OMPI_CC=gcc mpicc mpi_hosts.c");
    let script = format!(
        "SHELL=/bin/bash softefa run --nodes 2 --report report.json -- \
         mpirun --host node0:2,node1:2 --bind-to none {} {program} | sort",
        mpi::TWO_SIDED
    );
    let outcome = sandbox::run_with(stack, &WITH_AN_INTERFACE, &script).succeeded();
    assert_eq!(
        outcome.stdout,
        "0 on node0: 1 of 6\n1 on node0: 1 of 6\n2 on node1: 5 of 6\n3 on node1: 5 of 6\n"
    );
    assert!(outcome.bytes("node1", "node0", &["send"]) > 0);
}

const CHECKED: [&str; 2] =
    ["descriptors_have_the_kernels_names_and_all_go", "bytes_that_arrive_are_defined_whatever_was_sent"];

/// Runs scenarios under a tool, which must print nothing.
fn is_silent(tool: &str, program: &str) {
    for scenario in CHECKED {
        let outcome = sandbox::run(
            Stack::Host,
            &format!("softefa run --quiet --require-traffic -- {tool} {program} {scenario}"),
        );
        assert_eq!(outcome.succeeded().stderr, "");
    }
}

fn each_node_has_a_name_an_address_and_a_boot_id() {
    let outcome = on_hosts("hosts/names.sh");
    let expected = "node0 node0 node0 127.239.0.1 node0\nnode1 node1 node1 127.239.0.2 node1\nnode1\n\
        ('node1', [], ['127.239.0.2']) node1 ('node0', '7')\n3\n";
    assert_eq!(outcome.succeeded().stdout, expected);
    sandbox::run(Stack::Host, "softefa run -- hostname").succeeded().printed("localhost");
}

fn ssh_gives_login_shells_and_passes_other_hosts_on() {
    on_hosts("hosts/ssh.sh")
        .succeeded()
        .printed("node1\n")
        .printed("rdmap79s0")
        .printed("\nnode0\nstatus 7\nreal -p 1 elsewhere true");
}

fn no_shm_sends_traffic_between_one_nodes_cards_through_them() {
    let script = |option| {
        format!(
            "softefa pair --node a --node a --cards 2 {option} --report report.json \
            --server 'fi_pingpong -p efa -e rdm -d rdmap79s0-rdm' \
            --client 'fi_pingpong -p efa -e rdm -d rdmap80s0-rdm {{server}}'"
        )
    };
    let [shared, direct] =
        ["", "--no-shm"].map(|option| sandbox::run(Stack::Host, &script(option)).succeeded());
    assert_eq!(shared.bytes("a", "a", &["send"]), 0);
    assert!(
        direct.report()["cards"]
            .as_array()
            .unwrap()
            .iter()
            .all(|card| card["counters"]["recv_bytes"].as_u64() > Some(100_000))
    );
}

fn pair_takes_any_server_and_client() {
    let script = "softefa pair --stop-server --server 'exec python3 -m http.server -b 127.0.0.7 8000' \
        --client 'exec bash -c \"echo > /dev/tcp/{server}/8000 \
        && echo reached {server} from $SOFTEFA_NODE\"'";
    sandbox::run(Stack::Host, script).succeeded().printed("reached 127.0.0.7 from node1");
    sandbox::run(Stack::Host, "softefa pair --server true").exited(125).said("--client");
}

fn the_pytest_fixture_gives_each_test_a_fabric() {
    sandbox::run(Stack::Host, "python3 -m pytest -q -p no:cacheprovider /mnt/examples/pytest")
        .succeeded()
        .printed("2 passed");
}

fn the_cargo_runner_gives_each_test_a_fabric() {
    let toolchain =
        String::from_utf8(Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout)
            .unwrap();
    let script = "cp -r /mnt/examples/cargo .; cd cargo; PATH=/rust/bin:$PATH cargo test --offline";
    let outcome =
        sandbox::run_with(Stack::Host, &["--ro-bind", toolchain.trim(), "/rust"], script).succeeded();
    assert_eq!(outcome.stdout.matches("1 passed").count(), 2);
}

fn the_sanitizers_report_nothing() {
    let compile = format!(
        "gcc -fsanitize=address -DRDMA_CORE={} scenarios/{{main,endpoint,tools}}.c -libverbs -lefa",
        Stack::Host.rdma_core()
    );
    let program = sandbox::build(Stack::Host, "asan", &compile);
    is_silent("", &program);
    is_silent("env ASAN_OPTIONS=detect_leaks=1", &program);
    is_silent("", &sandbox::build(Stack::Host, "lsan", &compile.replace("address", "leak")));
}

fn memcheck_reports_nothing() {
    let program = scenarios::program(Stack::Host);
    is_silent("valgrind --error-exitcode=9 --log-file=/dev/null", &program);
    // libibverbs has "possibly lost" blocks of its own.
    for scenario in CHECKED {
        let script = format!(
            "softefa run --quiet -- valgrind -q --leak-check=full --num-callers=30 {program} {scenario}"
        );
        let report = sandbox::run(Stack::Host, &script).succeeded().said("possibly lost").stderr;
        assert!(
            report.split("== \n").all(|record| record.is_empty()
                || record.contains("possibly lost") && !record.contains("softefa_verbs")),
            "{report}"
        );
    }
}

fn gdb_and_strace_see_nothing_amiss() {
    let program = scenarios::program(Stack::Host);
    is_silent("strace -f -o /dev/null", &program);
    is_silent("gdb -q -batch -return-child-result -ex run --args", &program);
}
