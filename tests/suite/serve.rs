//! These cases test `serve`, its config file, and the commands that connect to it.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "serve",
        cases![
            the_config_reads_the_same_however_it_was_saved,
            a_mistake_in_the_config_gets_its_line_and_a_suggestion,
            an_instance_type_sets_the_cards,
            it_stops_cleanly_and_recovers_from_a_stale_socket,
            the_directorys_permissions_decide_who_joins,
            env_attaches_a_shell,
            docker_args_fails_docker_when_it_fails
        ],
    );
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

fn the_config_reads_the_same_however_it_was_saved() {
    for rewrite in
        ["cat", r"sed '1s/^/\xef\xbb\xbf/; s/$/\r/; s/p4d.24xlarge/P4D.24XLARGE/'", "iconv -t utf-16"]
    {
        let report = script(&format!("serve/saved_config.sh {rewrite}")).succeeded().report();
        assert_eq!(report["nodes"][0]["instance"], "p4d.24xlarge");
        let nodes: Vec<_> = report["cards"].as_array().unwrap().iter().map(|card| &card["node"]).collect();
        assert_eq!(nodes, ["gpu", "gpu", "gpu", "gpu", "plain", "plain"]);
    }
}

fn a_mistake_in_the_config_gets_its_line_and_a_suggestion() {
    for (edit, message) in [
        ("s/instance/instanse/", "line 3: unknown key `instanse`; did you mean `instance`?"),
        ("s/24xlarge/24large/", "line 3: unknown instance type `p4d.24large`; did you mean `p4d.24xlarge`?"),
        ("5s/node/nodes/", "line 5: unknown key `nodes`; did you mean `node`?"),
        (r"4,$d; s/\[\[node]]/[node]/", "two brackets"),
        ("s/plain/gpu/", "line 6: there is a node gpu already"),
        ("s/plain/a b/", "line 6: a node's name has"),
        ("s/= 2/= 33/", "line 7: a node has 1 to 32 cards"),
    ] {
        let write = format!("sed '{edit}' $SCRIPTS/serve/nodes.toml > softefa.toml");
        run(&format!("{write}; softefa serve --config softefa.toml")).exited(125).said(message);
    }
    run("softefa instances /dev/null").exited(125).said("the profile is empty");
    run("softefa serve --config /dev/zero").exited(125).said("larger than the limit");
}

fn an_instance_type_sets_the_cards() {
    let cards =
        |instance| run(&format!("softefa run --instance {instance} -- ibv_devinfo")).succeeded().stdout;
    assert_eq!(cards("p5.48xlarge").matches("0xEFA1").count(), 32);
    assert_eq!(cards("c5n.18xlarge").matches("0xEFA0").count(), 1);
    run("softefa run -- softefa run --instance c5n.18xlarge true").exited(125).said("is not a c5n.18xlarge");
}

fn it_stops_cleanly_and_recovers_from_a_stale_socket() {
    script("serve/stale_socket.sh")
        .succeeded()
        .said("start one with `softefa serve`")
        .said("another hub serves");
}

fn the_directorys_permissions_decide_who_joins() {
    script("serve/permissions.sh").succeeded().said("do not let you join").printed("rdmap79s0");
}

fn env_attaches_a_shell() {
    assert_eq!(script("serve/env.sh").succeeded().bytes("right", "left", &["send"]), 6400);
}

fn docker_args_fails_docker_when_it_fails() {
    for arguments in ["--fabric 'a b'", "--nod x"] {
        script(&format!("serve/docker_args.sh {arguments}"))
            .exited(125)
            .printed("--softefa-docker-args-failed");
    }
}
