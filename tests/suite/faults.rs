//! These cases run stock programs under fault rules, and test the commands and files that set the rules.
//!
//! The scenarios in `faults.c` cover what each rule does to a verb.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, mpi, scenarios};

const CONDITIONS: [(&str, &str); 2] = [("chaos", "--chaos"), ("storm", "--fault loss=10%,reorder=50%")];
const PING_PONG: &str = "fi_pingpong -p efa -e rdm -f efa";
const SEND: &str = "ib_send_bw -c SRD -x 0 -F -s 4096 -n 500";

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Debian13, script)
}

fn retransmitted(outcome: &Outcome) -> u64 {
    outcome.total("retrans_pkts")
}

/// Without FI_ORDER_SAS a program gets the efa-direct fabric, which keeps no order.
fn reordered_messages_meet_the_wrong_receives() {
    let program = sandbox::build(Stack::Debian13, "truncated", "gcc truncated.c -lfabric");
    let run = |rules, hint| {
        sandbox::run(
            Stack::Debian13,
            &format!("softefa run --no-shm --require-traffic {rules} -- {program} {hint}"),
        )
    };
    run("", "").succeeded();
    run("--fault reorder=50%", "ordered").succeeded();
    run("--fault reorder=50%", "").exited(1).printed("Message too long");
}

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "faults",
        cases![
            a_program_that_assumes_order_fails_under_reorder_on_every_run,
            a_seed_repeats_the_losses,
            a_security_group_without_a_rule_to_itself_blocks_efa_and_not_tcp,
            an_address_in_another_zone_cannot_be_inserted,
            one_dead_card_leaves_the_others_working,
            a_finding_names_the_rule_that_struck,
            a_time_out_is_no_match_of_its_rule,
            rules_are_added_all_or_none,
            libfabric_fails_under_the_locked_memory_limit,
            rules_are_listed_and_those_of_a_run_end_with_it,
            promised_blocks_arrive_intact
        ],
    );
    suite.add_all(Tier::Full, Stack::Host, "faults", cases![a_guest_meets_the_same_rules]);
    suite.add(
        Tier::Quick,
        Stack::Debian13,
        "faults::libfabric_needs_to_be_asked_for_order",
        reordered_messages_meet_the_wrong_receives,
    );
    for ((condition, rules), seed) in
        CONDITIONS.into_iter().flat_map(|condition| [1, 2, 3].map(|seed| (condition, seed)))
    {
        let tier = Tier::quick_if(seed == 1);
        suite.add(tier, Stack::Debian13, &format!("faults::fi_pingpong::{condition}::{seed}"), move || {
            let script =
                format!("softefa pair {rules} --seed {seed} --report report.json -- {PING_PONG} -c -I 50");
            assert!(retransmitted(&run(&script).succeeded()) > 0);
        });
        for (route, options) in [("libfabric", mpi::LIBFABRIC), ("ucx", mpi::UCX)] {
            let tier = Tier::quick_if(seed == 1 && (condition == "chaos") == (route == "ucx"));
            suite.add(tier, Stack::Conda, &format!("faults::mpi::{route}::{condition}::{seed}"), move || {
                let outcome = mpi::each_phase_crosses(
                    Stack::Conda,
                    &format!("{rules} --seed {seed}"),
                    options,
                    &mpi::PHASES,
                    sandbox::CALLERS,
                );
                assert!(retransmitted(&outcome) > 0);
            });
        }
    }
}

fn a_program_that_assumes_order_fails_under_reorder_on_every_run() {
    let program = sandbox::build(
        Stack::Debian13,
        "assumes_order",
        "gcc -DRDMA_CORE=56 assumes_order.c scenarios/endpoint.c -libverbs -lefa",
    );
    for bug in ["messages", "last-byte"] {
        for _ in 0..10 {
            run(&format!("softefa run --require-traffic -- {program} {bug}")).succeeded();
            run(&format!("softefa run --fault reorder=50% -- {program} {bug}"))
                .exited(1)
                .said("assumes_order.c")
                .said("softefa: --seed ");
        }
    }
}

