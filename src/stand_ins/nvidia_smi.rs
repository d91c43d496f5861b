//! The stand-in for `nvidia-smi`, which is this program by that name.

use std::io::{self, Write};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Parser, Subcommand};
use softefa_device_model::profile::{Instance, PciAddress};
use softefa_fabric::control::Client;
use softefa_fabric::environment::Settings;
use softefa_fabric::gpus::{DRIVER_VERSION, GpuFile, NodeGpus, Region};
use softefa_fabric::topology::{CardInfo, FabricDir, NodeName};
use softefa_os::spelling::unknown_word;

pub const NAME: &str = "nvidia-smi";
const FIELDS: [&str; 7] = ["index", "count", "name", "uuid", "pci.bus_id", "driver_version", "compute_cap"];
const MEMORY_FIELDS: [&str; 3] = ["memory.total", "memory.used", "memory.free"];
const LEGEND: &str = "
Legend:

  X    = the device itself
  NV#  = so many NVLinks
  PIX  = the same PCIe switch
  NODE = different host bridges of one socket
  SYS  = different sockets
";

#[derive(Parser)]
#[command(name = NAME, about = "softefa's stand-in, which only lists the emulated GPUs")]
struct Smi {
    #[arg(short = 'L', long)]
    list_gpus: bool,
    #[arg(long, value_delimiter = ',')]
    query_gpu: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = ["csv", "noheader", "nounits"])]
    format: Vec<String>,
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<String>,
    #[command(subcommand)]
    command: Option<Topology>,
}

#[derive(Subcommand)]
enum Topology {
    /// Show how the GPUs and the cards are connected
    Topo {
        #[arg(short, long, required = true)]
        matrix: bool,
    },
}

/// In a container no variable is set, and the path of the shim names the fabric and the node.
fn connect() -> Result<(Client, NodeName)> {
    let preloads = fs::read_to_string("/etc/ld.so.preload").unwrap_or_default();
    let Settings { fabric, node, .. } =
        match preloads.lines().find_map(|line| FabricDir::of_shim(line.as_ref())) {
            Some((fabric, node)) => Settings::with_defaults(Some(fabric), node)?,
            None => Settings::from_environment()?,
        };
    Ok((Client::connect(&fabric.context("there is no GPU: this is not under `softefa run`")?)?, node))
}

fn matrix(instance: &Instance, cards: &[CardInfo]) -> String {
    let gpus = instance.gpus().enumerate().map(|(index, address)| (format!("GPU{index}"), address));
    let nics = cards.iter().enumerate().map(|(index, card)| (format!("NIC{index}"), card.pci));
    let devices: Vec<_> = gpus.chain(nics).collect();
    let group = |address| instance.groups.iter().find(|group| group.devices().any(|it| it == address));
    let is_gpu = |address| instance.gpus().any(|it| it == address);
    let nvlinks = instance.gpu.as_ref().map_or(0, |gpu| gpu.nvlinks);
    let path = |from: PciAddress, to: PciAddress| match group(from).zip(group(to)) {
        _ if from == to => " X ".into(),
        _ if nvlinks > 0 && is_gpu(from) && is_gpu(to) => format!("NV{nvlinks}"),
        Some((one, other)) if one == other && one.switch.is_some() => "PIX".into(),
        Some((one, other)) if one.socket == other.socket => "NODE".into(),
        _ => "SYS".into(),
    };
    let mut text: String = devices.iter().map(|(name, _)| format!("\t{name}")).collect();
    for (name, from) in &devices {
        text += &format!("\n{name}");
        text.extend(devices.iter().map(|(_, to)| format!("\t{}", path(*from, *to))));
    }
    text += &format!("\n{LEGEND}\nNIC Legend:\n\n");
    text.extend(
        cards.iter().enumerate().map(|(index, card)| format!("  NIC{index}: {}\n", card.device_name())),
    );
    text
}

pub fn run() -> Result<u8> {
    let smi = Smi::parse_from(env::args_os());
    let mut out = io::stdout();
    let (mut hub, node) = connect()?;
    let gpus = NodeGpus::of(&mut hub, &node).map_err(|error| anyhow!("there is no GPU: {error}"))?;
    if smi.command.is_some() {
        write!(out, "{}", matrix(&hub.instance(&node)?, &hub.describe(&node)?))?;
        return Ok(0);
    }
    let mut chosen: Vec<_> = smi
        .id
        .iter()
        .map(|id| gpus.find(id).with_context(|| format!("there is no GPU {id}")))
        .collect::<Result<_>>()?;
    if chosen.is_empty() {
        chosen = (0..gpus.addresses.len()).collect();
    }
    if smi.list_gpus || smi.query_gpu.is_empty() {
        for position in chosen {
            writeln!(out, "GPU {position}: {} (UUID: {})", gpus.model.name, gpus.uuid_text(position))?;
        }
        return Ok(0);
    }
    let [has_header, has_units] =
        ["noheader", "nounits"].map(|option| !smi.format.iter().any(|it| it == option));
    let fields: Vec<_> = smi.query_gpu.iter().map(|field| field.trim().trim_start_matches("gpu_")).collect();
    let memory = GpuFile::reopen(hub.gpu_memory(&node)?)?;
    let row = |&position| {
        Ok(fields
            .iter()
            .map(|field| query(&gpus, &memory, position, field, has_units))
            .collect::<Result<Vec<_>>>()?
            .join(", "))
    };
    let rows: Vec<_> = chosen.iter().map(row).collect::<Result<_>>()?;
    if has_header {
        let unit = |field: &&str| if MEMORY_FIELDS.contains(field) { " [MiB]" } else { "" };
        writeln!(
            out,
            "{}",
            fields.iter().map(|field| format!("{field}{}", unit(field))).collect::<Vec<_>>().join(", ")
        )?;
    }
    for row in rows {
        writeln!(out, "{row}")?;
    }
    Ok(0)
}

fn query(gpus: &NodeGpus, memory: &GpuFile, position: usize, field: &str, has_units: bool) -> Result<String> {
    let size = |bytes: u64| format!("{}{}", bytes >> 20, if has_units { " MiB" } else { "" });
    let used = || memory.bytes_in_use(Region::Gpu(position));
    Ok(match field {
        "index" => position.to_string(),
        "count" => gpus.addresses.len().to_string(),
        "name" => gpus.model.name.clone(),
        "uuid" => gpus.uuid_text(position),
        "pci.bus_id" | "bus_id" => gpus.bus_id(position),
        "driver_version" => DRIVER_VERSION.into(),
        "compute_cap" => gpus.model.compute_capability.map(|it| it.to_string()).join("."),
        "memory.total" => size(gpus.memory()),
        "memory.used" => size(used()?),
        "memory.free" => size(gpus.memory().saturating_sub(used()?)),
        _ => bail!(unknown_word("field", field, &[&FIELDS[..], &MEMORY_FIELDS].concat())),
    })
}
