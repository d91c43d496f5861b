//! These cases test `softefa doctor`, and the ways of linking that it speaks of.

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
            static_and_late_loaded_libraries_work
        ],
    );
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
