//! What each release offered and wrote still works, or opens whole. See `tests/released/README.md`.
//!
//! A case turns a stored file and today's output into sets of facts, one a line. Each stored fact must
//! still be there, so an addition passes and a removal fails.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::{Map, Value, json};
use softefa_device_model::error::FindingKind;
use strum::VariantNames;

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier};

const RELEASES: [Release; 1] = [Release("cffdbc5")];
/// If this variable names a release, the files that its folder lacks are written from today's output.
const RECORD: &str = "SOFTEFA_TEST_RECORD";
/// It has RDMA write, and its libraries have the same paths on every machine.
const STACK: Stack = Stack::Debian13;

type Facts = BTreeSet<String>;
type Case = fn(Release);

/// The name of a folder in `tests/released`.
#[derive(Clone, Copy)]
struct Release(&'static str);

impl Release {
    fn path(self, file: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(self.0).join(file)
    }

    fn in_sandbox(self) -> String {
        format!("/mnt/released/{}", self.0)
    }

    /// Returns the stored file. A recording first stores `today` there, but never replaces a file.
    fn stored(self, file: &str, today: &[u8]) -> Vec<u8> {
        let path = self.path(file);
        if env::var(RECORD).as_deref() == Ok(self.0) && !path.exists() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, today).unwrap();
        }
        fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
    }

    fn stored_text(self, file: &str, today: &str) -> String {
        String::from_utf8(self.stored(file, today.as_bytes())).unwrap()
    }

    /// Checks that `today` has all the facts that `facts_of` finds in the stored file.
    #[track_caller]
    fn check(self, file: &str, today: &str, facts_of: fn(&str) -> Facts) {
        assert_kept(file, &facts_of(&self.stored_text(file, today)), &facts_of(today));
    }
}

#[track_caller]
fn assert_kept(what: &str, stored: &Facts, today: &Facts) {
    assert!(!stored.is_empty(), "{what} holds nothing");
    let list = |one: &Facts, other| one.difference(other).map(|it| format!("  {it}\n")).collect::<String>();
    assert!(
        stored.is_subset(today),
        "released in {what}, and missing today:\n{}new today:\n{}",
        list(stored, today),
        list(today, stored)
    );
}

fn lines(text: &str) -> Facts {
    text.lines().map(Into::into).collect()
}

fn words(text: &str) -> Facts {
    text.split_whitespace().map(Into::into).collect()
}

/// Lists each value that has no other inside it, with its path. `is_set` names the arrays whose order is
/// free.
fn leaves<'a>(path: &str, value: &'a Value, is_set: fn(&str) -> bool) -> Vec<(String, &'a Value)> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, it)| (format!("{path}.{key}"), it)).collect(),
        Value::Array(items) if is_set(path) => items.iter().map(|it| (format!("{path}[]"), it)).collect(),
        Value::Array(items) => items.iter().zip(0..).map(|(it, at)| (format!("{path}[{at}]"), it)).collect(),
        _ => return vec![(path.into(), value)],
    };
    children.into_iter().flat_map(|(path, child)| leaves(&path, child, is_set)).collect()
}

fn values(document: &Value) -> Facts {
    let leaves = leaves("", document, |path| path == ".seen" || path.ends_with(".options"));
    leaves.into_iter().map(|(path, value)| format!("{path} = {value}")).collect()
}

fn json_values(text: &str) -> Facts {
    values(&serde_json::from_str(text).unwrap())
}

fn toml_values(text: &str) -> Facts {
    values(&json!(text.parse::<toml::Table>().unwrap()))
}

/// Leaves out the figures that have been corrected in a built-in type. A stored profile keeps its own.
fn uncorrected_values(text: &str) -> Facts {
    const CORRECTED: [(&str, &str); 5] = [
        ("p5en.48xlarge", ".card.capabilities.ordered_blocks "),
        ("p5en.48xlarge", ".card.max_event_counters "),
        ("p6-b200.48xlarge", ".card.max_sq_depth "),
        ("p6-b", ".card.max_event_counters "),
        ("p6-b", ".card.max_mr "),
    ];
    let is_corrected = |fact: &str| {
        CORRECTED
            .iter()
            .any(|(name, key)| text.contains(&format!("name = \"{name}")) && fact.starts_with(key))
    };
    toml_values(text).into_iter().filter(|fact| !is_corrected(fact)).collect()
}

