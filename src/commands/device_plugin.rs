//! `softefa device-plugin`: cards for the pods of one Kubernetes host.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use softefa_fabric::environment;
use softefa_fabric::topology::MAX_CARDS;

use crate::containers::{self, NodeOptions};
use crate::kubelet::Plugin;
use crate::options::FabricOption;
use crate::session::supervisor::{Event, Supervisor};
use crate::stand_ins::gpus;

#[derive(Args)]
#[command(mut_arg("cards", |option| option.hide(true)))]
pub struct DevicePlugin {
    #[command(flatten)]
    fabric: FabricOption,
    #[command(flatten)]
    node_options: NodeOptions,

    /// The number of cards that the pods of this host can have in all
    #[arg(long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_CARDS as i64))]
    capacity: u16,

    /// The kubelet's root directory
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet: PathBuf,
}

pub fn run(DevicePlugin { fabric, node_options, capacity, kubelet }: DevicePlugin) -> Result<u8> {
    environment::start_logging()?;
    ensure!(
        node_options.spec.cards.is_none(),
        "each pod asks for its own number of cards; --capacity limits their sum"
    );
    if node_options.gpus {
        gpus::require_some(node_options.spec.instance.as_ref().is_some_and(|it| it.gpu.is_some()))?;
    }
    let kubelet = kubelet
        .canonicalize()
        .with_context(|| format!("cannot find the kubelet in {}", kubelet.display()))?;
    let (fabric, _) = containers::connect(&fabric)?;
    ensure!(
        fabric.path().to_str().is_some(),
        "the kubelet cannot name {}, which is not UTF-8",
        fabric.path().display()
    );
    let mut signals = Supervisor::new(None)?;
    let plugin = Plugin::new(kubelet, fabric, node_options, capacity);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(plugin.run(|| signals.wait(Some(Duration::ZERO)) == Event::Interrupted));
    Ok(0)
}
