//! `--gpus`: the stand-ins for NVIDIA's libraries, and for `nvidia-smi`, which is this program by that name.

use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use softefa_fabric::gpus::{DRIVER_VERSION, NodeGpus};
use softefa_os::spelling::unknown_word;

pub const SMI: &str = "nvidia-smi";
const LIBRARY: &[u8] = include_bytes!(env!("SOFTEFA_CUDA_PATH"));
const NAMES: [&str; 8] = [
    "libcuda.so.1",
    "libcuda.so",
    "libcudart.so",
    "libcudart.so.11.0",
    "libcudart.so.12",
    "libcudart.so.13",
    "libnvidia-ml.so",
    "libnvidia-ml.so.1",
];
const FIELDS: [&str; 7] = ["index", "count", "name", "uuid", "pci.bus_id", "driver_version", "compute_cap"];
const MEMORY_FIELD: &str = "memory.total";

/// The loader takes all the names for one library, which therefore has one state.
pub fn install_libraries(directory: &Path) -> Result<()> {
    let install = || {
        fs::create_dir(directory)?;
        fs::write(directory.join(NAMES[0]), LIBRARY)?;
        NAMES[1..].iter().try_for_each(|name| symlink(NAMES[0], directory.join(name)))
    };
    install().context("cannot write the stand-in for CUDA")
}

#[derive(Parser)]
#[command(name = SMI, about = "softefa's stand-in, which only lists the emulated GPUs")]
struct Smi {
    #[arg(short = 'L', long)]
    list_gpus: bool,
    #[arg(long, value_delimiter = ',')]
    query_gpu: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = ["csv", "noheader", "nounits"])]
    format: Vec<String>,
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<String>,
}

pub fn run_smi() -> Result<u8> {
    let smi = Smi::parse_from(env::args_os());
    let mut out = io::stdout();
    let gpus = NodeGpus::current().map_err(|error| anyhow!("there is no GPU: {error}"))?;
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
    let row = |&position| {
        Ok(fields
            .iter()
            .map(|field| query(&gpus, position, field, has_units))
            .collect::<Result<Vec<_>>>()?
            .join(", "))
    };
    let rows: Vec<_> = chosen.iter().map(row).collect::<Result<_>>()?;
    if has_header {
        writeln!(out, "{}", fields.join(", ").replace(MEMORY_FIELD, "memory.total [MiB]"))?;
    }
    for row in rows {
        writeln!(out, "{row}")?;
    }
    Ok(0)
}

fn query(gpus: &NodeGpus, position: usize, field: &str, has_units: bool) -> Result<String> {
    Ok(match field {
        "index" => position.to_string(),
        "count" => gpus.addresses.len().to_string(),
        "name" => gpus.model.name.clone(),
        "uuid" => gpus.uuid_text(position),
        "pci.bus_id" | "bus_id" => gpus.bus_id(position),
        "driver_version" => DRIVER_VERSION.into(),
        "compute_cap" => gpus.model.compute_capability.map(|it| it.to_string()).join("."),
        MEMORY_FIELD => format!("{}{}", gpus.model.memory_mib, if has_units { " MiB" } else { "" }),
        _ => bail!(unknown_word("field", field, &[&FIELDS[..], &[MEMORY_FIELD]].concat())),
    })
}
