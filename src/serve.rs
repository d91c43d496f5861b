//! `softefa serve`: a fabric that lasts.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use softefa_fabric::{Client, Hub, HubError, environment, say};

use crate::cli::Serve;
use crate::hub_files::HubFiles;
use crate::observer::Observer;
use crate::place::Place;
use crate::supervisor::{Event, Supervisor};
use crate::symbols::Symbols;
use crate::{exit, findings};

pub fn run(arguments: &Serve) -> Result<u8> {
    let mut supervisor = Supervisor::new(None)?;
    environment::start_logging()?;
    let mut plan = arguments.plan.load()?;
    plan.nodes.extend(arguments.plan.numbered().map(|node| (node, Default::default())));
    plan.rules.extend(arguments.plan.faults.rules(&plan)?);

    plan.links = arguments.links.open()?;

    let place = Place::make(&arguments.fabric.path())?;
    let path = place.fabric.path();
    let _hub = match Hub::start(&place.fabric, HubFiles::for_containers(&place.fabric), &plan) {
        Err(HubError::Taken(_)) => {
            bail!("another hub serves {}; stop it, or choose another --fabric", path.display())
        }
        hub => hub?,
    };
    let mut client = Client::connect(&place.fabric)?;
    client.hold()?;
    let mut observer = Observer::start(&arguments.observer, &mut client)?;
    let audience = match path.metadata()?.mode() {
        mode if mode & 0o001 != 0 => " to every user who can reach it",
        mode if mode & 0o010 != 0 => " to its group",
        _ => "",
    };
    say(format_args!("serving {}{audience}", path.display()));
    while supervisor.wait(None) != Event::Interrupted {}
    let (findings, tally) = (client.findings()?, client.tally()?);
    let mut findings = findings::reports(&findings, &tally, &mut Symbols::default(), |_| true);
    observer.mark_allowed(&mut findings);
    findings::lines(&findings, false).into_iter().for_each(say);
    observer.write_capture(&tally)?;
    Ok(if observer.passes(&findings) { 0 } else { exit::FAILED })
}
