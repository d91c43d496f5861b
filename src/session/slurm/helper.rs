//! The process that keeps a hub on one host of an allocation.

use std::net::{IpAddr, TcpListener, UdpSocket};
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use serde::de::DeserializeOwned;
use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::topology::{FabricDir, NodeSpec};
use softefa_hub::{Hub, HubConfig, HubFiles, Links, SharedKey};

use super::{Greeting, Plan, await_links, boot_id, prolog, send, this_host};
use crate::scratch::{self, SHIM, Scratch};
use crate::session::supervisor::{Event, Supervisor};
use crate::stand_ins::gpus;

fn receive<T: DeserializeOwned>() -> Result<T> {
    Ok(serde_json::from_str(&io::stdin().lines().next().context("the run has ended")??)?)
}

/// Listens only on the address through which this host reaches the run's.
fn listen() -> Result<TcpListener> {
    let launcher: IpAddr = env::var("SLURM_LAUNCH_NODE_IPADDR")?.parse()?;
    // Connecting sends nothing, and only chooses a route.
    let probe = UdpSocket::bind((if launcher.is_ipv4() { "0.0.0.0" } else { "::" }, 0))?;
    probe.connect((launcher, 1))?;
    Ok(TcpListener::bind((probe.local_addr()?.ip(), 0))?)
}

pub fn run() -> Result<u8> {
    environment::start_logging()?;
    let node = this_host()?;
    let (plan, key): (Plan, [u8; 32]) = receive()?;
    if plan.scratch.exists() {
        ensure!(
            boot_id()? == plan.boot_id,
            "{node} shares {} with another machine; set TMPDIR to a directory on each host's own disk",
            plan.scratch.display()
        );
        send(io::stdout(), &Greeting { node: node.clone(), address: None })?;
        receive::<Vec<String>>()?;
        return send(io::stdout(), &node).map(|()| 0);
    }
    let listener = listen().with_context(|| format!("{node} cannot listen for the other hosts"))?;
    let address = listener.local_addr()?.to_string();
    send(io::stdout(), &Greeting { node: node.clone(), address: Some(address.clone()) })?;
    let peers = receive::<Vec<String>>()?.into_iter().skip_while(|it| *it != address).skip(1).collect();

    let mut signals = Supervisor::new(None)?;
    let scratch = Scratch::create_at(&plan.scratch).with_context(|| {
        format!(
            "{node} cannot make {}; set TMPDIR to a directory that all hosts have",
            plan.scratch.display()
        )
    })?;
    prolog::install(&scratch, &plan)?;
    if plan.has_gpus {
        gpus::install_for_run(&scratch)?;
    }
    let fabric = FabricDir::new(scratch.fabric());
    std::fs::create_dir(fabric.path())?;
    let config = HubConfig {
        nodes: vec![(node.clone(), NodeSpec::default())],
        default_spec: plan.spec,
        links: Some(Links { listener: Some(listener), peers, key: SharedKey::from(key), is_quiet: true }),
        ..HubConfig::default()
    };
    let hub = Hub::start(&fabric, HubFiles::for_a_run(&fabric, SHIM), &config)?;
    await_links(&mut Client::connect(&fabric)?)?;
    send(io::stdout(), &node)?;

    thread::spawn(|| {
        io::stdin().lines().map_while(Result::ok).for_each(drop);
        kill_process(getpid(), Signal::TERM)
    });
    while signals.wait(None) != Event::Interrupted {}
    hub.host().into_iter().for_each(scratch::remove_shm_files);
    Ok(0)
}
