//! `--coverage`: adds the lines that a guest's drivers have run to an lcov file.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use softefa_fabric::telemetry::fingerprint;
use softefa_os::stderr::say;

use super::kernel_findings::is_kernel_header;
use crate::image::modules::Module;
use crate::image::{Kernel, lock, output_of};

const LCOV: &str = "lcov.info";
const SUMMARY: &str = "summary.txt";

/// Maps each source file to how often each of its lines has run.
type Counts = BTreeMap<String, BTreeMap<u32, u64>>;

/// These are parts of what `gcov --json-format` prints.
#[derive(Deserialize)]
struct Unit {
    current_working_directory: String,
    files: Vec<SourceFile>,
}

#[derive(Deserialize)]
struct SourceFile {
    file: String,
    lines: Vec<Line>,
}

#[derive(Deserialize)]
struct Line {
    line_number: u32,
    count: u64,
}

/// The contents of each `.gcda` file, by the boot that wrote it and its path beside the compiler's notes on the host.
pub type CountFiles = HashMap<(usize, String), Vec<u8>>;

pub fn add(data: &CountFiles, kernel: &Kernel, modules: &[Module], directory: &Path) -> Result<()> {
    ensure!(
        !data.is_empty(),
        "the kernel has no counts; it needs CONFIG_GCOV_KERNEL, and a module built with GCOV_PROFILE=y"
    );
    let _lock = lock(directory)?;
    // The counts of another build are for other lines.
    let title =
        format!("TN:build_{:016x}\n", fingerprint(modules.iter().map(|it| &it.bytes).collect::<Vec<_>>()));
    let earlier = fs::read_to_string(directory.join(LCOV)).unwrap_or_default();
    let mut counts = parse(earlier.strip_prefix(&title).unwrap_or_default());
    for (index, ((_boot, path), bytes)) in data.iter().enumerate() {
        let copy = format!("unit{index}.gcda");
        fs::write(&copy, bytes)?;
        symlink(Path::new(path).with_extension("gcno"), format!("unit{index}.gcno"))?;
        let json =
            output_of(kernel.headers()?.toolchain.command("gcov").args(["--json-format", "--stdout", &copy]));
        let unit: Unit = serde_json::from_slice(&json.with_context(|| format!("gcov cannot read {path}"))?)?;
        for SourceFile { file, lines } in unit.files {
            let file = Path::new(&unit.current_working_directory).join(file);
            let file = file.canonicalize().unwrap_or(file).display().to_string();
            // The kernel's inline functions are not the driver's.
            if !(is_kernel_header(&file)
                || file.ends_with(".mod.c")
                || file.contains("/scripts/module-common"))
            {
                let total = counts.entry(file).or_default();
                lines.iter().for_each(|it| *total.entry(it.line_number).or_default() += it.count);
            }
        }
    }
    counts.retain(|_, lines| !lines.is_empty());

    let (mut lcov, mut summary, mut total) = (title, String::new(), (0, 0));
    for (file, lines) in &counts {
        let hit = lines.values().filter(|&&count| count > 0).count();
        writeln!(lcov, "SF:{file}")?;
        lines.iter().try_for_each(|(line, count)| writeln!(lcov, "DA:{line},{count}"))?;
        writeln!(lcov, "LF:{}\nLH:{hit}\nend_of_record", lines.len())?;
        writeln!(summary, "{}  {file}", share(hit, lines.len()))?;
        total = (total.0 + hit, total.1 + lines.len());
    }
    let total = share(total.0, total.1);
    fs::write(directory.join(LCOV), lcov)?;
    fs::write(directory.join(SUMMARY), format!("{summary}{total}  in all\n"))?;
    say(format_args!(
        "coverage: {}; see {}",
        total.split_whitespace().collect::<Vec<_>>().join(" "),
        directory.join(SUMMARY).display()
    ));
    Ok(())
}

fn share(hit: usize, lines: usize) -> String {
    format!("{:5.1}% of {lines:4} lines", 100.0 * hit as f64 / lines.max(1) as f64)
}

fn parse(lcov: &str) -> Counts {
    let count = |line: &str| {
        let (number, count) = line.strip_prefix("DA:")?.split_once(',')?;
        number.parse().ok().zip(count.parse().ok())
    };
    let record = |text: &str| {
        Some((
            text.lines().find_map(|it| it.strip_prefix("SF:"))?.into(),
            text.lines().filter_map(count).collect(),
        ))
    };
    lcov.split("end_of_record").filter_map(record).collect()
}
