//! Stock programs under fault rules, and the commands and files that set the rules.
//!
//! The scenarios in `faults.c` cover what each rule does to a verb.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, mpi, scenarios};

const WEATHERS: [(&str, &str); 2] = [("chaos", "--chaos"), ("storm", "--fault loss=10%,reorder=50%")];
const EC2: &str = r#"cat > ec2.toml <<'END'
faults = ["timeout=100ms"]

[[security_group]]
name = "efa"
allow = ["efa"]

[[security_group]]
name = "default"
END
node() { printf '[[node]]\nname = "%s"\nsecurity_group = "%s"\nzone = "%s"\n' "$@" >> ec2.toml; }"#;
const SEND: &str = "ib_send_bw -c SRD -x 0 -F -s 4096 -n 500";

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Debian13, script)
}

fn retransmitted(outcome: &Outcome) -> u64 {
    outcome.report()["cards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|card| card["counters"]["retrans_pkts"].as_u64().unwrap())
        .sum()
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

pub fn add_stock_programs(suite: &mut Suite) {
    suite.add(
        Tier::Quick,
        Stack::Debian13,
        "faults::libfabric_needs_to_be_asked_for_order",
        reordered_messages_meet_the_wrong_receives,
    );
    for ((weather, rules), seed) in
        WEATHERS.into_iter().flat_map(|weather| [1, 2, 3].map(|seed| (weather, seed)))
    {
        let tier = Tier::quick_if(seed == 1);
        suite.add(tier, Stack::Debian13, &format!("faults::fi_pingpong::{weather}::{seed}"), move || {
            let script = format!("softefa pair {rules} --seed {seed} --report report.json -- fi_pingpong -p efa -e rdm -f efa -c -I 50");
            assert!(retransmitted(&run(&script).succeeded()) > 0);
        });
        for (route, options) in [("libfabric", mpi::LIBFABRIC), ("ucx", mpi::UCX)] {
            let tier = Tier::quick_if(seed == 1 && (weather == "chaos") == (route == "ucx"));
            suite.add(tier, Stack::Conda, &format!("faults::mpi::{route}::{weather}::{seed}"), move || {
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

crate::cases! {
    "faults",

    fn a_program_that_assumes_order_fails_under_reorder_on_every_run() {
        let program = sandbox::build(Stack::Debian13, "assumes_order", "gcc -DRDMA_CORE=56 assumes_order.c scenarios/endpoint.c -libverbs -lefa");
        for (bug, _) in ["messages", "last-byte"].into_iter().flat_map(|bug| (0..10).map(move |run| (bug, run))) {
            run(&format!("softefa run --require-traffic -- {program} {bug}")).succeeded();
            run(&format!("softefa run --fault reorder=50% -- {program} {bug}")).exited(1).said("assumes_order.c").said("softefa: --seed ");
        }
    }

    fn a_seed_repeats_the_losses() {
        let losses = |seed| {
            let script = format!("softefa pair --fault loss=10% --seed {seed} --report report.json -- ib_write_bw -c SRD -x 0 -F -n 500");
            retransmitted(&run(&script).succeeded())
        };
        assert_eq!(losses(1), losses(1));
        assert_ne!(losses(1), losses(2));
    }

    fn a_security_group_without_a_rule_to_itself_blocks_efa_and_not_tcp() {
        let script = |group| format!("{EC2}; node node0 {group} a; node node1 {group} a; softefa pair --config ec2.toml --report report.json -- {SEND}");
        assert_eq!(run(&script("efa")).succeeded().bytes("node1", "node0", &["send"]), 4096 * 500);
        assert_ne!(run(&script("default")).printed("remote address").said("vendor_err 15: the destination has never answered").status, 0);
        run(&script("efo")).exited(125).said("line 11: unknown security group `efo`; did you mean `efa`?");
    }

    fn an_address_in_another_zone_cannot_be_inserted() {
        let script = format!(
            "{EC2}; node node0 efa us-east-1a; node node1 efa us-east-1b
             softefa pair --config ec2.toml -- fi_pingpong -p efa -e rdm -f efa"
        );
        assert_ne!(run(&script).said("create_ah was refused with EINVAL").said("number of addresses inserted = 0").status, 0);
    }

    fn one_dead_card_leaves_the_others_working() {
        let script = |device| format!("softefa pair --cards 2 --fault block,node=node0,card=1 --fault timeout=100ms -- {SEND} -d {device}");
        run(&script("rdmap79s0")).succeeded().said("the rule `block,node=node0,card=1` never matched");
        run(&script("rdmap80s0")).said("vendor_err 15");
    }

    fn libfabric_fails_under_the_locked_memory_limit() {
        let script = "ulimit -l 64; softefa pair --timeout 60 --fault memlock -- fi_pingpong -p efa -e rdm -f efa";
        assert_ne!(run(script).said("Cannot allocate memory").status, 0);
    }

    fn rules_are_listed_and_those_of_a_run_end_with_it() {
        let script = "softefa serve & softefa status --wait 60 >&2
            softefa fault add delay=1ms loss=1% --seed 7; softefa fault clear 1
            softefa run --fabric softefa-fabric --fault block -- sh -c 'softefa fault list; kill -9 $PPID' || true
            softefa fault list --json > report.json; softefa fault clear 9";
        let outcome = run(script).exited(125).printed("1\n2\n2  loss=1%  matches 0  seed 7\n3  block  matches 0\n").said("there is no rule 9");
        assert_eq!(outcome.report(), serde_json::json!([{ "id": 2, "rule": "loss=1%", "seed": 7, "matches": 0 }]));
        run("softefa run --fault loss=5 true").exited(125).said("write it as in loss=5%");
    }

    fn promised_blocks_arrive_intact() {
        let program = scenarios::program(Stack::Debian13);
        run(&format!("softefa run --instance p5en.48xlarge --cards 1 -- {program} large_transfers_stay_intact_under_heavy_faults")).succeeded();
    }

    fn a_guest_meets_the_same_rules() {
        let script = "softefa pair --vm --instance p5.4xlarge --check --chaos --report report.json -- fi_pingpong -p efa -e rdm -f efa -c -I 50";
        assert!(retransmitted(&run(script).succeeded()) > 0);
        let script = "softefa vm --fault admin=alloc_pd,fail,stall=300ms -- sh -c 'ibv_ud_pingpong -g 0; dmesg | grep ALLOC_PD'";
        run(script).succeeded().printed("ALLOC_PD (opcode 14) err -12");
    }
}
