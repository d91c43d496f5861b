//! Containers on a real engine, with no root, capability or writable root.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier};

/// `start NAME NODE IMAGE COMMAND...` runs a container as its own user; `$ID` makes names unique.
const PRELUDE: &str = r#"ID=softefa-test-$$; uid=1000
    trap 'docker ps -aq --filter label=$ID | xargs -r docker rm -f >/dev/null; docker network rm $ID >/dev/null; kill $hub' EXIT
    docker network create --internal $ID >/dev/null
    (umask 077; exec softefa serve --fabric fab) & hub=$!
    start() {
        docker run -d --label $ID --name $ID-$1 --network $ID --network-alias $1 --user $((++uid)):$uid --read-only --cap-drop ALL \
            --security-opt no-new-privileges $(softefa docker-args --fabric fab --node $2) softefa-test-$3 "${@:4}" >/dev/null
    }
    listening() { until docker exec $ID-$1 grep -qs ' 0A .* [1-9][0-9]\{3\}  *0 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done; }
    finish() { status=$(docker wait $ID-$1); docker logs $ID-$1; return $status; }"#;

fn run(script: &str) -> Outcome {
    sandbox::run_beside_docker(&format!(
        "{PRELUDE}\n{script}\nsoftefa status --fabric fab --json > report.json"
    ))
}

pub fn add(suite: &mut Suite) {
    for (tier, [server, client], operation, program) in [
        (Tier::Quick, ["debian13"; 2], "send", "fi_pingpong -p efa -e rdm -c"),
        (Tier::Quick, ["debian13"; 2], "read", "ib_read_bw -c SRD -x 0 -F -n 100"),
        (Tier::Quick, ["debian13"; 2], "write", "ib_write_bw -c SRD -x 0 -F -n 100"),
        (Tier::Quick, ["debian12", "debian13"], "send", "fi_pingpong -p efa -e dgram -S 4096 -I 100 -c"),
    ] {
        suite.add(tier, Stack::Docker, &format!("{client}_to_{server}::{operation}"), move || {
            let script = format!(
                "start a node0 {server} {program}; listening a; start b node1 {client} {program} a; finish b; finish a
                 [ $(stat -c %a fab) = 700 ]"
            );
            assert!(run(&script).succeeded().bytes("node1", "node0", &[operation]) > 50_000);
        });
    }
    suite.add(Tier::Quick, Stack::Conda, "the_workflow_example_passes_actionlint", || {
        sandbox::run(Stack::Conda, "actionlint /mnt/examples/github-actions/efa.yml").succeeded();
    });
    let mut case = |name, case: fn()| suite.add(Tier::Quick, Stack::Docker, name, case);
    case("a_killed_containers_peer_gets_an_error_and_its_replacement_joins", || {
        let script = r#"program='ib_read_bw -c SRD -x 0 -F'
            start a node0 debian13 $program --run_infinitely; listening a; start b node1 debian13 $program --run_infinitely a
            until softefa status --fabric fab | grep -q reads; do sleep 0.1; done
            softefa status --fabric fab; docker kill $ID-a; finish b || echo the peer failed
            start c node0 debian13 $program; listening c; start d node1 debian13 $program c; finish d; finish c"#;
        let outcome =
            run(script).succeeded().printed("ib_read_bw  uid 1002  1 queue pair").printed("the peer failed");
        assert!([8, 9].contains(&outcome.report()["cards"][1]["errors"][0]["vendor_err"].as_u64().unwrap()));
    });
    case("exec_sees_the_cards_and_a_container_without_its_hub_says_so", || {
        let script = "start a node0 debian13 sleep 600; docker exec $ID-a env -i /usr/bin/ibv_devinfo
            kill $hub; wait $hub; docker exec $ID-a ibv_devinfo && exit 1
            docker run --rm $(softefa docker-args --fabric fab) softefa-test-debian13 true && exit 1
            softefa serve --fabric fab & hub=$!
            softefa status --fabric fab --wait 60; docker exec $ID-a ibv_devices";
        run(script)
            .succeeded()
            .printed("PORT_ACTIVE")
            .said("this process has no EFA card")
            .said("softefa-docker-args-failed");
    });
    case("user_namespaces_talk", || {
        // The sandbox forbids them, so this makes its own network.
        let script = "softefa pair --report report.json -- unshare -U ib_send_bw -c SRD -x 0 -F -s 64 -n 100";
        let script = format!(
            "$([ $UID = 0 ] || echo unshare -c --keep-caps) unshare -n sh -ec 'ip link set lo up; {script}'"
        );
        assert_eq!(sandbox::run_beside_docker(&script).succeeded().bytes("node1", "node0", &["send"]), 6400);
    });
    case("podman_takes_the_cdi_device", || {
        // Podman reads specs only from the system's directories, so it gets a private /run.
        let script = r#"softefa cdi --fabric fab > efa.json
            $([ $UID = 0 ] || echo sudo) unshare --mount sh -ec '
                mount -t tmpfs tmpfs /run; mkdir /run/cdi; cp efa.json /run/cdi
                podman --root /run/podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none run --rm \
                    --ulimit nofile=1024 --ulimit nproc=1024 --network none --user 1234 --cap-drop all --device softefa.dev/efa=node1 \
                    --rootfs "$0:O" cat /sys/class/infiniband/rdmap79s0/ports/1/gids/0' "$STACKS/debian12""#;
        run(script).succeeded().printed(":0001\n");
    });
    case("the_compose_example", || {
        let script = r#"export COMPOSE_PROJECT_NAME=softefa-test-$$ IMAGE=softefa-test-debian13; export HUB_IMAGE=$COMPOSE_PROJECT_NAME
            if docker compose version; then compose='docker compose'; else compose=docker-compose; fi
            docker build -q -t $HUB_IMAGE --build-arg BASE=softefa-test-debian13 -f "$SOURCE/packaging/Dockerfile" "$STAGE/bin"
            report=$PWD/report.json; cd "$SOURCE/examples/compose"; compose+=' -f compose.yaml'
            trap '$compose down -v; docker rmi $HUB_IMAGE' EXIT
            $compose run -T --rm client; $compose exec -T hub softefa status --json > "$report""#;
        assert!(sandbox::run_beside_docker(script).succeeded().bytes("node1", "node0", &["send"]) > 50_000);
    });
    case("the_mpi_example", || {
        sandbox::run_beside_docker(r#"BASE=softefa-test-debian13 "$SOURCE/examples/mpi/run.sh""#)
            .succeeded()
            .printed("rank 3 on node1: the sum is 6")
            .printed("node0 -> node1: ")
            .printed("node1 -> node0: ");
    });
}
