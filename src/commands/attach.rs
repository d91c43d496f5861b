//! `docker-args`, `cdi` and `env`: what attaches something that softefa does not start.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use softefa_fabric::topology::NodeName;

use crate::containers::{Mount, NodeOptions, connect};
use crate::options::FabricOption;
use crate::session::variables::{self, NodeChoice, quoted};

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

pub fn docker_args(arguments: &DockerArgs) -> Result<u8> {
    let (fabric, mut client) = connect(&arguments.fabric)?;
    let is_plain = |path: &str| !path.contains(|c: char| c.is_whitespace() || ",\"*?[\\".contains(c));
    let path = fabric.path();
    ensure!(
        path.to_str().is_some_and(is_plain),
        "a shell or Docker would misread {}; use a path without spaces, commas or wildcards",
        path.display()
    );
    let has_gpus = arguments.node_options.prepare(&fabric, &mut client, &arguments.node)?;
    let option = |Mount { on_host, in_container }| {
        format!("--mount=type=bind,src={},dst={},readonly", on_host.display(), in_container.display())
    };
    writeln!(
        io::stdout(),
        "{}",
        arguments
            .node_options
            .mounts(&fabric, &arguments.node, has_gpus)
            .map(option)
            .collect::<Vec<_>>()
            .join(" ")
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
        let has_gpus = arguments.node_options.prepare(&fabric, &mut client, node)?;
        let mount = |Mount { on_host: from, in_container: to }| {
            let options = ["ro", "bind"];
            json!({ "hostPath": from, "containerPath": to, "options": options })
        };
        let mounts: Vec<_> = arguments.node_options.mounts(&fabric, node, has_gpus).map(mount).collect();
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
    ensure!(!target.node_options.mount, "variables cannot mount anything; use `softefa run --mount`");
    let gpus = target.node_options.prepare(&fabric, &mut client, &target.node)?.then(|| fabric.gpus());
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
