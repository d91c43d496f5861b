//! The guest kernel's console, kept until there is a reason to show it.

use std::collections::VecDeque;
use std::io::{self, Write};

const KEPT_LINES: usize = 500;
/// With these the kernel begins a WARN, a BUG, an oops, or a report of lockdep or a sanitizer.
const REPORTS: [&str; 6] =
    ["WARNING:", "BUG:", "kernel BUG at", "Oops", "UBSAN:", "INFO: trying to register non-static key"];

#[derive(Default)]
pub struct Console {
    recent: VecDeque<String>,
    /// These are the lines from the start of the kernel's first report, which may have caused the rest.
    report: Vec<String>,
    /// This is the reason that the kernel gave for its panic.
    pub panic: Option<String>,
    /// The kernel has printed all that it will about its panic.
    pub has_halted: bool,
}

impl Console {
    pub fn record(&mut self, line: &[u8]) {
        let line: String =
            String::from_utf8_lossy(line).chars().filter(|&c| c == '\t' || !c.is_control()).collect();
        tracing::debug!(target: "console", "{line}");
        let message = without_prefix(&line);
        if let Some(reason) = message.strip_prefix("Kernel panic - not syncing: ") {
            self.panic.get_or_insert(reason.into());
        }
        self.has_halted |= message.starts_with("---[ end Kernel panic");
        if (1..KEPT_LINES).contains(&self.report.len())
            || self.report.is_empty() && REPORTS.iter().any(|it| message.starts_with(it))
        {
            self.report.push(line.clone());
        }
        if self.recent.len() == KEPT_LINES {
            self.recent.pop_front();
        }
        self.recent.push_back(line);
    }

    pub fn first_report(&self) -> Option<&str> {
        self.report.first().map(|line| without_prefix(line))
    }

    pub fn show(&self) {
        print(&self.recent);
    }

    pub fn show_report(&self) {
        print(&self.report);
    }
}

fn print<'a>(lines: impl IntoIterator<Item = &'a String>) {
    let text: String = lines.into_iter().flat_map(|line| [line, "\n"]).collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Skips the time and the caller, each in brackets.
fn without_prefix(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
        line = rest;
    }
    line.trim_start()
}

#[cfg(test)]
mod tests {
    fn is_report(line: &str) -> bool {
        let mut console = super::Console::default();
        console.record(line.as_bytes());
        console.first_report().is_some()
    }

    #[test]
    fn reports_are_known_by_how_they_begin() {
        assert!(is_report("[   3.1] WARNING: CPU: 0 PID: 1 at efa_main.c:10"));
        assert!(is_report("[   3.1][  T12] BUG: KASAN: slab-use-after-free in efa_remove"));
        assert!(is_report("[   3.1] WARNING: possible circular locking dependency detected\r"));
        assert!(is_report("kernel BUG at mm/slub.c:1!"));
        assert!(!is_report("[   0.1] RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable"));
        assert!(!is_report("[   3.1] efa: loading out-of-tree module taints kernel."));
    }
}
