//! `softefa serve`: a fabric that lasts.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use clap::Args;
use nix::libc::{S_IXGRP, S_IXOTH};
use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::topology::NodeSpec;
use softefa_hub::{GpuStandIns, Hub, HubError, HubFiles};
use softefa_os::stderr::say;

use crate::options::instruments::InstrumentOptions;
use crate::options::links::{self, LinkOptions};
use crate::options::{FabricOption, HubOptions};
use crate::report::findings;
use crate::report::symbols::Symbols;
use crate::scratch::SHIM;
use crate::session::fabric_dir::OwnedFabricDir;
use crate::session::instruments::Instruments;
use crate::session::supervisor::{Event, Supervisor};
use crate::stand_ins::gpus;
use crate::{exit, exporter};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub fabric: FabricOption,

    #[command(flatten)]
    pub hub: HubOptions,
    #[command(flatten)]
    pub instruments: InstrumentOptions,
    #[command(flatten)]
    pub links: LinkOptions,
    /// Make --gpus the default of `env`, `docker-args` and `cdi`
    #[arg(long)]
    pub gpus: bool,
    /// Offer this host's counters, findings and links to Prometheus on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = links::address)]
    pub metrics: Option<String>,
}

pub fn run(arguments: &Serve) -> Result<u8> {
    let mut supervisor = Supervisor::new(None)?;
    environment::start_logging()?;
    let mut config = arguments.hub.load()?;
    config.nodes.extend(arguments.hub.numbered_nodes().map(|node| (node, Default::default())));
    let instance_of = |spec: &NodeSpec| spec.or(&config.default_spec).to_instance();
    let instances =
        || Ok(config.nodes.iter().map(|(node, spec)| (node.clone(), instance_of(spec))).collect());
    config.rules.extend(arguments.hub.faults.rules(&config.default_spec, instances)?);
    config.links = arguments.links.open()?;
    let metrics = arguments.metrics.as_ref().map(links::listen).transpose()?;

    let directory = OwnedFabricDir::make(&arguments.fabric.path())?;
    let path = directory.fabric.path();
    let stand_ins = GpuStandIns {
        install: gpus::install_for_containers,
        preload: gpus::PRELOAD,
        is_default: arguments.gpus,
    };
    let _hub = match Hub::start(
        &directory.fabric,
        HubFiles::for_containers(&directory.fabric, SHIM, stand_ins),
        &config,
    ) {
        Err(HubError::Taken(_)) => {
            bail!("another hub serves {}; stop it, or choose another --fabric", path.display())
        }
        hub => hub?,
    };
    let mut client = Client::connect(&directory.fabric)?;
    client.hold()?;
    let mut instruments = Instruments::start(&arguments.instruments, &mut client)?;
    if let Some(listener) = metrics {
        exporter::start(listener, directory.fabric.clone()).context("cannot serve the metrics")?;
    }
    let audience = match path.metadata()?.mode() {
        mode if mode & S_IXOTH != 0 => " to every user who can reach it",
        mode if mode & S_IXGRP != 0 => " to its group",
        _ => "",
    };
    say(format_args!("serving {}{audience}", path.display()));
    while supervisor.wait(None) != Event::Interrupted {}
    client.ask_hosts()?;
    let findings = client.findings()?;
    let stats = client.snapshot()?;
    let mut findings = findings::reports(&findings, &findings, &stats, &mut Symbols::default());
    instruments.mark_allowed(&mut findings);
    findings::lines(&findings, false).into_iter().for_each(say);
    let reason = instruments.reason_to_fail(&findings).inspect(|reason| say(reason));
    let status = if reason.is_some() { exit::FAILED } else { 0 };
    instruments.finish(&stats, &findings, status, reason.into_iter().collect()).map(|()| status)
}
