//! These cases reach GPU memory through the CUDA stand-in and in guests.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases};

const P5EN: &str = "p5en.48xlarge";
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

/// Returns the bytes of the node's GPU memory that cards read, that cards wrote, and that GPUs exchanged.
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
        "softefa pair --vm {options} --gpus --instance p5.48xlarge --cards 1 --check --share /mnt/built \
         --require gpudirect --report report.json -- {program}"
    );
    let outcome = sandbox::run(Stack::Host, &script).succeeded();
    assert_eq!([gpu_bytes(&outcome, "node1"), gpu_bytes(&outcome, "node0")], [[MIB, 0, 0], [0, MIB, 0]]);
    assert_eq!(outcome.bytes("node1", "node0", &["write"]), 2 * MIB);
}

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Conda,
        "gpus",
        cases![
            every_operation_reaches_it_directly,
            traffic_within_one_card_is_not_gpudirect,
            a_cq_and_a_counter_live_in_it,
            a_region_spans_two_mappings,
            without_gpudirect_it_cannot_be_registered,
            the_cpu_cannot_touch_it,
            a_launch_is_not_supported,
            copies_between_gpus_bypass_the_cards,
            some_instances_take_only_a_dmabuf,
            virtual_memory_has_nvidias_rules,
            memory_lasts_until_its_last_reference,
            a_stale_registration_fails,
            a_copy_lands_as_late_as_it_may,
            staging_is_in_the_summary,
            gdrcopy_reaches_it,
            an_older_version_gets_its_own_arguments,
            a_transfer_is_striped_over_32_cards_and_survives_one
        ],
    );
    suite.add_all(
        Tier::Quick,
        Stack::Debian13,
        "gpus",
        cases![
            nvidias_bindings_allocate_and_pyverbs_sends,
            each_runtime_is_replaced_despite_its_rpath,
            an_attached_shell_gets_them
        ],
    );
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "gpus",
        cases![nvidia_smi_answers_and_only_on_request, doctor_finds_a_static_cudart],
    );
    suite.add_all(Tier::Full, Stack::Host, "gpus", cases![guests_write_from_gpu_to_gpu]);
    suite.add(Tier::Full, Stack::Host, "gpus::guests_write_from_gpu_to_gpu::iommu_6.12", || {
        between_guests("--iommu --kernel 6.12")
    });
}

fn every_operation_reaches_it_directly() {
    let outcome = scenario("every_operation", P5EN, "").succeeded();
    // The last write was read at its source before it was turned away.
    assert_eq!(gpu_bytes(&outcome, "node0"), [2 * MIB + 1008, 2 * MIB + 1000, 0]);
}

fn traffic_within_one_card_is_not_gpudirect() {
    scenario("every_operation", P5EN, "--require gpudirect")
        .exited(125)
        .said("cards reached GPU memory only for transfers to themselves");
}

fn a_cq_and_a_counter_live_in_it() {
    scenario("a_cq_and_a_counter_live_on_the_gpu", P5EN, "--require-traffic").succeeded();
}

fn a_region_spans_two_mappings() {
    assert_eq!(
        gpu_bytes(&scenario("a_region_spans_two_mappings", P5EN, "--check").succeeded(), "node0"),
        [0, 4 * MIB, 0]
    );
}

fn without_gpudirect_it_cannot_be_registered() {
    scenario("without_gpudirect", "p5.4xlarge", "").succeeded().said("has no GPUDirect");
}

fn the_cpu_cannot_touch_it() {
    scenario("memcpy_on_the_cpu", P5EN, "")
        .exited(139)
        .said("error[gpu-memory-access]")
        .said("called in memcpy_on_the_cpu (gpus.c:");
    assert_eq!(scenario("memcpy_by_cuda", P5EN, "--check").succeeded().stderr, "");
}

fn a_launch_is_not_supported() {
    scenario("a_launch", P5EN, "")
        .succeeded()
        .said("error[unsupported-cuda]")
        .said("the program called cudaGraphCreate, which the stand-in lacks");
}

fn copies_between_gpus_bypass_the_cards() {
    assert_eq!(
        gpu_bytes(&scenario("peers_and_processes_share_memory", P5EN, "").succeeded(), "node0"),
        [0, 0, 2 * MIB]
    );
}

fn some_instances_take_only_a_dmabuf() {
    scenario("only_as_a_dmabuf", "p6e-gb200.36xlarge", "").succeeded().said("takes only dma-bufs");
}

fn virtual_memory_has_nvidias_rules() {
    scenario("the_rules_of_virtual_memory", P5EN, "")
        .succeeded()
        .said("fix: set allocFlags.gpuDirectRDMACapable");
}

fn memory_lasts_until_its_last_reference() {
    for (name, bytes) in
        [("the_last_reference_frees_the_memory", 2 * MIB), ("a_dmabuf_outlives_its_process", MIB)]
    {
        assert_eq!(gpu_bytes(&scenario(name, P5EN, "--check").succeeded(), "node0"), [bytes, 0, 0]);
    }
}