/// Gives the type of each field. Most values differ from run to run, and prose may be reworded.
fn json_types(text: &str) -> Facts {
    let document = serde_json::from_str(text).unwrap();
    let describe = |(path, value): (String, &Value)| match value {
        _ if path == ".format_version" => format!("{path} is {value}"),
        Value::Null => format!("{path} is null"),
        Value::Bool(_) => format!("{path} is a boolean"),
        Value::Number(number) if number.is_f64() => format!("{path} is a fraction"),
        Value::Number(_) => format!("{path} is an integer"),
        _ => format!("{path} is a string"),
    };
    leaves("", &document, |_| true).into_iter().map(describe).collect()
}

fn run(script: &str) -> Outcome {
    sandbox::run(STACK, &format!("PATH=/mnt/released/scripts:$PATH\n{script}")).succeeded()
}

/// Runs a script that has `tests/released/traffic.c` on its path as `traffic`.
fn run_with_traffic(script: &str) -> Outcome {
    // Small buffers keep the endpoints within the usual RLIMIT_MEMLOCK.
    let compile = format!(
        "gcc -DRDMA_CORE={} -DBUFFER_SIZE=65536 -I. /mnt/released/traffic.c scenarios/endpoint.c -libverbs -lefa",
        STACK.rdma_core()
    );
    let program = sandbox::build(STACK, "traffic", &compile);
    run(&format!("mkdir /tmp/bin; cp /mnt/built/{program} /tmp/bin/traffic; PATH=/tmp/bin:$PATH\n{script}"))
}

fn options(release: Release) {
    release.check("options.txt", &run("options.sh").stdout, lines);
}

fn exit_statuses(release: Release) {
    release.check("exit-statuses.txt", &run_with_traffic("exit-statuses.sh").stdout, lines);
}

fn variables(release: Release) {
    release.check("variables.txt", &run_with_traffic("variables.sh").stdout, lines);
}

/// The `findings` cases provoke each kind, and hold the command's verdict against this same severity.
fn finding_kinds(release: Release) {
    let line = |name: &&str| {
        let kind: FindingKind = name.parse().unwrap();
        let [kind, severity] = [json!(kind), json!(kind.severity())];
        format!("{} {}\n", kind.as_str().unwrap(), severity.as_str().unwrap())
    };
    let today: String = FindingKind::VARIANTS.iter().map(line).collect();
    let stored = release.stored_text("finding-kinds.txt", &today);
    let kinds: Vec<_> = stored.lines().map(|line| line.split_once(' ').unwrap().0).collect();
    run(&format!("softefa run --check --allow {} -- true", kinds.join(",")));
    assert_kept("finding-kinds.txt", &lines(&stored), &lines(&today));
}

fn fault_rules(release: Release) {
    release.check("fault-rules.txt", &run("fault-rules.sh").stdout, lines);
    release.check("fault-list.json", &run("fabric.sh softefa fault list --json").stdout, json_types);
}

fn config_file(release: Release) {
    let effects = run_with_traffic(&format!("config.sh {}", release.in_sandbox()));
    release.check("config.txt", &effects.stdout, lines);
}

fn profiles(release: Release) {
    let listing = |instance: &str| run(&format!("softefa instances {instance}")).stdout;
    let first_words =
        |text: &str| text.lines().skip(1).flat_map(|it| it.split(' ').next()).map(Into::into).collect();
    let built_in: Facts = first_words(&release.stored_text("instances.txt", &listing("")));
    assert_kept("instances.txt", &built_in, &first_words(&listing("")));

    let mut loaded = Facts::new();
    for entry in fs::read_dir(release.path("profiles")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let (profile, in_full) = (format!("profiles/{name}.toml"), format!("instances/{name}.toml"));
        let from_file = listing(&format!("{}/{profile}", release.in_sandbox()));
        assert_kept(&profile, &toml_values(&fs::read_to_string(&path).unwrap()), &toml_values(&from_file));
        release.check(&in_full, &from_file, toml_values);
        // What `softefa instances TYPE` prints is a profile too, and users start theirs from it.
        fs::copy(release.path(&in_full), shared("listing.toml")).unwrap();
        release.check(&in_full, &listing("/mnt/built/listing.toml"), toml_values);
        if built_in.contains(name) {
            release.check(&in_full, &listing(name), uncorrected_values);
        }
        loaded.insert(name.into());
    }
    assert_kept("instances.txt", &built_in, &loaded);
}

