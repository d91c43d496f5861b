//! Turns a recording into a profile.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use softefa_device_model::profile::{Instance, System};
use softefa_fabric::topology::ibdev::PortRate;
use softefa_os::stderr::say;

use super::questions::LINK_RATE;
use super::recording::{Machine, Recording};
use crate::options::instances;

impl Machine {
    /// Returns softefa's own profile of this type of machine, if it has one.
    pub fn known_type(&self) -> Option<Instance> {
        instances::built_in(self.instance_type.as_deref()?)
    }

    /// Gives an instance this machine's kernel and driver, unless it names its own.
    pub fn install_on(&self, instance: Instance) -> Instance {
        let own = System { linux: self.linux, efa_driver: self.efa_driver, ..System::default() };
        Instance { system: instance.system.or(&own), ..instance }
    }
}

/// Starts from the built-in type, which knows the PCI tree and the GPUs. What softefa cannot be is left out.
pub fn from(recording: &Recording) -> Result<Instance> {
    let machine = &recording.machine;
    let mut instance = machine.install_on(machine.known_type().unwrap_or_default());
    instance = instance.with_cards(Some(machine.cards.clamp(1, Instance::MAX_CARDS)));
    instance.name = machine.instance_type.clone().or(Some("custom".into()));
    instance.check().map_err(|problem| anyhow!(problem)).context("the recording describes no machine")?;
    for (name, value) in recording.answers() {
        let is_other_rate = name == LINK_RATE
            && !PortRate::of(&instance.system.view_of(&instance.card)).text.starts_with(&format!("{value} "));
        let key = if is_other_rate { "card.link_gbps" } else { name };
        if key.starts_with("card.") {
            match with_value(&instance, key, value) {
                Ok(changed) => instance = changed,
                Err(error) => say(format_args!("leaving out {} = {value}: {error}", key.escape_debug())),
            }
        }
    }
    Ok(instance)
}

fn with_value(instance: &Instance, key: &str, value: &Value) -> Result<Instance> {
    let mut tree = serde_json::to_value(instance)?;
    *tree.pointer_mut(&format!("/{}", key.replace('.', "/"))).context("profiles have no such key")? =
        value.clone();
    let mut changed: Instance = serde_json::from_value(tree)?;
    if !changed.seen.iter().any(|seen| seen == key) {
        changed.seen.push(key.into());
    }
    changed.check().map(|()| changed).map_err(|problem| anyhow!(problem))
}
