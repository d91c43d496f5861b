//! `docker-args`, `cdi` and `env`: what attaches something that softefa does not start.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use softefa_fabric::control::Client;
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_hub::{in_container, preload_list, preload_list_with_gpus};

use crate::options::{FabricOption, NodeSpecOptions};
use crate::scratch::is_noexec;
use crate::session::variables::{NodeChoice, quoted};
use crate::session::{fabric_dir, variables};
use crate::stand_ins::gpus;

#[derive(Args)]
pub struct NodeOptions {
    #[command(flatten)]
    spec: NodeSpecOptions,
    /// Give it the memory of the instance type's GPUs, in place of any real ones
    #[arg(long)]
    gpus: bool,
}

#[derive(Args)]
pub struct DockerArgs {
    #[command(flatten)]
    pub fabric: FabricOption,

    /// The node, made on first use
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,
    #[command(flatten)]
    pub node_options: NodeOptions,
}

#[derive(Args)]
pub struct Cdi {
    /// A node to list, made on first use [default: all, or else node0 and node1]
    #[arg(long, value_name = "NAME")]
    pub node: Vec<NodeName>,
    #[command(flatten)]
    pub node_options: NodeOptions,

    #[command(flatten)]
    pub fabric: FabricOption,
}

#[derive(Args)]
pub struct Env {
    /// Print a JSON object in place of shell commands
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub target: DockerArgs,
}

/// Makes `docker run $(softefa docker-args)` fail after we have failed, so that nothing runs without cards.
pub fn stop_docker_if_waiting() {
    if std::env::args_os().nth(1).is_some_and(|command| command == "docker-args") {
        // The panic hook calls this too, so it must not lock stdout.
        let _ = rustix::io::write(io::stdout(), b"--softefa-docker-args-failed\n");
    }
}

fn connect(fabric: &FabricOption) -> Result<(FabricDir, Client)> {
    let (fabric, client) = fabric_dir::connect(&fabric.path(), fabric_dir::START_UP)?;
    ensure!(
        !is_noexec(fabric.path())?,
        "{} is mounted noexec, so no program could load the shim from it; serve the fabric elsewhere",
        fabric.path().display()
    );
    Ok((fabric, client))
}

/// Returns whether what is attached to the node gets GPUs.
fn prepare_node(
    fabric: &FabricDir,
    client: &mut Client,
    node: &NodeName,
    options: &NodeOptions,
) -> Result<bool> {
    client
        .make_node(node, options.spec.to_spec())
        .and_then(|_| client.provide_shim(node))
        .with_context(|| format!("cannot make {node}"))?;
    if options.gpus {
        gpus::require_some(gpus::has_gpus(client, node)?)?;
        client.provide_gpus(node).with_context(|| format!("cannot give {node} its GPUs"))?;
    }
    // Under `serve --gpus` the usual list has them too.
    Ok(options.gpus || fs::read_to_string(preload_list(fabric, node))?.contains(gpus::PRELOAD))
}

struct Mount {
    on_host: PathBuf,
    in_container: PathBuf,
}

/// Mounting what is inside the fabric's directory bypasses its permissions, for this container alone.
fn mounts(fabric: &FabricDir, node: &NodeName, has_gpus: bool) -> impl Iterator<Item = Mount> {
    let list = if has_gpus { preload_list_with_gpus } else { preload_list };
    let smi = Mount { on_host: gpus::smi_in(&fabric.gpus()), in_container: "/usr/bin/nvidia-smi".into() };
    [
        Mount { on_host: fabric.inner(), in_container: in_container().inner() },
        Mount { on_host: list(fabric, node), in_container: "/etc/ld.so.preload".into() },
    ]
    .into_iter()
    .chain(has_gpus.then_some(smi))
}

pub fn docker_args(arguments: &DockerArgs) -> Result<u8> {
    let (fabric, mut client) = connect(&arguments.fabric)?;
    let is_plain = |path: &str| !path.contains(|c: char| c.is_whitespace() || ",\"*?[\\".contains(c));
    let path = fabric.path();
    ensure!(
        path.to_str().is_some_and(is_plain),
        "a shell or Docker would misread {}; use a path without spaces, commas or wildcards",
        path.display()
    );
    let has_gpus = prepare_node(&fabric, &mut client, &arguments.node, &arguments.node_options)?;
    let option = |Mount { on_host, in_container }| {
        format!("--mount=type=bind,src={},dst={},readonly", on_host.display(), in_container.display())
    };
    writeln!(
        io::stdout(),
        "{}",
        mounts(&fabric, &arguments.node, has_gpus).map(option).collect::<Vec<_>>().join(" ")
    )?;
    Ok(0)
}

pub fn cdi(arguments: &Cdi) -> Result<u8> {
    let (fabric, mut client) = connect(&arguments.fabric)?;
    ensure!(
        fabric.path().to_str().is_some(),
        "a CDI spec cannot name {}, which is not UTF-8",
        fabric.path().display()
    );
    let mut nodes = arguments.node.clone();
    if nodes.is_empty() {
        nodes = client.nodes()?.into_iter().filter(|it| it.host.is_none()).map(|it| it.name).collect();
    }
    if nodes.is_empty() {
        nodes = [0, 1].map(NodeName::numbered).into();
    }
    let mut devices = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        if nodes[..index].contains(node) {
            continue;
        }
        ensure!(
            node.as_str().ends_with(char::is_alphanumeric),
            "a CDI device's name ends in a letter or digit, unlike {node}"
        );
        let has_gpus = prepare_node(&fabric, &mut client, node, &arguments.node_options)?;
        let mount = |Mount { on_host: from, in_container: to }| {
            let options = ["ro", "bind"];
            json!({ "hostPath": from, "containerPath": to, "options": options })
        };
        let mounts: Vec<_> = mounts(&fabric, node, has_gpus).map(mount).collect();
        devices.push(json!({ "name": node, "containerEdits": { "mounts": mounts } }));
    }
    writeln!(
        io::stdout(),
        "{:#}",
        json!({ "cdiVersion": "0.5.0", "kind": "softefa.dev/efa", "devices": devices })
    )?;
    Ok(0)
}

pub fn env(Env { json, target }: &Env) -> Result<u8> {
    let (fabric, mut client) = connect(&target.fabric)?;
    let path = fabric.path();
    ensure!(
        path.to_str().is_some_and(|path| !path.contains([' ', ':'])),
        "LD_PRELOAD cannot name {}; use a path without spaces or colons",
        path.display()
    );
    let gpus = prepare_node(&fabric, &mut client, &target.node, &target.node_options)?.then(|| fabric.gpus());
    let variables = variables::attaching(
        &fabric.shim(&target.node),
        gpus.as_deref(),
        &fabric,
        NodeChoice::On(&target.node),
    );
    let variables = variables.iter().map(|(name, value)| (name, value.to_string_lossy()));
    let text = if *json {
        serde_json::to_string_pretty(&variables.collect::<std::collections::BTreeMap<_, _>>())?
    } else {
        variables
            .map(|(name, value)| format!("export {name}={}", quoted(&value)))
            .collect::<Vec<_>>()
            .join("\n")
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(0)
}
