//! `softefa instances`: lists the instance types, or prints the profile of one.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use softefa_device_model::profile::{Instance, System};
use toml::{Table, Value};

use crate::options::instances::{KNOWN, argument, find};

#[derive(Args)]
pub struct Instances {
    /// A type, or the file of a profile
    #[arg(value_name = "TYPE", value_parser = argument)]
    pub instance: Option<Instance>,
}

pub fn run(arguments: &Instances) -> Result<u8> {
    let mut out = io::stdout();
    if let Some(instance) = &arguments.instance {
        return write_profile(&mut out, instance).map(|()| 0);
    }
    writeln!(out, "{:20}{:16}{:8}{:13}GPUs", "type", "cards", "PCI id", "RDMA")?;
    for (name, _) in KNOWN {
        let instance = find(name, "".as_ref())?;
        let card = &instance.card;
        let has = card.capabilities;
        let cards = format!("{} x {} Gbps", instance.cards().count(), card.link_gbps);
        let rdma = ["none", "read", "read, write"][usize::from(has.rdma_read) + usize::from(has.rdma_write)];
        let gpus = instance.gpu.as_ref().map_or("none".into(), |gpu| {
            format!(
                "{} x {}{}",
                instance.gpus().count(),
                gpu.name,
                if gpu.gpudirect { "" } else { ", no GPUDirect" }
            )
        });
        writeln!(out, "{name:20}{cards:16}{:<#8x}{rdma:13}{gpus}", card.pci_device_id)?;
    }
    Ok(0)
}

/// Writes a profile, and marks each figure as seen or assumed.
pub fn write_profile(out: &mut impl Write, instance: &Instance) -> Result<()> {
    let mut table = Table::try_from(instance)?;
    if instance.system == System::default() {
        table.remove("system");
    }
    Ok(write_table(out, "", &table, &instance.seen)?)
}

fn write_table(out: &mut impl Write, prefix: &str, table: &Table, seen: &[String]) -> io::Result<()> {
    let is_section = |key: &str, value: &Value| value.is_table() && !key.ends_with("pcie");
    for (key, value) in table.iter().filter(|(key, value)| !is_section(key, value)) {
        let text = match value {
            Value::Integer(id) if key.ends_with("_id") => format!("{id:#x}"),
            Value::Array(groups) if key == "groups" => {
                groups.iter().map(|it| format!("  {it},\n")).fold("[\n".to_owned(), |all, line| all + &line)
                    + "]"
            }
            _ => value.to_string(),
        };
        match format!("{prefix}{key}") {
            path if path == "name" || path == "seen" => writeln!(out, "{key} = {text}"),
            path => {
                writeln!(out, "{key} = {text}  # {}", if seen.contains(&path) { "seen" } else { "assumed" })
            }
        }?;
    }
    for (key, value) in table.iter().filter(|(key, value)| is_section(key, value)) {
        writeln!(out, "\n[{prefix}{key}]")?;
        if let Some(inner) = value.as_table() {
            write_table(out, &format!("{prefix}{key}."), inner, seen)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_is_valid_and_its_listing_reads_back_the_same() {
        for (name, _) in KNOWN {
            let instance = argument(name).unwrap();
            let mut listing = Vec::new();
            assert_eq!((instance.check(), instance.name.as_deref()), (Ok(()), Some(name)));
            write_profile(&mut listing, &instance).unwrap();
            let listing = String::from_utf8(listing).unwrap();
            assert_eq!(listing.matches("# seen").count(), instance.seen.len(), "{name}");
            assert_eq!(toml::from_str(&listing), Ok(instance));
        }
    }
}
