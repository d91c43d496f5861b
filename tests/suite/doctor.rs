//! These cases test `softefa doctor`, and the ways of linking that it speaks of.

use crate::hosts::WITH_AN_INTERFACE;
use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "doctor",
        cases![
            a_good_machine_and_program_pass,
            a_program_that_the_shim_cannot_enter_is_named,
            a_missing_provider_is_named,
            an_open_mpi_that_excludes_ofi_is_named,
            a_real_card_is_named,
            a_constructor_opens_and_closes_a_card,
            static_and_late_loaded_libraries_work,
            only_what_the_program_uses_is_spoken_of,
            a_provider_list_without_efa_is_named,
            a_missing_symbol_version_names_its_release,
            each_feature_that_a_library_is_too_old_for_is_named
        ],
    );
    suite.add_all(Tier::Quick, Stack::Debian13, "doctor", cases![open_mpi_5_without_an_interface_is_named]);
    for (tier, stack, name, prefix) in
        [(Tier::Quick, Stack::Mpich, "MPICH", "MPIR_CVAR"), (Tier::Full, Stack::Mvapich, "MVAPICH", "MVP")]
    {
        suite.add(tier, stack, "doctor::its_advice_leads_to_the_cards", move || {
            advice_leads_to_the_cards(stack, name, prefix)
        });
    }
    suite.add_all(Tier::Full, Stack::Go, "doctor", cases![go_programs_are_told_what_they_cannot_see]);
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, &format!("echo 'int main(void) {{ return 0; }}' > main.c\n{script}"))
}

fn a_good_machine_and_program_pass() {
    run("softefa doctor -- fi_info -p efa")
        .succeeded()
        .printed("the shim can enter /usr/bin/fi_info")
        .printed("libfabric.so.1 finds the card");
}

fn a_program_that_the_shim_cannot_enter_is_named() {
    for (prepare, program, cause) in [
        ("gcc -static main.c", "./a.out", "./a.out is linked statically"),
        (
            "gcc -static main.c; echo '#!/usr/bin/env ./a.out' > script; chmod +x script",
            "./script",
            "./a.out is linked statically",
        ),
        ("gcc -Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1 main.c", "./a.out", "uses musl"),
        ("true", "passwd", "gains privileges"),
    ] {
        run(&format!("{prepare}; softefa run -- {program} --help || true; softefa doctor {program}"))
            .exited(1)
            .printed(cause)
            .said(cause);
    }
}

fn a_missing_provider_is_named() {
    let hidden = sandbox::run_with(
        Stack::Host,
        &["--tmpfs", "/etc/libibverbs.d", "--tmpfs", &format!("{LIBRARIES}/libibverbs")],
        "softefa doctor",
    );
    hidden.exited(1).printed("libibverbs.so.1 has no efa provider; install");
    let build = "echo 'int fi_getinfo(void) { return -61; }' | gcc -shared -xc - -o libfabric.so.1";
    run(&format!("{build}; LD_LIBRARY_PATH=. softefa doctor"))
        .exited(1)
        .printed("was built without its efa provider");
}

fn an_open_mpi_that_excludes_ofi_is_named() {
    sandbox::script(Stack::Host, "doctor/open_mpi.sh")
        .exited(1)
        .printed("since /tmp/.openmpi/mca-params.conf sets mtl to ^ofi");
}

fn a_real_card_is_named() {
    let real = ["--tmpfs", "/sys/class", "--perms", "0755", "--dir", "/sys/class/infiniband/mlx5_0"];
    sandbox::run_with(Stack::Host, &real, "softefa doctor").succeeded().printed("mlx5_0 will be hidden");
}