fn a_seed_repeats_the_losses() {
    let losses = |seed| {
        let program = "ib_write_bw -c SRD -x 0 -F -n 500";
        let script = format!("softefa pair --fault loss=10% --seed {seed} --report report.json -- {program}");
        retransmitted(&run(&script).succeeded())
    };
    assert_eq!(losses(1), losses(1));
    assert_ne!(losses(1), losses(2));
}

fn a_security_group_without_a_rule_to_itself_blocks_efa_and_not_tcp() {
    let script = |group| format!("$SCRIPTS/faults/ec2.sh {group} a a --report report.json -- {SEND}");
    assert_eq!(run(&script("efa")).succeeded().bytes("node1", "node0", &["send"]), 4096 * 500);
    assert_ne!(
        run(&script("default"))
            .printed("remote address")
            .said("vendor_err 15: the destination has never sent an ACK")
            .said("node1 is in the security group `default` and node0 is in the security group `default`")
            .status,
        0
    );
    run(&script("efo")).exited(125).said("line 11: unknown security group `efo`; did you mean `efa`?");
}

fn an_address_in_another_zone_cannot_be_inserted() {
    let script = format!("$SCRIPTS/faults/ec2.sh efa us-east-1a us-east-1b -- {PING_PONG}");
    assert_ne!(
        run(&script)
            .said("create_ah was refused with EINVAL")
            .said("number of addresses inserted = 0")
            .status,
        0
    );
}

fn one_dead_card_leaves_the_others_working() {
    let rules = "--fault block,node=node0,card=1 --fault timeout=100ms";
    let script = |device| format!("softefa pair --cards 2 {rules} -- {SEND} -d {device}");
    run(&script("rdmap79s0")).succeeded().said("the rule `block,node=node0,card=1` never matched");
    run(&script("rdmap80s0")).said("vendor_err 15");
}

fn a_finding_names_the_rule_that_struck() {
    let others = "--fault block,node=node0,after=1h --fault block,op=read --fault timeout=100ms";
    run(&format!("softefa pair --fault block,node=node1,after=20 {others} -- {SEND}"))
        .said("the rule `block,node=node1,after=20` drops packets");
}

fn a_time_out_is_no_match_of_its_rule() {
    let rule = "kill,nth=99999999,timeout=60s";
    run(&format!("softefa pair --fault loss=2% --fault {rule} -- {SEND}"))
        .succeeded()
        .said(&format!("the rule `{rule}` never matched"));
}

fn rules_are_added_all_or_none() {
    let outcome = run("softefa run -- bash -c '! softefa fault add delay={1..300}us && softefa fault list'");
    assert_eq!(outcome.succeeded().stdout, "");
}

fn libfabric_fails_under_the_locked_memory_limit() {
    let script =
        "ulimit -l 64; softefa pair --timeout 60 --fault memlock -- fi_pingpong -p efa -e rdm -f efa";
    assert_ne!(run(script).said("Cannot allocate memory").status, 0);
}

fn rules_are_listed_and_those_of_a_run_end_with_it() {
    let outcome = run("$SCRIPTS/faults/rules.sh")
        .exited(125)
        .printed("1\n2\n2  loss=1%  matches 0  seed 7\n3  block  matches 0\n")
        .said("there is no rule 9");
    assert_eq!(
        outcome.report(),
        serde_json::json!([{ "id": 2, "rule": "loss=1%", "seed": 7, "matches": 0 }])
    );
    run("softefa run --fault loss=5 true").exited(125).said("write it as in loss=5%");
}

fn promised_blocks_arrive_intact() {
    let program = scenarios::program(Stack::Debian13);
    let scenario = "large_transfers_stay_intact_under_heavy_faults";
    run(&format!("softefa run --instance p5en.48xlarge --cards 1 -- {program} {scenario}")).succeeded();
}

fn a_guest_meets_the_same_rules() {
    let script = "softefa pair --vm --instance p5.4xlarge --check --chaos --report report.json -- \
        fi_pingpong -p efa -e rdm -f efa -c -I 50";
    assert!(retransmitted(&run(script).succeeded()) > 0);
    let script = "softefa vm --fault admin=alloc_pd,fail,stall=300ms -- \
        sh -c 'ibv_ud_pingpong -g 0; dmesg | grep ALLOC_PD'";
    run(script).succeeded().printed("ALLOC_PD (opcode 14) err -12");
}