fn report_and_status(release: Release) {
    let outcome = run_with_traffic("status.sh");
    release.check("status.json", &outcome.stdout, json_types);
    release.check("report.json", &format!("{:#}\n", outcome.report()), json_types);
    assert_eq!(outcome.bytes("node0", "node1", &["send", "read", "write"]), 3 * 64);
}

/// Gives the path of a file that every sandbox sees in `/mnt/built`.
fn shared(file: &str) -> PathBuf {
    sandbox::stage_directory().join("built").join(file)
}

/// Gives the fields that today's dissector finds in each packet of a capture.
fn decode(capture: &[u8]) -> String {
    fs::write(shared("decoded.pcapng"), capture).unwrap();
    let script = "softefa dissector > softefa.lua; tshark -X lua_script:softefa.lua -r /mnt/built/decoded.pcapng -Y softefa -T json";
    let output = sandbox::run(Stack::Host, script).succeeded().stdout;
    let faults = ["_ws.expert", "_ws.malformed", "_ws.lua.error"];
    assert!(!faults.iter().any(|it| output.contains(it)), "tshark finds fault with a packet:\n{output}");
    let fields = |packet: &Value| -> Map<_, _> {
        let layers = packet["_source"]["layers"].as_object().unwrap().values();
        let fields = layers.filter_map(Value::as_object).flatten();
        let is_ours = |name: &str| name.starts_with("softefa.") || name.starts_with("efa_rdm.");
        let wanted =
            fields.filter(|(name, _)| is_ours(name) || ["frame.len", "data.data"].contains(&&***name));
        // Versions of tshark differ in how they spell a boolean.
        let spelled = |value: &Value| value.as_str().unwrap().replace("True", "1").replace("False", "0");
        wanted.map(|(name, value)| (name.clone(), spelled(value).into())).collect()
    };
    let packets: Vec<Value> = serde_json::from_str(&output).unwrap();
    format!("{:#}\n", json!(packets.iter().map(fields).collect::<Vec<_>>()))
}

/// Addresses, keys and QP numbers may differ between runs, so each becomes its place in order of appearance.
fn packets_of_any_run(text: &str) -> Facts {
    let (mut packets, mut seen) = (serde_json::from_str::<Vec<Value>>(text).unwrap(), Vec::new());
    for packet in &mut packets {
        for field in ["src", "dst", "address", "rkey", "requester", "responder"] {
            let value = &mut packet[format!("softefa.{field}")];
            if !seen.contains(value) {
                seen.push(value.clone());
            }
            *value = json!(seen.iter().position(|it| it == value));
        }
    }
    values(&packets.into())
}

fn capture(release: Release) {
    run_with_traffic("softefa run --fault block,nth=1 --capture /mnt/built/today.pcapng -- traffic packets");
    let today = fs::read(shared("today.pcapng")).unwrap();
    release.check("capture.json", &decode(&release.stored("capture.pcapng", &today)), json_values);
    release.check("capture.json", &decode(&today), packets_of_any_run);
}

fn paths_in_a_fabric(release: Release) {
    release.check("paths.txt", &run("fabric.sh paths.sh").stdout, lines);
}

fn docker_args_cdi_and_env(release: Release) {
    let output = |arguments: &str| run(&format!("fabric.sh softefa {arguments}")).stdout;
    release.check("docker-args.txt", &output("docker-args --node node1"), words);
    release.check("cdi.json", &output("cdi"), json_values);
    release.check("env.txt", &output("env --node node1"), lines);
    release.check("env.json", &output("env --json"), json_values);
}

pub fn add(suite: &mut Suite) {
    let cases: [(&str, Case); 11] = [
        ("options", options),
        ("exit_statuses", exit_statuses),
        ("variables", variables),
        ("finding_kinds", finding_kinds),
        ("fault_rules", fault_rules),
        ("config_file", config_file),
        ("profiles", profiles),
        ("report_and_status", report_and_status),
        ("capture", capture),
        ("paths_in_a_fabric", paths_in_a_fabric),
        ("docker_args_cdi_and_env", docker_args_cdi_and_env),
    ];
    for release in RELEASES {
        for (name, case) in cases {
            suite.add(Tier::Quick, STACK, &format!("released::{}::{name}", release.0), move || case(release));
        }
    }
}
