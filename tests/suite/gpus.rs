//! GPU memory, through the CUDA stand-in and in guests.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

const MIB: u64 = 1 << 20;

fn scenario(name: &str, instance: &str, options: &str) -> Outcome {
    let compile = r#"softefa run --gpus --instance p5.4xlarge -- sh -c 'exec gcc -L$LD_LIBRARY_PATH "$@"' - \
        -DRDMA_CORE=65 gpus.c scenarios/{endpoint,main}.c -libverbs -lefa -lcudart"#;
    let program = sandbox::build(Stack::Conda, "gpus", compile);
    sandbox::run(
        Stack::Conda,
        &format!(
            "softefa run --gpus --instance {instance} {options} --report report.json -- {program} {name}"
        ),
    )
}

/// Read by cards, written by cards, and copied between GPUs.
fn gpu_bytes(outcome: &Outcome, node: &str) -> [u64; 3] {
    let report = outcome.report();
    let entry = report["gpu_memory"].as_array().unwrap().iter().find(|it| it["node"] == node).unwrap();
    ["read_by_cards", "written_by_cards", "nvlink"].map(|name| entry[name].as_u64().unwrap())
}

fn striped(faults: &str) -> Outcome {
    let outcome = scenario("striped_over_all_cards", "p5.48xlarge", faults).succeeded();
    let report = outcome.report();
    let has_sent = |card: &&serde_json::Value| card["counters"]["rdma_write_bytes"].as_u64() > Some(0);
    assert_eq!(report["cards"].as_array().unwrap().iter().filter(has_sent).count(), 32);
    assert!(gpu_bytes(&outcome, "node0")[0] >= 64 * MIB && gpu_bytes(&outcome, "node1")[1] >= 64 * MIB);
    outcome
}

fn between_guests(options: &str) {
    let compile = "gcc -DRDMA_CORE=56 guest_dmabuf.c scenarios/endpoint.c -libverbs -lefa";
    let program = sandbox::build(Stack::Debian13, "guest_dmabuf", compile);
    let script = format!(
        "softefa pair --vm {options} --gpus --instance p5.48xlarge --cards 1 --check --share /mnt/built --report report.json -- {program}"
    );
    let outcome = sandbox::run(Stack::Host, &script).succeeded();
    assert_eq!([gpu_bytes(&outcome, "node1"), gpu_bytes(&outcome, "node0")], [[MIB, 0, 0], [0, MIB, 0]]);
    assert_eq!(outcome.bytes("node1", "node0", &["write"]), 2 * MIB);
}

pub fn add(suite: &mut Suite) {
    const P5EN: &str = "p5en.48xlarge";
    let mut add =
        |stack, name: &str, case: fn()| suite.add(Tier::Quick, stack, &format!("gpus::{name}"), case);
    add(Stack::Conda, "every_operation_reaches_it_directly", || {
        let outcome = scenario("every_operation", P5EN, "").succeeded();
        // The last write was read at its source before it was turned away.
        assert_eq!(gpu_bytes(&outcome, "node0"), [2 * MIB + 1008, 2 * MIB + 1000, 0]);
    });
    add(Stack::Conda, "a_cq_and_a_counter_live_in_it", || {
        drop(scenario("a_cq_and_a_counter_live_on_the_gpu", P5EN, "--require-traffic").succeeded())
    });
    add(Stack::Conda, "a_region_spans_two_mappings", || {
        assert_eq!(
            gpu_bytes(&scenario("a_region_spans_two_mappings", P5EN, "--check").succeeded(), "node0"),
            [0, 4 * MIB, 0]
        );
    });
    add(Stack::Conda, "without_gpudirect_it_cannot_be_registered", || {
        drop(scenario("without_gpudirect", "p5.4xlarge", "").succeeded().said("has no GPUDirect"))
    });
    add(Stack::Conda, "the_cpu_cannot_touch_it", || {
        scenario("memcpy_on_the_cpu", P5EN, "")
            .exited(139)
            .said("error[gpu-memory-access]")
            .said("called in memcpy_on_the_cpu (gpus.c:");
        assert_eq!(scenario("memcpy_by_cuda", P5EN, "--check").succeeded().stderr, "");
    });
    add(Stack::Conda, "a_launch_is_not_supported", || {
        drop(scenario("a_launch", P5EN, "").succeeded().said("error[unsupported-cuda]"))
    });
    add(Stack::Conda, "copies_between_gpus_bypass_the_cards", || {
        assert_eq!(
            gpu_bytes(&scenario("peers_and_processes_share_memory", P5EN, "").succeeded(), "node0"),
            [0, 0, 2 * MIB]
        );
    });
    add(Stack::Conda, "a_transfer_is_striped_over_32_cards_and_survives_one", || {
        assert_eq!(striped("").stdout, "");
        let faults = "--fault block,node=node1,card=5,after=40 --fault timeout=100ms";
        assert_eq!(striped(faults).stdout, "card 5 failed with 13\n");
    });
    add(Stack::Debian13, "nvidias_bindings_allocate_and_pyverbs_sends", || {
        let script = format!(
            "PYTHONPATH={}/cuda-bindings softefa run --gpus --instance {P5EN} --report report.json -- python3 /mnt/programs/cuda_to_pyverbs.py",
            stack::directory().display()
        );
        let outcome = sandbox::run(Stack::Debian13, &script).succeeded().printed("node1 has the message");
        assert_eq!(
            [gpu_bytes(&outcome, "node0"), gpu_bytes(&outcome, "node1")],
            [[8192, 0, 0], [0, 8192, 0]]
        );
    });
    add(Stack::Host, "nvidia_smi_answers_and_only_on_request", || {
        let run = |script: &str| sandbox::run(Stack::Host, script);
        let listing = run("softefa run --gpus --instance p4d.24xlarge --nodes 2 -- ssh node1 nvidia-smi -L")
            .succeeded();
        assert_eq!(listing.printed("GPU 7: NVIDIA A100-SXM4-40GB (UUID: GPU-").stdout.lines().count(), 8);
        let query = "softefa run --gpus --instance p5.48xlarge -- nvidia-smi --format=csv,noheader --id 7 --query-gpu";
        run(&format!("{query}=pci.bus_id,memory.total")).succeeded().printed("00000000:CA:00.0, 81559 MiB\n");
        run(&format!("{query}=nmae")).exited(125).said("did you mean `name`?");
        assert_eq!(
            run("softefa run --instance p5.48xlarge -- sh -c 'echo $PATH $LD_LIBRARY_PATH'")
                .succeeded()
                .stdout
                .trim(),
            run("echo $PATH").stdout.trim()
        );
        run("softefa run --gpus -- true").exited(125).said("--gpus needs an instance type that has some");
    });
    add(Stack::Host, "doctor_finds_a_static_cudart", || {
        let script = format!(
            "echo 'int cudaFree(void *); int main() {{ return cudaFree(0); }}' > main.c
             gcc main.c {}/cuda-bindings/nvidia/cu13/lib/libcudart_static.a -o static
             softefa doctor -- ./static
             ! softefa run --gpus --instance p5.4xlarge -- ./static",
            stack::directory().display()
        );
        sandbox::run(Stack::Host, &script)
            .succeeded()
            .printed("static has cudart linked in")
            .said("linked statically");
    });
    add(Stack::Host, "guests_write_from_gpu_to_gpu", || between_guests(""));
    suite.add(Tier::Full, Stack::Host, "gpus::guests_write_from_gpu_to_gpu::iommu_6.12", || {
        between_guests("--iommu --kernel 6.12")
    });
}