fn a_stale_registration_fails() {
    scenario("a_registration_outlives_its_allocation", P5EN, "--check")
        .exited(125)
        .said("misuse[unmapped-memory]");
}

fn a_copy_lands_as_late_as_it_may() {
    scenario("the_wrong_stream_is_synchronized", P5EN, "").succeeded().printed("fresh");
    scenario("the_wrong_stream_is_synchronized", P5EN, "--check")
        .exited(125)
        .printed("stale")
        .said("misuse[unfinished-copy]")
        .said("while a cudaMemcpyAsync that will write it was still queued")
        .said("queued in start_copy (gpus.c:");
    scenario("a_stream_that_waits_for_it_is_synchronized", P5EN, "--check").succeeded().printed("fresh");
    scenario("a_write_lands_before_the_memset", P5EN, "--check")
        .exited(125)
        .said("its bytes will be overwritten");
    scenario("the_program_polls_for_its_copy", P5EN, "--check").succeeded();
}

fn staging_is_in_the_summary() {
    let outcome = scenario("staged_through_the_host", P5EN, "")
        .succeeded()
        .said("1.0 MiB was staged through host memory");
    assert_eq!(outcome.report()["gpu_memory"][0]["staged"], MIB);
    assert!(!scenario("staged_through_the_host", "p5.4xlarge", "").succeeded().stderr.contains("staged"));
}

fn an_older_version_gets_its_own_arguments() {
    scenario("an_older_version_gets_its_own_arguments", P5EN, "").succeeded();
}

fn gdrcopy_reaches_it() {
    scenario("gdrcopy", P5EN, "").succeeded();
}

fn each_runtime_is_replaced_despite_its_rpath() {
    for (folder, major, version) in [("cuda_runtime", 12, 12090), ("cu13", 13, 13000)] {
        let folder = format!("{}/cuda-bindings/nvidia/{folder}/lib", stack::directory().display());
        let compile = format!(
            "gcc cudart_versions.c {folder}/libcudart.so.{major} -Wl,--disable-new-dtags,-rpath,{folder}"
        );
        let program = sandbox::build(Stack::Debian13, &format!("cudart{major}"), &compile);
        let outcome =
            sandbox::run(Stack::Debian13, &format!("softefa run --gpus --instance {P5EN} -- {program}"))
                .succeeded();
        assert_eq!((outcome.stdout, &*outcome.stderr), (format!("{version} NVIDIA H200 132\n"), ""));
    }
}

fn an_attached_shell_gets_them() {
    let outcome = sandbox::script(Stack::Debian13, "gpus/attached.sh")
        .succeeded()
        .said("--gpus needs an instance type");
    assert_eq!(outcome.stdout, "none\ncuInit 0 8\ncuInit 0 8\nnone\n3\n");
}

fn a_transfer_is_striped_over_32_cards_and_survives_one() {
    assert_eq!(striped("--require gpudirect,every-card").stdout, "");
    let faults = "--fault block,node=node1,card=5,after=40 --fault timeout=100ms";
    assert_eq!(striped(faults).stdout, "card 5 failed with 13\n");
}

fn nvidias_bindings_allocate_and_pyverbs_sends() {
    let script = format!(
        "PYTHONPATH={}/cuda-bindings softefa run --gpus --instance {P5EN} --report report.json -- \
         python3 /mnt/programs/cuda_to_pyverbs.py",
        stack::directory().display()
    );
    let outcome = sandbox::run(Stack::Debian13, &script).succeeded().printed("node1 has the message");
    assert_eq!([gpu_bytes(&outcome, "node0"), gpu_bytes(&outcome, "node1")], [[8192, 0, 0], [0, 8192, 0]]);
}

fn nvidia_smi_answers_and_only_on_request() {
    let run = |script: &str| sandbox::run(Stack::Host, script);
    let listing =
        run("softefa run --gpus --instance p4d.24xlarge --nodes 2 -- ssh node1 nvidia-smi -L").succeeded();
    assert_eq!(listing.printed("GPU 7: NVIDIA A100-SXM4-40GB (UUID: GPU-").stdout.lines().count(), 8);
    run("softefa run --gpus --instance p5en.48xlarge -- nvidia-smi topo -m | tr -d ' ' | cut -f 1,3,4,13,14,18").succeeded().printed("GPU2\tNV18\tX\tNODE\tPIX\tSYS\n").printed("NIC3:rdmap");
    let query =
        "softefa run --gpus --instance p5.48xlarge -- nvidia-smi --format=csv,noheader --id 7 --query-gpu";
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
}

fn doctor_finds_a_static_cudart() {
    let archive = stack::directory().join("cuda-bindings/nvidia/cu13/lib/libcudart_static.a");
    sandbox::script(Stack::Host, &format!("gpus/static_cudart.sh {}", archive.display()))
        .succeeded()
        .printed("static has cudart linked in")
        .said("linked statically");
}

fn guests_write_from_gpu_to_gpu() {
    between_guests("");
}
