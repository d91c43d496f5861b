//! Runs the probe on a card that is bound to `vfio-pci`.

use anyhow::{Context, Result};
use softefa_driver::vfio::Vfio;
use softefa_driver::{Platform, probe};

fn main() -> Result<()> {
    let address = std::env::args().nth(1).context("give the card's PCI address, such as 0000:01:00.0")?;
    probe::run(&Platform::new(Box::new(Vfio::open(&address)?))?, |check| println!("passed: {check}"))
}
