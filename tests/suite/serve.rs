//! `serve`, its config file, and the commands that visit it.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;

const CONFIG: &str = r#"[[node]]
name = "gpu"
instance = "p4d.24xlarge"

[[node]]
name = "plain"
cards = 2
"#;

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, &format!("cat > softefa.toml <<'END'\n{CONFIG}END\n{script}"))
}

crate::cases! {
    "serve",

    fn the_config_reads_the_same_however_it_was_saved() {
        for rewrite in ["cat", r"sed '1s/^/\xef\xbb\xbf/; s/$/\r/; s/p4d.24xlarge/P4D.24XLARGE/'", "iconv -t utf-16"] {
            let script = format!("{rewrite} softefa.toml > saved; softefa serve --config saved & softefa status --wait 60 --json > report.json");
            let report = run(&script).succeeded().report();
            assert_eq!(report["nodes"][0]["instance"], "p4d.24xlarge");
            let nodes: Vec<_> = report["cards"].as_array().unwrap().iter().map(|card| &card["node"]).collect();
            assert_eq!(nodes, ["gpu", "gpu", "gpu", "gpu", "plain", "plain"]);
        }
    }

    fn a_mistake_in_the_config_gets_its_line_and_a_suggestion() {
        for (edit, message) in [
            ("s/instance/instanse/", "line 3: unknown key `instanse`; did you mean `instance`?"),
            ("s/24xlarge/24xl/", "line 3: unknown instance type `p4d.24xl`; did you mean `p4d.24xlarge`?"),
            ("5s/node/nodes/", "line 5: unknown key `nodes`; did you mean `node`?"),
            (r"4,$d; s/\[\[node]]/[node]/", "two brackets"),
            ("s/plain/gpu/", "line 6: there is a node gpu already"),
            ("s/plain/a b/", "line 6: a node's name has"),
            ("s/= 2/= 33/", "line 7: a node has 1 to 32 cards"),
        ] {
            run(&format!("sed -i '{edit}' softefa.toml; softefa serve --config softefa.toml")).exited(125).said(message);
        }
        run("softefa instances /dev/null").exited(125).said("the profile is empty");
        run("softefa serve --config /dev/zero").exited(125).said("larger than the limit");
    }

    fn an_instance_type_sets_the_cards() {
        let cards = |instance| run(&format!("softefa run --instance {instance} -- ibv_devinfo")).succeeded().stdout;
        assert_eq!(cards("p5.48xlarge").matches("0xEFA1").count(), 32);
        assert_eq!(cards("c5n.18xlarge").matches("0xEFA0").count(), 1);
        run("softefa run -- softefa run --instance c5n.18xlarge true").exited(125).said("is not a c5n.18xlarge");
    }

    fn it_stops_cleanly_and_recovers_from_a_stale_socket() {
        run("softefa status && exit 1
             softefa serve & softefa status --wait 60; softefa serve && exit 1
             kill -9 $!; wait $! || true; softefa status && exit 1
             softefa serve & softefa status --wait 60; kill $!; wait $!; [ -z \"$(ls softefa-fabric)\" ]")
            .succeeded()
            .said("start one with `softefa serve`")
            .said("another hub serves");
    }

    fn the_directorys_permissions_decide_who_joins() {
        run("softefa serve --fabric fab & softefa status --fabric fab --wait 60; chmod 0 fab
             softefa status --fabric fab && exit 1
             chmod 100 fab; softefa run --fabric fab -- ibv_devices; chmod 700 fab")
            .succeeded()
            .said("do not let you join")
            .printed("rdmap79s0");
    }

    fn env_attaches_a_shell() {
        let script = r#"softefa serve & program='ib_send_bw -c SRD -x 0 -F -s 64 -n 100'
            (eval "$(softefa env --node left)"; $program) &
            until ss -Htl | grep -q .; do sleep 0.1; done
            eval "$(softefa env --node right)"; $program 127.0.0.1; wait $!; softefa status --json > report.json"#;
        assert_eq!(run(script).succeeded().bytes("right", "left", &["send"]), 6400);
    }

    fn docker_args_fails_docker_when_it_fails() {
        for arguments in ["--fabric 'a b'", "--nod x"] {
            run(&format!("softefa serve --fabric 'a b' & softefa docker-args {arguments}")).exited(125).printed("--softefa-docker-args-failed");
        }
    }
}
