//! The options that give a node an older kernel or driver, or take device files from it.

use clap::Args;
use softefa_device_model::profile::{Instance, System, Version};

#[derive(Args, Clone, Default)]
pub struct SystemOptions {
    /// Act as this version of Linux, such as 5.10 [default: the newest]
    #[arg(long, value_name = "VERSION")]
    linux: Option<Version>,
    /// Act as this release of Amazon's EFA driver, such as 2.8.0 [default: the newest, or with --linux the kernel's own]
    #[arg(long, value_name = "VERSION")]
    efa_driver: Option<Version>,
    /// Leave out the device files of these cards, as in 0,2 or all
    #[arg(long, value_name = "CARDS", value_parser = positions)]
    missing_devices: Option<Positions>,
    /// Refuse to open the device files of these cards, with EPERM
    #[arg(long, value_name = "CARDS", value_parser = positions)]
    denied_devices: Option<Positions>,
}

#[derive(Clone)]
struct Positions(Vec<u8>);

fn positions(text: &str) -> Result<Positions, &'static str> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Positions((0..).take(Instance::MAX_CARDS).collect()));
    }
    let numbers = text.split(',').map(|word| word.trim().trim_start_matches("uverbs").parse());
    numbers
        .collect::<Result<_, _>>()
        .map(Positions)
        .or(Err("give positions on the node, as in 0,2, or `all`"))
}

impl SystemOptions {
    pub fn to_system(&self) -> System {
        let list = |positions: &Option<Positions>| positions.clone().map_or(Vec::new(), |it| it.0);
        System {
            linux: self.linux,
            efa_driver: self.efa_driver,
            missing_devices: list(&self.missing_devices),
            denied_devices: list(&self.denied_devices),
        }
    }
}
