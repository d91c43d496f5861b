//! Looks for what the driver has left behind, once all programs have ended.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use walkdir::WalkDir;

use super::{Launcher, cards};
use crate::channel::{CHUNK, FromGuest};

/// This is several of the driver's time-outs for a command.
const UNBIND_TIMEOUT: Duration = Duration::from_secs(180);
const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
/// kmemleak ignores younger objects: see `MSECS_MIN_AGE` in `mm/kmemleak.c`.
const LEAK_AGE: Duration = Duration::from_secs(5);
const DMA_ERRORS_TO_PRINT: &str = "/sys/kernel/debug/dma-api/num_errors";
const GCOV: &str = "/sys/kernel/debug/gcov";

/// The driver is unbound and not unloaded, so that the kernel can still name its functions.
pub fn run(launcher: &Launcher) {
    let report = |line: &str| launcher.send(&FromGuest::Report(line.into()));
    // The DMA API prints only so many errors, and a false alarm may have used them up.
    let _ = fs::write(DMA_ERRORS_TO_PRINT, "1");
    let (sender, unbound) = mpsc::channel();
    thread::spawn(move || {
        cards::unbind_all();
        sender.send(())
    });
    if unbound.recv_timeout(UNBIND_TIMEOUT).is_err() {
        return report("audit: the driver did not let go of its cards within three minutes");
    }
    if let Some(pages @ 1..) = pinned_pages() {
        let pages = if pages == 1 { "a page".into() } else { format!("{pages} pages") };
        report(&format!(
            "audit: {pages} stayed pinned after all programs had ended and the driver was unbound"
        ));
    }
    validate_slabs();
    leaks().unwrap_or_default().lines().for_each(report);
}

fn pinned_pages() -> Option<u64> {
    // Each CPU keeps a part of these counts to itself until it is asked.
    fs::write("/proc/sys/vm/stat_refresh", "1").ok()?;
    let statistics = fs::read_to_string("/proc/vmstat").ok()?;
    let count =
        |name| statistics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    count("nr_foll_pin_acquired")?.checked_sub(count("nr_foll_pin_released")?)
}

/// The kernel would otherwise notice a write to a freed object only when it hands that out again.
fn validate_slabs() {
    for cache in fs::read_dir("/sys/kernel/slab").into_iter().flatten().flatten() {
        if cache.file_name().as_encoded_bytes().starts_with(b"kmalloc-") {
            let _ = fs::write(cache.path().join("validate"), "1");
        }
    }
}

fn leaks() -> Option<String> {
    // kmemleak reports only an object that has not changed since the scan before.
    fs::write(KMEMLEAK, "scan").ok()?;
    thread::sleep(LEAK_AGE);
    fs::write(KMEMLEAK, "scan").ok()?;
    Some(String::from_utf8_lossy(&fs::read(KMEMLEAK).ok()?).into())
}

pub fn send_coverage(launcher: &Launcher) {
    for entry in WalkDir::new(GCOV).into_iter().flatten() {
        let path =
            entry.path().to_str().and_then(|it| it.strip_prefix(GCOV)).filter(|it| it.ends_with(".gcda"));
        let Some(path) = path else { continue };
        for chunk in fs::read(entry.path()).unwrap_or_default().chunks(CHUNK) {
            launcher.send(&FromGuest::Coverage(path.into(), chunk.into()));
        }
    }
}