fn a_constructor_opens_and_closes_a_card() {
    let library = sandbox::build(Stack::Host, "constructor", "gcc -shared -fPIC constructor.c -libverbs");
    let load = format!(r#"import ctypes; ctypes.CDLL("/mnt/built/{library}")"#);
    let script = format!("softefa run --timeout 120 --capture out.pcapng -- python3 -c '{load}'");
    sandbox::run(Stack::Host, &script).succeeded().printed("opened and closed");
}

fn static_and_late_loaded_libraries_work() {
    let compile = "gcc -DRDMA_CORE=56 -DRDMA_STATIC_PROVIDERS=efa scenarios/{main,endpoint,messages}.c \
        -Wl,-Bstatic -lefa -libverbs -Wl,-Bdynamic -lnl-route-3 -lnl-3";
    let (linked, late) = (
        sandbox::build(Stack::Debian13, "static", compile),
        sandbox::build(Stack::Debian13, "late", "gcc loaded_late.c"),
    );
    let script = format!(
        "ldd /mnt/built/{linked} | grep libibverbs && exit 1
         softefa run --require-traffic -- {linked} sends_gather_scatter_and_carry_immediate_data
         softefa run -- {late}"
    );
    sandbox::run(Stack::Debian13, &script).succeeded().printed("rdmap79s0");
}

fn only_what_the_program_uses_is_spoken_of() {
    let spoken_of = |prepare: &str| {
        let outcome = run(&format!("{prepare}; OMPI_MCA_mtl=^ofi softefa doctor -- env ./a.out || true"));
        ["libibverbs.so", "libfabric.so", "Open MPI"].map(|topic| outcome.stdout.contains(topic))
    };
    assert_eq!(spoken_of("gcc main.c"), [false, false, false]);
    assert_eq!(spoken_of("gcc main.c -Wl,--no-as-needed -libverbs"), [true, false, false]);
    assert_eq!(spoken_of("gcc -D_GNU_SOURCE /mnt/programs/loaded_late.c"), [true, false, false]);
    assert_eq!(spoken_of("cp /usr/bin/fi_info a.out"), [true, true, false]);
    assert_eq!(spoken_of("mpicc -Wl,--no-as-needed main.c"), [true, true, true]);
}

fn a_provider_list_without_efa_is_named() {
    run("FI_PROVIDER=tcp softefa doctor fi_info").exited(1).printed("since FI_PROVIDER is tcp");
    run("FI_PROVIDER=^tcp softefa doctor fi_info; FI_PROVIDER=tcp softefa doctor ibv_devinfo").succeeded();
}

fn a_missing_symbol_version_names_its_release() {
    sandbox::script(Stack::Host, "doctor/newer_libefa.sh")
        .exited(1)
        .printed("`EFA_1.4' not found")
        .printed("install rdma-core 59 or later");
}

/// The machine's own libraries are old enough on Debian 12, and Debian 13's have every feature.
fn each_feature_that_a_library_is_too_old_for_is_named() {
    for stack in [Stack::Host, Stack::Debian13] {
        let outcome = sandbox::run(stack, "softefa doctor; fi_info --version").succeeded();
        let (_, version) = outcome.stdout.split_once("libfabric api: ").unwrap();
        let libfabric: Vec<u32> = version.trim().split('.').map(|it| it.parse().unwrap()).collect();
        for (feature, is_missing) in [
            ("RDMA write over SRD", stack.rdma_core() < 46),
            ("unsolicited write-receive", stack.rdma_core() < 52),
            ("the card's RDMA write", libfabric < vec![1, 18]),
            ("the fabric efa-direct", libfabric < vec![2, 1]),
        ] {
            let is_named = outcome.stdout.contains(&format!("is too old for {feature}"));
            assert_eq!(is_named, is_missing, "{feature} on {stack}:\n{}", outcome.stdout);
        }
    }
}

fn open_mpi_5_without_an_interface_is_named() {
    let program = sandbox::build(Stack::Debian13, "mpi_hosts", "OMPI_CC=gcc mpicc mpi_hosts.c");
    let script = format!("softefa doctor -- mpirun --mca mtl ofi {program}");
    sandbox::run(Stack::Debian13, &script).succeeded().printed("has no other interface");
    let outcome = sandbox::run_with(Stack::Debian13, &WITH_AN_INTERFACE, &script).succeeded();
    assert!(!outcome.stdout.contains("Open MPI"), "{}", outcome.stdout);
}

fn advice_leads_to_the_cards(stack: Stack, name: &str, prefix: &str) {
    let program = sandbox::build(stack, "mpi_hosts", "gcc mpi_hosts.c -lmpi");
    let (module, no_local) = (format!("{prefix}_CH4_NETMOD=ofi"), format!("{prefix}_NOLOCAL=1"));
    sandbox::run(stack, &format!("softefa doctor {program}"))
        .succeeded()
        .printed(&format!("{name} will send through ucx, and not through libfabric; set {module}"))
        .printed(&format!("or set {no_local}"));
    for launcher in [format!("env {no_local} mpiexec"), "mpiexec -hosts node0,node1".into()] {
        let command = format!("env {module} {launcher} -n 2 {program}");
        let script =
            format!("softefa doctor {command}; softefa run --nodes 2 --report report.json {command}");
        let outcome = sandbox::run(stack, &script).succeeded().printed("libfabric.so.1 finds the card");
        assert!(!outcome.stdout.contains(name), "{}", outcome.stdout);
        assert!(outcome.bytes("node0", "node1", &["send"]) > 0);
    }
}

fn go_programs_are_told_what_they_cannot_see() {
    let with = |cgo: u8, source: &str, script: &str| {
        let build = format!("CGO_ENABLED={cgo} CC=gcc go build -o app /mnt/programs/go/{source}.go");
        sandbox::run(Stack::Go, &format!("{build}; softefa run -- ./app || echo \"it counts $?\"; {script}"))
    };
    let cause = "./app is a Go program that makes its system calls without libc";
    with(0, "plain", "softefa doctor ./app")
        .exited(1)
        .said(cause)
        .printed(cause)
        .printed("it counts 1\n")
        .printed("but not open one");
    with(1, "cgo", "softefa doctor ./app")
        .succeeded()
        .printed("C sees 1 and Go sees 0")
        .printed("only the C code in it sees the cards")
        .printed("libibverbs.so.1 finds the card");
}
