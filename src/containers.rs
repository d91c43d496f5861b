//! What a container mounts to get a node's cards, whether Docker, CDI or the kubelet starts it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use softefa_fabric::control::Client;
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_hub::{in_container, preload_list, preload_list_with_gpus};

use crate::options::{FabricOption, NodeSpecOptions};
use crate::scratch::is_noexec;
use crate::session::fabric_dir;
use crate::stand_ins::gpus;

#[derive(Args, Clone)]
pub struct NodeOptions {
    #[command(flatten)]
    pub spec: NodeSpecOptions,
    /// Give it the memory of the instance type's GPUs, in place of any real ones
    #[arg(long)]
    pub gpus: bool,
    /// Mount the cards' files too, so that static, Go and musl programs can read them
    #[arg(long)]
    pub mount: bool,
}

pub struct Mount {
    pub on_host: PathBuf,
    pub in_container: PathBuf,
}

pub fn connect(fabric: &FabricOption) -> Result<(FabricDir, Client)> {
    let (fabric, client) = fabric_dir::connect(&fabric.path(), fabric_dir::START_UP)?;
    ensure!(
        !is_noexec(fabric.path())?,
        "{} is mounted noexec, so no program could load the shim from it; serve the fabric elsewhere",
        fabric.path().display()
    );
    Ok((fabric, client))
}

impl NodeOptions {
    /// Makes the node and its files, and returns whether what is attached to it gets GPUs.
    pub fn prepare(&self, fabric: &FabricDir, client: &mut Client, node: &NodeName) -> Result<bool> {
        client
            .make_node(node, self.spec.to_spec())
            .and_then(|_| client.provide_shim(node))
            .and_then(|()| if self.mount { client.provide_mounts(node) } else { Ok(()) })
            .with_context(|| format!("cannot make {node}"))?;
        if self.gpus {
            gpus::require_some(gpus::has_gpus(client, node)?)?;
            client.provide_gpus(node).with_context(|| format!("cannot give {node} its GPUs"))?;
        }
        // Under `serve --gpus` the usual list has them too.
        Ok(self.gpus || fs::read_to_string(preload_list(fabric, node))?.contains(gpus::PRELOAD))
    }

    /// Mounting what is inside the fabric's directory bypasses its permissions, for this container alone.
    pub fn mounts(&self, fabric: &FabricDir, node: &NodeName, has_gpus: bool) -> impl Iterator<Item = Mount> {
        let list = if has_gpus { preload_list_with_gpus } else { preload_list };
        let smi = Mount { on_host: gpus::smi_in(&fabric.gpus()), in_container: "/usr/bin/nvidia-smi".into() };
        let files = ["/sys/class", "/dev/infiniband"]
            .map(|path| Mount { on_host: fabric.mounts(node).join(&path[1..]), in_container: path.into() });
        [
            Mount { on_host: fabric.inner(), in_container: in_container().inner() },
            Mount { on_host: list(fabric, node), in_container: "/etc/ld.so.preload".into() },
        ]
        .into_iter()
        .chain(has_gpus.then_some(smi))
        .chain(files.into_iter().filter(|_| self.mount))
    }
}
