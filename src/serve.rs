//! `softefa serve`: a fabric that lasts.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use softefa_fabric::{Client, Hub, HubError, environment, say};

use crate::cli::Serve;
use crate::hub_files::HubFiles;
use crate::observer::Instruments;
use crate::place::OwnedFabricDir;
use crate::supervisor::{Event, Supervisor};
use crate::symbols::Symbols;
use crate::{exit, findings};

pub fn run(arguments: &Serve) -> Result<u8> {
    let mut supervisor = Supervisor::new(None)?;
    environment::start_logging()?;
    let mut hub_config = arguments.hub_config.load()?;
    hub_config.nodes.extend(arguments.hub_config.numbered().map(|node| (node, Default::default())));
    hub_config.rules.extend(arguments.hub_config.faults.rules(&hub_config)?);

    hub_config.links = arguments.links.open()?;

    let place = OwnedFabricDir::make(&arguments.fabric.path())?;
    let path = place.fabric.path();
    let _hub = match Hub::start(&place.fabric, HubFiles::for_containers(&place.fabric), &hub_config) {
        Err(HubError::Taken(_)) => {
            bail!("another hub serves {}; stop it, or choose another --fabric", path.display())
        }
        hub => hub?,
    };
    let mut client = Client::connect(&place.fabric)?;
    client.hold()?;
    let mut instruments = Instruments::start(&arguments.instruments, &mut client)?;
    let audience = match path.metadata()?.mode() {
        mode if mode & 0o001 != 0 => " to every user who can reach it",
        mode if mode & 0o010 != 0 => " to its group",
        _ => "",
    };
    say(format_args!("serving {}{audience}", path.display()));
    while supervisor.wait(None) != Event::Interrupted {}
    let (findings, snapshot) = (client.findings()?, client.snapshot()?);
    let mut findings = findings::reports(&findings, &snapshot, &mut Symbols::default(), |_| true);
    instruments.mark_allowed(&mut findings);
    findings::lines(&findings, false).into_iter().for_each(say);
    instruments.write_capture(&snapshot)?;
    Ok(if instruments.passes(&findings) { 0 } else { exit::FAILED })
}
